//! `drill`: puts the bus's promises to the test on this machine, in a scratch directory of its own.

mod load;
mod real;

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;
use tapebus::sim::{self, Tally};

pub use self::load::Load;
use self::real::Victim;
use crate::cli::Finding;
use crate::cli::options::{Global, scratch_directory, unless_interrupted};

#[derive(Args)]
pub struct Drill {
    /// How many times a real process is killed under load
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    kills: u64,
    /// How many crashes are simulated, at least
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = clap::value_parser!(u64).range(1..))]
    crashes: u64,
    /// The first of the simulator's seeds [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
}

#[derive(Serialize)]
struct Outcome {
    passed: bool,
    seed: u64,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    promised: &'static str,
    found: String,
    passed: bool,
}

impl Check {
    /// `found` is `Err` if the promise was broken.
    fn new(name: &'static str, promised: &'static str, found: Result<String, String>) -> Self {
        Self { name, promised, passed: found.is_ok(), found: found.unwrap_or_else(|broken| broken) }
    }
}

impl Drill {
    pub async fn run(self, global: &Global) -> Result<Finding> {
        let seed = self.seed.unwrap_or_else(|| fastrand::u32(..).into());
        let checks = unless_interrupted(self.check(seed)).await?.context("interrupted")??;
        let outcome = Outcome { passed: checks.iter().all(|check| check.passed), seed, checks };
        global.print(&outcome, describe)?;
        Ok(if outcome.passed { Finding::Fine } else { Finding::Something })
    }

    async fn check(self, seed: u64) -> Result<Vec<Check>> {
        let scratch = scratch_directory("drill")?;
        let mut victim = Victim::new(scratch.path().into(), seed);
        Ok(vec![
            Check::new(
                "killed processes",
                "nothing confirmed is lost, and nothing completed runs again",
                victim.kill_under_load(self.kills).await?,
            ),
            Check::new(
                "a lost index",
                "the log alone gives the same state",
                victim.lose_index().await?,
            ),
            Check::new(
                "a torn tail",
                "a half-written record is set aside, and all before it is kept",
                victim.tear_tail().await?,
            ),
            Check::new(
                "simulated power cuts",
                "the same, with unsynced writes dropped, torn or reordered",
                simulate(seed, self.crashes).await,
            ),
        ])
    }
}

async fn simulate(first_seed: u64, crashes: u64) -> Result<String, String> {
    let (mut tally, mut seed, mut progress) =
        (Tally::default(), first_seed, Progress::new("simulating crashes", crashes));
    while tally.crashes < crashes {
        // The simulated bus meets full disks and damage by the thousand, and would say so each time.
        let run =
            tracing::subscriber::with_default(tracing::subscriber::NoSubscriber::new(), || {
                sim::simulate(seed)
            });
        tally += run.map_err(|violation| violation.to_string())?;
        seed = seed.wrapping_add(1);
        progress.reach(tally.crashes);
        tokio::task::yield_now().await;
    }
    let Tally { crashes, power_cuts, during_recovery, io_errors, disk_full, confirmed, .. } = tally;
    Ok(format!(
        "{confirmed} confirmations held through {crashes} crashes ({power_cuts} power cuts, {during_recovery} during recovery), \
         {io_errors} failed writes or syncs and {disk_full} refusals on a full disk"
    ))
}

/// One line that counts up on a terminal, and otherwise a line for each tenth.
struct Progress {
    what: &'static str,
    total: u64,
    tenths: u64,
}

impl Progress {
    fn new(what: &'static str, total: u64) -> Self {
        Self { what, total, tenths: 0 }
    }

    fn reach(&mut self, done: u64) {
        let (Self { what, total, .. }, done) = (&*self, done.min(self.total));
        if stderr().is_terminal() {
            eprint!("\r{what}: {done} of {total}{}", if done == *total { "\n" } else { "" });
        } else if done * 10 / total > self.tenths {
            eprintln!("{what}: {done} of {total}");
        }
        self.tenths = done * 10 / self.total;
    }
}

fn describe(outcome: &Outcome) -> Vec<String> {
    let checks = outcome.checks.iter().flat_map(|check| {
        let heading = format!("{}  {}", if check.passed { "kept  " } else { "BROKEN" }, check.name);
        [
            heading,
            format!("        promised: {}", check.promised),
            format!("        found:    {}", check.found),
        ]
    });
    let verdict = if outcome.passed { "Every promise was kept" } else { "A promise was broken" };
    checks.chain([format!("{verdict} (seed {}).", outcome.seed)]).collect()
}

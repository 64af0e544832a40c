//! `replay`: its options, and what becomes of its verdict.

mod reports;
mod review;
mod rules;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use tapebus::replay::{self, Player};
use tapebus::session::Program;

use self::reports::{ReportOptions, Reports};
use self::rules::RuleOptions;
use crate::cli::Finding;
use crate::cli::options::{Global, ProgramOptions, name_and_value, seconds, unless_interrupted};

#[derive(Args)]
pub struct Replay {
    /// Corpus files. NAME.jsonl is replayed under the rules in NAME.rules.toml, if there is one
    #[arg(required = true, value_name = "CORPUS")]
    corpora: Vec<PathBuf>,
    /// The agent whose recorded messages are the cases; repeat it to replay several together, each
    /// by its own run of CMD
    #[arg(long, required = true, value_name = "NAME")]
    agent: Vec<String>,
    /// Replay another agent with it, by a shell command of its own; may be repeated
    #[arg(long, value_name = "NAME=COMMAND", value_parser = name_and_value)]
    with: Vec<(String, String)>,
    /// Pass a variable to the agent, which otherwise gets a minimal environment; may be repeated
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(OsString, OsString)>,
    /// Let calls to this target run for real: `model` for model calls, or a tool's name. Those that
    /// another agent answers go to --bus; may be repeated
    #[arg(long, value_name = "TARGET")]
    live: Vec<String>,
    /// Give a changed call the answer of the nearest recorded one. It is still a difference
    #[arg(long)]
    nearest: bool,
    /// How many cases run at once
    #[arg(long, value_name = "N", default_value_t = 1)]
    concurrency: u32,
    /// The time that one case may take [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Run each case this many times
    #[arg(long, value_name = "N", default_value_t = 1)]
    repeat: u32,
    /// The share of its runs that a case must pass
    #[arg(long, value_name = "0..1", default_value_t = 1.0, requires = "repeat")]
    pass_rate: f64,
    /// Run the recorded version twice, and print rules for what varies anyway
    #[arg(long, conflicts_with_all = ["accept", "review", "repeat", "junit", "html"])]
    propose: bool,
    /// Write the new outcomes back to the corpus; narrow them with --case
    #[arg(long)]
    accept: bool,
    /// As --accept, asking for each case
    #[arg(long, conflicts_with = "accept")]
    review: bool,
    #[command(flatten)]
    program: ProgramOptions,
    #[command(flatten)]
    cases: CaseOptions,
    #[command(flatten)]
    rules: RuleOptions,
    #[command(flatten)]
    reports: ReportOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Cases")]
struct CaseOptions {
    /// Only the case with this id, in which * stands for any text; may be repeated
    #[arg(long, value_name = "ID")]
    case: Vec<String>,
    /// Only cases with this tag; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    tag: Vec<(String, String)>,
    /// Only this trace
    #[arg(long, value_name = "ID")]
    trace: Option<String>,
    /// Only this message, and those after it in its trace
    #[arg(long, value_name = "ID")]
    from: Option<String>,
}

impl CaseOptions {
    fn narrow(self, replay: replay::Replay) -> replay::Replay {
        let replay = self.case.iter().fold(replay, |replay, id| replay.case(id));
        let replay =
            self.tag.into_iter().fold(replay, |replay, (name, value)| replay.tag(name, value));
        let replay = self.trace.into_iter().fold(replay, replay::Replay::trace);
        self.from.into_iter().fold(replay, replay::Replay::from_message)
    }
}

fn variable(text: &str) -> Result<(OsString, OsString), &'static str> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Ok((text.into(), std::env::var_os(text).ok_or("the variable is not set")?)),
    }
}

impl Replay {
    pub async fn run(self, global: &Global) -> Result<Finding> {
        let player_of = |program| {
            (if self.program.exec { Player::exec } else { Player::program })(
                program,
                self.env.clone(),
            )
        };
        let mut replay = replay::Replay::new(&self.agent[0])
            .concurrency(self.concurrency)
            .timeout(self.timeout.unwrap_or(replay::Replay::DEFAULT_TIMEOUT))
            .repeat(self.repeat, self.pass_rate);
        for agent in &self.agent[1..] {
            replay = replay.with(agent, player_of(self.program.program()));
        }
        for (agent, command) in &self.with {
            replay = replay.with(agent, player_of(Program::new("sh", ["-c", command])));
        }
        // The default directory is not named, so nothing real is sent to it.
        if !self.live.is_empty() && global.bus.is_some() {
            replay = replay.live_bus(global.open().await?);
        }
        let player = player_of(self.program.program());
        replay = self.live.into_iter().fold(replay, replay::Replay::live);
        replay = self
            .corpora
            .iter()
            .try_fold(self.rules.apply(self.cases.narrow(replay))?, replay::Replay::corpus)?;
        replay = if self.nearest { replay.nearest() } else { replay };

        if self.propose {
            let proposal =
                unless_interrupted(replay.propose(player)).await?.context("interrupted")??;
            match global.json {
                true => global.print(&proposal, |_| Vec::new())?,
                false => write!(io::stdout(), "{proposal}")?,
            }
            return Ok(Finding::Fine);
        }
        let writes_back = self.accept || self.review;
        let reports = Reports::start(self.reports, &self.corpora, global.json, !self.review)?;
        replay = if writes_back { replay.for_accepting() } else { replay }.each(reports.listener());
        let verdict = unless_interrupted(replay.run(player)).await?.context("interrupted")??;
        reports.finish(&verdict)?;
        let left =
            if writes_back { review::write_back(&verdict, self.review)? } else { verdict.failed };
        Ok(if left == 0 { Finding::Fine } else { Finding::Something })
    }
}

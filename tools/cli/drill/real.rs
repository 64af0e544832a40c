//! The drill's checks on real processes and real files.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tapebus::{Bus, Error, Report, Selection, json, upkeep};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::Progress;
use super::load::payload_of;

/// What a check found; `Err` if a promise was broken.
type Found = Result<String, String>;

/// A scratch bus, and all that it has confirmed.
pub struct Victim {
    directory: PathBuf,
    random: fastrand::Rng,
    published: HashSet<String>,
    completed: HashSet<String>,
    ran_again: usize,
}

impl Victim {
    pub fn new(directory: PathBuf, seed: u64) -> Self {
        Self {
            directory,
            random: fastrand::Rng::with_seed(seed),
            published: HashSet::new(),
            completed: HashSet::new(),
            ran_again: 0,
        }
    }

    pub async fn kill_under_load(&mut self, kills: u64) -> Result<Found> {
        let mut progress = Progress::new("killing processes", kills);
        for round in 1..=kills {
            self.kill_once(round).await?;
            progress.reach(round);
        }
        let state = match self.state().await? {
            Ok(state) => state,
            Err(broken) => return Ok(Err(broken)),
        };
        let is_whole = |id: &&String| {
            state.get(*id).is_some_and(|report| report.message.payload == payload_of(id).into())
        };
        let is_done = |id: &&String| {
            state.get(*id).is_some_and(|report| report.result == Some(json!(id).into()))
        };
        let (whole, done) = (
            self.published.iter().filter(is_whole).count(),
            self.completed.iter().filter(is_done).count(),
        );
        let (published, completed, ran_again) =
            (self.published.len(), self.completed.len(), self.ran_again);
        let found = format!(
            "{whole} of {published} messages and {done} of {completed} results after {kills} kills; {ran_again} ran again"
        );
        Ok(if (whole, done, ran_again) == (published, completed, 0) {
            Ok(found)
        } else {
            Err(found)
        })
    }

    async fn kill_once(&mut self, round: u64) -> Result<()> {
        let (program, arguments) = crate::cli::options::launcher();
        let mut load = Command::new(program);
        load.args(arguments);
        load.arg("drill-load")
            .arg(&self.directory)
            .arg(round.to_string())
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        let mut load = load.spawn()?;
        let mut output = BufReader::new(load.stdout.take().context("it is piped")?);
        let (fatal_line, mut lines, mut line) = (self.random.u32(100..6000), 0, String::new());
        // The kill may cut the last line short.
        while output.read_line(&mut line).await? > 0 && line.pop() == Some('\n') {
            match line.split_once(' ') {
                Some(("published", id)) => drop(self.published.insert(id.into())),
                Some(("completed", id)) => drop(self.completed.insert(id.into())),
                Some((_, id)) => self.ran_again += usize::from(self.completed.contains(id)),
                None => {}
            }
            line.clear();
            lines += 1;
            if lines == fatal_line {
                load.start_kill()?;
            }
        }
        let status = load.wait().await?;
        ensure!(lines >= fatal_line, "the drill's process ended by itself, with {status}");
        Ok(())
    }

    pub async fn lose_index(&self) -> Result<Found> {
        self.survives("without index.redb", || {
            Ok(fs::remove_file(self.directory.join("index.redb"))?)
        })
        .await
    }

    pub async fn tear_tail(&self) -> Result<Found> {
        let tear = || {
            let mut segments: Vec<PathBuf> = fs::read_dir(self.directory.join("log"))?
                .map(|entry| Ok(entry?.path()))
                .collect::<Result<_>>()?;
            segments.retain(|path| path.extension().is_some_and(|extension| extension == "seg"));
            segments.sort();
            // The end of the last segment but one is space that is prepared, and not yet written.
            let segment = fs::File::options()
                .write(true)
                .open(segments.iter().nth_back(1).context("there is no log")?)?;
            segment.write_all_at(&[0xa5; 700], segment.metadata()?.len() - 1024)?;
            ensure!(
                upkeep::verify(&self.directory)?.torn_bytes > 0,
                "the drill failed to tear the log"
            );
            Ok(())
        };
        let found =
            self.survives("after stray sectors were written past the log's end", tear).await?;
        let after = upkeep::verify(&self.directory)?;
        let is_clean = after.damage.is_empty() && after.torn_bytes == 0;
        Ok(found.and_then(|found| {
            if is_clean { Ok(found) } else { Err(format!("verify then found {after:?}")) }
        }))
    }

    async fn survives(&self, how: &str, harm: impl FnOnce() -> Result<()>) -> Result<Found> {
        let before = self.state().await?;
        harm()?;
        let after = self.state().await?;
        Ok(before.and_then(|before| {
            let after = after?;
            let same = before.iter().filter(|(id, report)| after.get(*id) == Some(report)).count();
            let found = format!("{same} of {} messages unchanged {how}", before.len());
            if before == after { Ok(found) } else { Err(found) }
        }))
    }

    async fn state(&self) -> Result<Result<HashMap<String, Report>, String>> {
        let read = async {
            let (bus, mut state) = (Bus::open(&self.directory).await?, HashMap::new());
            let mut scan = bus.scan(Selection::All);
            while let Some(report) = scan.next().await? {
                state.insert(report.message.id.clone(), report);
            }
            bus.close().await.map(|()| state)
        };
        match read.await {
            Err(damage @ Error::Corrupt(_)) => Ok(Err(damage.to_string())),
            other => Ok(Ok(other?)),
        }
    }
}

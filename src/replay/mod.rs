//! Replays recorded messages to a new version of an agent, and compares what it does.

mod cases;
mod diff;
mod tape;

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

pub use diff::Difference;

use self::cases::Cases;
use self::diff::Rules;
use self::tape::Tape;
use crate::agent::{Agent, Until};
use crate::bus::Bus;
use crate::corpus::Reader;
use crate::message::{Command, ContextChange, ContextWrite, Error, Json, Registration, Result};
use crate::session::{ChildAgent, Program};

/// What a program needs in order to start at all. None of these holds a credential.
const BASIC_VARIABLES: [&str; 7] =
    ["PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "VIRTUAL_ENV"];

/// A replay of all that one agent handled.
///
/// Each such message is a *case*. It is delivered through a real, throwaway bus, and the agent's own
/// calls are answered from the tape, so that none of them reaches anything real.
pub struct Replay {
    cases: Cases,
    rules: Rules,
    concurrency: u32,
    timeout: Duration,
}

/// How a replay went.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// How many cases ran.
    pub cases: usize,
    /// How many showed no difference.
    pub passed: usize,
    /// How many showed some.
    pub failed: usize,
    /// Each case, in the order of the corpus.
    pub results: Vec<CaseResult>,
}

/// How one case went.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CaseResult {
    /// The message's id.
    pub id: String,
    /// Whether it showed no difference.
    pub passed: bool,
    /// Where the new version departs from the recording.
    pub differences: Vec<Difference>,
}

impl Replay {
    /// The time that a case may take, unless [`Replay::timeout`] says otherwise.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

    /// A replay of the messages that `agent` handled, with no corpus yet.
    pub fn new(agent: impl Into<String>) -> Self {
        Self {
            cases: Cases::new(agent.into()),
            rules: Rules::default(),
            concurrency: 1,
            timeout: Self::DEFAULT_TIMEOUT,
        }
    }

    /// Adds a corpus file's cases.
    pub fn corpus(mut self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        self.cases.load(Reader::open(path)?).map_err(|error| error.within(path.display()))?;
        Ok(self)
    }

    /// Leaves out of the comparison all that a JSONPath selects in the document
    /// `{"result" or "error", "sent": [{"type", "target", "payload"}]}`.
    pub fn ignore(mut self, path: &str) -> Result<Self> {
        self.rules.ignore(path)?;
        Ok(self)
    }

    /// Sets how many cases the agent gets at once. The default is one.
    pub fn concurrency(self, concurrency: u32) -> Self {
        Self { concurrency, ..self }
    }

    /// Sets the time that a case may take.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Replays to an agent in this process.
    pub async fn run(self, agent: Agent) -> Result<Verdict> {
        self.run_with(|bus, registration| {
            agent.registered_as(registration).run_until(bus, Until::DRAINED)
        })
        .await
    }

    /// Replays to a program that speaks the session protocol.
    ///
    /// Its other calls cannot be intercepted, so it gets no credentials: only a minimal environment,
    /// `variables`, and `TAPEBUS_REPLAY=1`.
    pub async fn run_program(
        self,
        program: Program,
        variables: Vec<(OsString, OsString)>,
    ) -> Result<Verdict> {
        let program = confined(program, variables);
        self.run_with(|bus, registration| {
            ChildAgent::new(registration, program).run_until(bus, Until::DRAINED)
        })
        .await
    }

    /// As [`Replay::run_program`], for a program that is run once for each message.
    pub async fn run_exec(
        self,
        program: Program,
        variables: Vec<(OsString, OsString)>,
    ) -> Result<Verdict> {
        let program = confined(program, variables);
        self.run_with(|bus, registration| {
            ChildAgent::new(registration, program).exec_until(bus, Until::DRAINED)
        })
        .await
    }

    async fn run_with<F: Future<Output = Result<()>>>(
        self,
        drain: impl FnOnce(Bus, Registration) -> F,
    ) -> Result<Verdict> {
        self.cases.require_some()?;
        let scratch = tempfile::Builder::new().prefix("tapebus-replay-").tempdir();
        let scratch = scratch.map_err(|error| Error::io("make a scratch directory", error))?;
        // The corpus may come from a bus with higher limits than the defaults.
        let bus = Bus::builder(scratch.path())
            .session(false)
            .configure(|settings| settings.lift_limits())
            .open()
            .await?;
        let mut registration = Registration::new(self.cases.agent()).concurrency(self.concurrency);
        (registration.max_retries, registration.ttl_seconds) =
            (Some(0), Some(self.timeout.as_secs_f64()));
        self.write_contexts(&bus).await?;
        let mut seqs = Vec::new();
        for batch in self.cases.all().chunks(1024) {
            let published = bus
                .publish_all(batch.iter().map(|case| case.stand_in(self.cases.agent())).collect())
                .await?;
            if let Some(error) = published.refused {
                return Err(error.within(format_args!(
                    "case {:?}",
                    batch[published.receipts.len()].message.id
                )));
            }
            seqs.extend(published.receipts.iter().map(|receipt| receipt.seq));
        }
        let (cases, artifacts) = self.cases.into_parts();
        let tape =
            Arc::new(Tape::new(seqs.into_iter().zip(cases).collect(), artifacts, self.rules));
        drain(bus.intercepted(tape.clone()), registration).await?;

        let (mut results, mut scan) = (Vec::new(), bus.scan(Default::default()));
        while let Some(report) = scan.next().await? {
            let differences = tape.judge(&report);
            results.push(CaseResult {
                id: report.message.id,
                passed: differences.is_empty(),
                differences,
            });
        }
        bus.close().await?;
        let passed = results.iter().filter(|result| result.passed).count();
        Ok(Verdict { cases: results.len(), passed, failed: results.len() - passed, results })
    }

    async fn write_contexts(&self, bus: &Bus) -> Result<()> {
        let mut writes = Vec::new();
        for (conversation_id, versions) in self.cases.pinned_contexts()? {
            let mut last: Option<(u64, &Json)> = None;
            for (version, state) in &versions {
                let addition = last
                    .filter(|(last, _)| last + 1 == *version)
                    .and_then(|(_, last)| ContextChange::addition(last, state));
                let write = Command::WriteContext(ContextWrite {
                    conversation_id: conversation_id.clone(),
                    expected_version: last.map_or(0, |(version, _)| version),
                    change: addition.unwrap_or_else(|| ContextChange::State(state.clone())),
                    as_version: Some(*version),
                    id: None,
                });
                writes.push(bus.submit(write).await);
                last = Some((*version, state));
            }
        }
        for write in writes {
            write.await?;
        }
        Ok(())
    }
}

fn confined(program: Program, variables: Vec<(OsString, OsString)>) -> Program {
    let basic =
        BASIC_VARIABLES.into_iter().filter_map(|name| Some((name.into(), std::env::var_os(name)?)));
    program.only_environment(basic.chain(variables).chain([("TAPEBUS_REPLAY".into(), "1".into())]))
}

//! Replays recorded messages to a new version of an agent, and compares what it does.
//!
//! ```no_run
//! # fn writer() -> tapebus::Agent { tapebus::Agent::new("writer") }
//! #[tokio::test]
//! async fn the_writer_does_what_it_did() -> tapebus::Result<()> {
//!     let replay = tapebus::replay::Replay::new("writer").corpus("tests/writer.jsonl")?;
//!     replay.run(writer()).await?.assert_passed();
//!     Ok(())
//! }
//! ```
#![allow(clippy::test_attr_in_doctest, reason = "the example is how to write a test")]

mod accept;
mod diff;
mod html;
mod judge;
mod junit;
mod place;
mod player;
mod policy;
mod propose;
mod renaming;
mod rules;
mod session;
mod shelf;
mod take;
mod tape;
mod verdict;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use wildmatch::WildMatch;

pub use accept::Change;
pub use diff::Difference;
pub use html::HtmlReport;
pub use junit::JunitReport;
pub use player::Player;
pub use propose::Proposal;
pub use rules::Rules;
pub use verdict::{CaseResult, Cost, Verdict, excerpt};

use self::policy::Policy;
use self::propose::Noise;
use self::session::{Session, by_case};
use self::shelf::{Choice, Shelf};
use self::tape::Options;
use crate::bus::Bus;
use crate::message::{Error, Result};

const MOST_CONCURRENCY: u32 = 4096;

type Listener = Box<dyn FnMut(CaseResult, Progress) -> Result<()> + Send>;

/// A replay of all that an agent handled.
///
/// Each such message is a *case*. It is delivered through a real, throwaway bus, and the agent's own
/// calls are answered from the tape, so that none of them reaches anything real.
pub struct Replay {
    corpora: Vec<PathBuf>,
    choice: Choice,
    rules: Rules,
    live: Vec<String>,
    others: Vec<Player>,
    options: Options,
    concurrency: u32,
    runs: u32,
    pass_rate: f64,
    keeps_changes: bool,
    listener: Option<Listener>,
}

/// How far a replay has got, in cases that no other leads to.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// How many have ended.
    pub done: usize,
    /// How many there are.
    pub total: usize,
}

impl Replay {
    /// The time that a case may take, unless [`Replay::timeout`] says otherwise.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

    /// A replay of the messages that `agent` handled, with no corpus yet.
    pub fn new(agent: impl Into<String>) -> Self {
        Self {
            corpora: Vec::new(),
            choice: Choice { agents: vec![agent.into()], ..Choice::default() },
            rules: Rules::default(),
            live: Vec::new(),
            others: Vec::new(),
            options: Options {
                answers_nearest: false,
                judge: None,
                live_bus: None,
                timeout: Self::DEFAULT_TIMEOUT,
            },
            concurrency: 1,
            runs: 1,
            pass_rate: 1.0,
            keeps_changes: false,
            listener: None,
        }
    }

    /// Adds a corpus file's cases, under the rules [beside](Rules::beside) it.
    pub fn corpus(mut self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        path.metadata()
            .map_err(|error| Error::io(format_args!("open {}", path.display()), error))?;
        self.corpora.push(path.into());
        Ok(self)
    }

    /// Replays another agent with it. Where one called the other, the new versions now do, and each
    /// is held to its own recording.
    pub fn with(mut self, agent: impl Into<String>, player: impl Into<Player>) -> Self {
        self.choice.agents.push(agent.into());
        self.others.push(player.into());
        self
    }

    /// Adds rules, for every corpus.
    pub fn rules(mut self, rules: Rules) -> Result<Self> {
        Policy::new(&rules, &[])?;
        self.rules = self.rules.and(rules);
        Ok(self)
    }

    /// Has a shell command decide the differences at the [judged](Rules::judged) paths, or with none
    /// at `$.result`. It reads `{"message", "path", "expected", "actual"}`, and ends with 0 to let
    /// one pass, or prints why not and ends with 1.
    pub fn judge(mut self, command: impl Into<String>) -> Self {
        self.options.judge = Some(command.into());
        self
    }

    /// Lets calls to a [target](Rules) run for real, and not count. Every model call's is `model`.
    pub fn live(mut self, target: impl Into<String>) -> Self {
        self.live.push(target.into());
        self
    }

    /// Says where the live calls go that the agent does not run itself.
    pub fn live_bus(mut self, bus: Bus) -> Self {
        self.options.live_bus = Some(bus);
        self
    }

    /// Gives a changed call the answer of the nearest recorded one. It is still a difference.
    pub fn nearest(mut self) -> Self {
        self.options.answers_nearest = true;
        self
    }

    /// Takes only the cases with this id, in which `*` stands for any text, or with another so given.
    pub fn case(mut self, id: &str) -> Self {
        self.choice.ids.push(WildMatch::new(id));
        self
    }

    /// Takes only the cases with this tag.
    pub fn tag(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.choice.tags.push((name.into(), value.into()));
        self
    }

    /// Takes only the cases of this trace.
    pub fn trace(mut self, trace_id: impl Into<String>) -> Self {
        self.choice.trace = Some(trace_id.into());
        self
    }

    /// Takes only this message and those after it in its trace.
    pub fn from_message(mut self, id: impl Into<String>) -> Self {
        self.choice.from = Some(id.into());
        self
    }

    /// Sets how many cases run at once. The default is one.
    pub fn concurrency(self, concurrency: u32) -> Self {
        Self { concurrency, ..self }
    }

    /// Sets the time that a case may take.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = timeout;
        self
    }

    /// Runs each case several times. It passes if at least this share of its runs does.
    pub fn repeat(self, runs: u32, pass_rate: f64) -> Self {
        Self { runs, pass_rate, ..self }
    }

    /// Hands each result over as it comes, in order, and keeps none. So memory does not grow with them.
    pub fn each(
        self,
        listener: impl FnMut(CaseResult, Progress) -> Result<()> + Send + 'static,
    ) -> Self {
        Self { listener: Some(Box::new(listener)), ..self }
    }

    /// Keeps the [changes](Verdict::changes), for [`Verdict::accept`].
    pub fn for_accepting(self) -> Self {
        Self { keeps_changes: true, ..self }
    }

    /// The ids of the cases that no other leads to, without running any.
    pub fn case_ids(&self) -> Result<Vec<String>> {
        let ids = |shelf: &Arc<Shelf>| {
            shelf.roots.iter().map(|line| Ok(shelf.exchange(*line)?.message.id)).collect::<Vec<_>>()
        };
        self.load()?.iter().flat_map(ids).collect()
    }

    /// Replays to the new version.
    pub async fn run(mut self, player: impl Into<Player>) -> Result<Verdict> {
        let (mut listener, pass_rate, keeps_changes) =
            (self.listener.take(), self.pass_rate, self.keeps_changes);
        let session = self.session(player.into())?;
        let (shelves, mut verdict) = (session.shelves.clone(), Verdict::default());
        let mut progress =
            Progress { done: 0, total: shelves.iter().map(|shelf| shelf.roots.len()).sum() };
        let take = |runs: Vec<Vec<tape::Played>>| {
            let results: Vec<CaseResult> =
                by_case(&runs).iter().map(|runs| CaseResult::of(runs, pass_rate)).collect();
            if keeps_changes
                && results.iter().any(|result| !result.passed || result.cost.live_calls > 0)
            {
                let differs = |family: &&Vec<tape::Played>| {
                    family.iter().any(|played| !played.differences.is_empty())
                };
                let family = runs.iter().find(differs).unwrap_or(&runs[0]);
                verdict.changes.push(Change::of(
                    family,
                    family.iter().map(|played| CaseResult::of(&[played], 1.0)).collect(),
                ));
            }
            progress.done += 1;
            for result in results {
                verdict.cases += 1;
                verdict.cost += result.cost;
                *if result.passed { &mut verdict.passed } else { &mut verdict.failed } += 1;
                match &mut listener {
                    Some(listener) => listener(result, progress)?,
                    None => verdict.results.push(result),
                }
            }
            Ok(())
        };
        session.play(take).await?;
        let mut rules: BTreeMap<&str, bool> = BTreeMap::new();
        shelves
            .iter()
            .flat_map(|shelf| shelf.policy.report())
            .for_each(|(rule, has_matched)| *rules.entry(rule).or_default() |= has_matched);
        verdict.unmatched_rules = rules
            .into_iter()
            .filter(|(_, has_matched)| !has_matched)
            .map(|(rule, _)| rule.into())
            .collect();
        // Misspelt, it would let every change to the calls that it was meant for pass.
        match verdict.unmatched_rules.iter().find(|rule| rule.starts_with("only ")) {
            Some(rule) => Err(Error::Invalid(format!(
                "the rule {rule:?} matched no call; correct it or remove it"
            ))),
            None => Ok(verdict),
        }
    }

    /// Runs each case twice on the version that was recorded, and proposes rules for what varies.
    pub async fn propose(self, player: impl Into<Player>) -> Result<Proposal> {
        let mut noise = Noise::default();
        let observe = |runs: Vec<Vec<tape::Played>>| {
            for runs in by_case(&runs) {
                noise.observe(
                    &runs[0].differences,
                    runs.get(1).map_or(&[], |second| &second.differences),
                );
            }
            Ok(())
        };
        self.nearest().repeat(2, 1.0).session(player.into())?.play(observe).await?;
        Ok(noise.proposal())
    }

    fn session(self, player: Player) -> Result<Session> {
        let problem = match self {
            Self { concurrency, .. } if !(1..=MOST_CONCURRENCY).contains(&concurrency) => {
                format!("concurrency: expected 1 to {MOST_CONCURRENCY}, found {concurrency}")
            }
            Self { runs, .. } if !(1..=1000).contains(&runs) => {
                format!("repeat: expected 1 to 1000, found {runs}")
            }
            Self { pass_rate, .. } if !(pass_rate > 0.0 && pass_rate <= 1.0) => {
                format!("pass rate: expected above 0 and at most 1, found {pass_rate}")
            }
            _ => {
                let shelves = self.load()?;
                let Self { choice, others, options, concurrency, runs, .. } = self;
                let players =
                    choice.agents.into_iter().zip([player].into_iter().chain(others)).collect();
                return Ok(Session { shelves, players, options, concurrency, runs });
            }
        };
        Err(Error::Invalid(problem))
    }

    fn load(&self) -> Result<Vec<Arc<Shelf>>> {
        let load = |path: &PathBuf| {
            let mut rules = Rules::beside(path)?.and(self.rules.clone());
            match (&self.options.judge, rules.judged.is_empty()) {
                (None, false) => {
                    return Err(Error::Invalid(
                        "judged: these paths need a judge; give its command with --judge".into(),
                    ));
                }
                (Some(_), true) => rules.judged.push("$.result".into()),
                _ => {}
            }
            let policy = Policy::new(&rules, &self.live)
                .map_err(|error| error.within(Rules::path_beside(path).display()))?;
            Shelf::load(path, &self.choice, policy)
                .map(Arc::new)
                .map_err(|error| error.within(path.display()))
        };
        let shelves: Vec<Arc<Shelf>> = self.corpora.iter().map(load).collect::<Result<_>>()?;
        // A replay of nothing must not pass, nor one of a team with a misspelt member.
        let has_cases =
            |agent: &&String| shelves.iter().any(|shelf| shelf.handlers.contains(*agent));
        if let Some(agent) = self.choice.agents.iter().find(|agent| !has_cases(agent)) {
            let others: std::collections::BTreeSet<&String> =
                shelves.iter().flat_map(|shelf| &shelf.handlers).collect();
            return Err(Error::Invalid(format!(
                "no cases: {agent:?} handled no message in the corpus, whose agents are {:?}",
                Vec::from_iter(others)
            )));
        }
        match shelves.iter().any(|shelf| !shelf.roots.is_empty()) {
            true => Ok(shelves),
            false => Err(Error::Invalid("no cases: none passes the filters".into())),
        }
    }
}

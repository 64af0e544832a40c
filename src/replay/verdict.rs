//! How a replay went.

use std::fmt;
use std::ops::AddAssign;

use serde::Serialize;

use super::accept::{self, Change};
use super::diff::Difference;
use super::take::{Source, document};
use super::tape::Played;
use crate::corpus::Exchange;
use crate::message::{Json, Result, Usage, kind, quotable};
use crate::session::printable;

/// How much a line shows of what two long values share before they part.
const LEAD_CHARS: usize = 40;

/// How a replay went. It displays as its failures and its counts.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// How many cases ran.
    pub cases: usize,
    /// How many passed.
    pub passed: usize,
    /// How many did not.
    pub failed: usize,
    /// The sum over all cases.
    pub cost: Cost,
    /// The rules that applied to nothing, which are likely misspelt or out of date.
    pub unmatched_rules: Vec<String>,
    /// Each case, in the order of the corpus, unless [`Replay::each`](super::Replay::each) took them.
    pub results: Vec<CaseResult>,
    /// What could be written back, if [`Replay::for_accepting`](super::Replay::for_accepting) asked.
    #[serde(skip)]
    pub changes: Vec<Change>,
}

/// How one case went. It displays as its differences.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CaseResult {
    /// The message's id.
    pub id: String,
    /// Whether enough of its runs showed no difference.
    pub passed: bool,
    /// Where the first run that failed departs from the recording.
    pub differences: Vec<Difference>,
    /// The agent that handled it.
    pub agent: String,
    /// How often it ran.
    pub runs: u32,
    /// How many of those runs showed no difference.
    pub passed_runs: u32,
    /// That of the run whose differences these are, or else of the first.
    pub cost: Cost,
    /// If it differs: all that was compared, as recorded and as replayed.
    #[serde(skip)]
    pub documents: Option<[Json; 2]>,
}

/// What a case took, then and now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// Calls that were answered from the tape or by a stub.
    pub taped_calls: u64,
    /// Calls that ran for real.
    pub live_calls: u64,
    /// How long the recorded attempt took, or 0 if the corpus does not say.
    pub recorded_ms: u64,
    /// How long the replay took, with the recorded time of the taped calls added one after another.
    pub replayed_ms: u64,
    /// The tokens of the recorded model calls.
    pub recorded_tokens: u64,
    /// The tokens of the replayed ones, taped or live.
    pub replayed_tokens: u64,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, more: Self) {
        self.taped_calls += more.taped_calls;
        self.live_calls += more.live_calls;
        self.recorded_ms = self.recorded_ms.saturating_add(more.recorded_ms);
        self.replayed_ms = self.replayed_ms.saturating_add(more.replayed_ms);
        self.recorded_tokens = self.recorded_tokens.saturating_add(more.recorded_tokens);
        self.replayed_tokens = self.replayed_tokens.saturating_add(more.replayed_tokens);
    }
}

fn tokens<'a>(calls: impl Iterator<Item = &'a Exchange>) -> u64 {
    let usages = calls
        .filter(|call| call.is_step || call.message.kind == kind::MODEL_CALL)
        .filter_map(|call| Usage::of(call.result.as_ref()?));
    usages.map(|usage| usage.input_tokens + usage.output_tokens).sum()
}

impl CaseResult {
    /// From the runs of one case, of which there is at least one.
    pub(super) fn of(runs: &[&Played], pass_rate: f64) -> Self {
        let passed_runs = runs.iter().filter(|run| run.differences.is_empty()).count() as u32;
        let Played { take, outcome, differences, duration } =
            runs.iter().find(|run| !run.differences.is_empty()).unwrap_or(&runs[0]);
        let (case, sent) = (&take.case, || take.sent.iter().map(|sent| &sent.exchange));
        let recorded = || case.calls.iter().map(|call| &call.exchange);
        let count = |sources: &[Source]| {
            take.sent.iter().filter(|sent| sources.contains(&sent.source)).count() as u64
        };
        let is_waited_for =
            |call: &&Exchange| call.result.is_some() && call.message.kind != kind::SIGNAL;
        let documents = || {
            let recorded =
                document(&case.exchange.outcome()?, recorded().map(|call| &call.message));
            Some(
                [recorded, document(outcome, sent().map(|call| &call.message))]
                    .map(|whole| case.shelf.policy.redactor.clone().redact(&whole)),
            )
        };
        Self {
            id: case.id().into(),
            passed: f64::from(passed_runs) / runs.len() as f64 >= pass_rate,
            differences: differences.clone(),
            agent: case.agent().into(),
            runs: runs.len() as u32,
            passed_runs,
            cost: Cost {
                taped_calls: count(&[Source::Tape, Source::Nearest, Source::Earlier, Source::Stub]),
                live_calls: count(&[Source::Live]),
                recorded_ms: case.exchange.duration_ms.unwrap_or(0),
                replayed_ms: sent()
                    .filter(is_waited_for)
                    .filter_map(|call| call.duration_ms)
                    .fold(duration.as_millis() as u64, u64::saturating_add),
                recorded_tokens: tokens(recorded()),
                replayed_tokens: tokens(sent()),
            },
            documents: (!differences.is_empty()).then(documents).flatten(),
        }
    }
}

impl Verdict {
    /// For tests.
    ///
    /// # Panics
    ///
    /// If a case failed, with what differs.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.failed == 0, "the replay found differences\n{self}");
    }

    /// Writes these changes back to their corpora, as the new standard. A file is replaced whole or not
    /// at all, and none is until all are written.
    pub fn accept<'a>(changes: impl IntoIterator<Item = &'a Change>) -> Result<()> {
        accept::write(changes)
    }

    /// The counts, in a line.
    pub fn summary(&self) -> String {
        let Cost { taped_calls, live_calls, .. } = self.cost;
        let calls = if taped_calls + live_calls > 0 {
            format!("; calls: {taped_calls} taped, {live_calls} live")
        } else {
            String::new()
        };
        format!(
            "{} case{}: {} passed, {} failed{calls}",
            self.cases,
            if self.cases == 1 { "" } else { "s" },
            self.passed,
            self.failed
        )
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.results.iter().filter(|result| !result.passed).try_for_each(|result| result.fmt(f))?;
        self.unmatched_rules
            .iter()
            .try_for_each(|rule| writeln!(f, "this rule matched nothing: {}", printable(rule)))?;
        f.write_str(&self.summary())
    }
}

impl fmt::Display for CaseResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = if self.runs > 1 {
            format!("  ({} of {} runs passed)", self.passed_runs, self.runs)
        } else {
            String::new()
        };
        writeln!(
            f,
            "{} {}{runs}",
            if self.passed { "PASSED" } else { "FAILED" },
            printable(&self.id)
        )?;
        for Difference { path, expected, actual, note, reason, .. } in &self.differences {
            let remarks: Vec<&str> = note.iter().copied().chain(reason.as_deref()).collect();
            let remarks = if remarks.is_empty() {
                String::new()
            } else {
                format!("  ({})", excerpt(&remarks.join(": ")))
            };
            writeln!(f, "  {}", printable(&format!("{path}{remarks}")))?;
            let [expected, actual] =
                [expected, actual].map(|value| value.as_ref().map_or("(nothing)", Json::as_str));
            // Long texts often differ only near their ends.
            let shared =
                expected.chars().zip(actual.chars()).take_while(|(old, new)| old == new).count();
            let (skipped, lead) =
                if shared > 3 * LEAD_CHARS { (shared - LEAD_CHARS, "…") } else { (0, "") };
            for (side, text) in [("recorded", expected), ("replayed", actual)] {
                writeln!(
                    f,
                    "    {side}  {lead}{}",
                    printable(&excerpt(&text.chars().skip(skipped).collect::<String>()))
                )?;
            }
        }
        Ok(())
    }
}

/// The start of a long text, and its length.
pub fn excerpt(text: &str) -> String {
    match quotable(text) {
        start if start.len() < text.len() => format!("{start}… ({} bytes)", text.len()),
        whole => whole.to_owned(),
    }
}

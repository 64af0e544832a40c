//! A task as a tree, with where its time went.

use foldhash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{AttemptOutcome, Report, State};

/// All the messages of one task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Trace {
    /// Its id.
    pub trace_id: String,
    /// Each message, followed by those that descend from it.
    pub hops: Vec<Hop>,
    /// Whether it has more messages than these.
    pub truncated: bool,
    /// The moment that it shows.
    #[cfg_attr(feature = "server", schemars(with = "String"))]
    pub at: Timestamp,
}

/// One message of a trace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Hop {
    /// The message and its attempts, with long values cut short.
    pub report: Report,
    /// How many of its ancestors are in the trace.
    pub depth: u32,
    /// Its time before an attempt, and between attempts.
    pub queued_ms: f64,
    /// Its time with a handler that was not waiting.
    pub working_ms: f64,
    /// Its time waiting on its own requests, or parked.
    pub waiting_ms: f64,
    /// The stretches of its life, in order: each `queued`, `working`, `waiting` or `parked`, and
    /// how many milliseconds it lasted.
    pub stages: Vec<(String, f64)>,
    /// What holds it up or has gone wrong, in words.
    pub problem: Option<String>,
}

/// A message, whether its sender waited for it, and what the bus knows to be holding it up.
pub(crate) type Found = (Report, bool, Option<String>);

type Span = (Timestamp, Timestamp);

impl Trace {
    /// From its messages, in the order of publishing.
    pub(crate) fn of(found: Vec<Found>, truncated: bool, at: Timestamp) -> Self {
        let places: HashMap<&String, usize> = found
            .iter()
            .enumerate()
            .map(|(place, (report, ..))| (&report.message.id, place))
            .collect();
        let (mut children, mut open) = (vec![Vec::new(); found.len()], Vec::new());
        let mut waits: Vec<Vec<Span>> = vec![Vec::new(); found.len()];
        for (place, (report, is_awaited, _)) in found.iter().enumerate().rev() {
            let Some(&parent) = report
                .message
                .parent_id
                .as_ref()
                .and_then(|parent| places.get(parent))
                .filter(|parent| **parent < place)
            else {
                open.push((place, 0));
                continue;
            };
            children[parent].push(place);
            // A step's waits are its handler's too.
            let own = report
                .message
                .created_at
                .filter(|_| *is_awaited)
                .map(|start| (start, report.ended_at.unwrap_or(at)));
            let inherited = if report.is_step { waits[place].clone() } else { Vec::new() };
            waits[parent].extend(own.into_iter().chain(inherited));
        }
        let trace_id = found
            .first()
            .and_then(|(report, ..)| report.message.trace_id.clone())
            .unwrap_or_default();
        let (mut found, mut hops): (Vec<_>, _) =
            (found.into_iter().map(Some).collect(), Vec::new());
        while let Some((place, depth)) = open.pop() {
            open.extend(children[place].iter().map(|child| (*child, depth + 1)));
            hops.extend(found[place].take().map(|(report, _, holdup)| {
                Hop::of(report, depth, std::mem::take(&mut waits[place]), holdup, at)
            }));
        }
        Self { trace_id, hops, truncated, at }
    }
}

impl Hop {
    fn of(
        report: Report,
        depth: u32,
        mut waits: Vec<Span>,
        holdup: Option<String>,
        at: Timestamp,
    ) -> Self {
        let (mut stages, mut reached) =
            (Vec::<(String, f64)>::new(), report.message.created_at.unwrap_or(at));
        let mut pass = |stage: &str, until: Timestamp| {
            let millis = until.duration_since(reached).as_micros() as f64 / 1e3;
            reached = reached.max(until);
            match stages.last_mut().filter(|(last, _)| last == stage) {
                _ if millis <= 0.0 => {}
                Some((_, length)) => *length += millis,
                None => stages.push((stage.into(), millis)),
            }
        };
        waits.sort();
        // A signal is nothing but a wait.
        let mut between =
            if report.is_step && report.attempts.is_empty() { "parked" } else { "queued" };
        between = if report.message.target.kind.fans_out() { "waiting" } else { between };
        for attempt in &report.attempts {
            let end = attempt.ended_at.unwrap_or(at);
            pass(between, attempt.delivered_at);
            for (from, until) in &waits {
                pass("working", end.min(*from));
                pass("waiting", end.min(*until));
            }
            pass("working", end);
            between =
                if attempt.outcome == Some(AttemptOutcome::Parked) { "parked" } else { "queued" };
        }
        pass(between, report.ended_at.unwrap_or(at));

        let total = |names: &[&str]| {
            stages
                .iter()
                .filter(|(stage, _)| names.contains(&&**stage))
                .fold(0.0, |sum, (_, millis)| sum + millis)
        };
        let last_error = || report.attempts.iter().rev().find_map(|attempt| attempt.error.as_ref());
        let problem = holdup.or_else(|| match report.state {
            State::Parked => Some(format!("it waits for signal {}", report.waiting_for.join(", "))),
            State::Retrying => {
                last_error().map(|error| format!("it failed, and will be tried again: {error}"))
            }
            _ => report.error.as_ref().map(|fault| format!("{}: {}", fault.code, fault.message)),
        });
        Self {
            depth,
            queued_ms: total(&["queued"]),
            working_ms: total(&["working"]),
            waiting_ms: total(&["waiting", "parked"]),
            stages,
            problem,
            report,
        }
    }
}

//! Writing new outcomes back to a corpus.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::CaseResult;
use super::shelf::{LineNumber, Shelf, stamp};
use super::take::{Outcome, Sent, Source, Take};
use super::tape::Played;
use crate::corpus::{Exchange, Line, MASK, Writer};
use crate::message::{Error, Json, Key, Message, Result};

/// What accepting one case would write, with the other agents' cases that it led to. A case has
/// one if it failed, or if it made a call live.
#[derive(Clone)]
#[non_exhaustive]
pub struct Change {
    /// The cases, the first of which led to the others.
    pub results: Vec<CaseResult>,
    /// Why it cannot be accepted, if it cannot.
    pub obstacle: Option<String>,
    /// Whether it would put a failure in place of a result, as a broken agent's does.
    pub loses_a_result: bool,
    shelf: Arc<Shelf>,
    edits: Vec<(LineNumber, Edit)>,
}

#[derive(Clone)]
enum Edit {
    Payload(Json),
    Outcome(Option<Outcome>, Option<u64>),
    /// The call is no longer expected.
    Retire,
    /// A new call follows the line.
    Add(Box<Exchange>),
}

impl fmt::Debug for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Change")
            .field("results", &self.results)
            .field("obstacle", &self.obstacle)
            .finish_non_exhaustive()
    }
}

impl Change {
    pub(super) fn of(family: &[Played], results: Vec<CaseResult>) -> Self {
        let edits = family
            .iter()
            .zip(&results)
            .flat_map(|(played, result)| edits(played, result))
            .collect();
        Self {
            obstacle: family.iter().find_map(obstacle),
            loses_a_result: family
                .iter()
                .any(|played| played.outcome.is_err() && played.take.case.exchange.error.is_none()),
            shelf: family[0].take.case.shelf.clone(),
            edits,
            results,
        }
    }
}

/// An outcome that the replay itself brought about is no standard for anything.
fn obstacle(Played { take, outcome, .. }: &Played) -> Option<String> {
    let policy = &take.case.shelf.policy;
    let mut recorded =
        take.case.calls.iter().map(|call| &call.exchange).chain([&take.case.exchange]);
    if let Some(missed) = take.sent.iter().find(|sent| sent.source == Source::Missed) {
        let name = &missed.exchange.message.target.name;
        Some(format!(
            "its call to {name} got no answer; run that with --live, or let it keep its recorded answer with --nearest"
        ))
    } else if let Some(fault) = outcome.as_ref().err().filter(|fault| fault.code != "failed") {
        Some(format!("the agent gave no answer: {}", fault.message))
    } else if !policy.redactor.masks()
        && recorded.any(|exchange| Json::of(exchange).as_str().contains(MASK))
    {
        Some("it was recorded with --redact, so give the same patterns, or the secrets would be written back".into())
    } else {
        None
    }
}

fn edits(Played { take, outcome, .. }: &Played, result: &CaseResult) -> Vec<(LineNumber, Edit)> {
    let Take { case, sent, .. } = take;
    let duration = case.exchange.duration_ms.map(|recorded| {
        if result.cost.live_calls > 0 { result.cost.replayed_ms } else { recorded }
    });
    let (mut edits, mut ids) =
        (vec![(case.line, Edit::Outcome(Some(outcome.clone()), duration))], Vec::<String>::new());
    // A new call goes after the one before it, to keep the order.
    let mut last = case.line;
    for Sent { exchange, source, recorded, within, .. } in sent.iter() {
        let old = recorded.map(|at| &case.calls[at]);
        let is_same =
            old.is_some_and(|old| old.exchange.message.payload == exchange.message.payload);
        // A call that another agent handled is also that agent's case, which must stay as it was.
        if let Some(old) = old.filter(|old| {
            old.is_case || old.exchange.handled_by.is_none() || (is_same && *source != Source::Live)
        }) {
            edits.extend(
                (!is_same).then(|| (old.line, Edit::Payload(exchange.message.payload.clone()))),
            );
            if !old.is_case && *source != Source::Stub && (*source == Source::Live || !is_same) {
                edits.push((old.line, Edit::Outcome(exchange.outcome(), exchange.duration_ms)));
            }
            last = last.max(old.line);
            ids.push(old.exchange.message.id.clone());
            continue;
        }
        edits.extend(old.map(|old| (old.line, Edit::Retire)));
        last = last.max(old.map_or(0, |old| old.line));
        let parent = within.and_then(|step| ids.get(step)).map_or(case.id(), |id| id).to_owned();
        let Message { kind, target, payload, read_only, .. } = exchange.message.clone();
        let id =
            Key::of(&[&parent, &ids.len().to_string(), &target.name, payload.as_str()]).to_id();
        let (source, trace_id) =
            (Some(case.agent().to_owned()), case.exchange.message.trace_id.clone());
        let message = Message {
            parent_id: Some(parent),
            source,
            trace_id,
            read_only,
            ..Message::new(target, payload).with_kind(kind).with_id(&id)
        };
        edits.push((last, Edit::Add(Box::new(Exchange { message, ..exchange.clone() }))));
        ids.push(id);
    }
    let dropped = case
        .calls
        .iter()
        .enumerate()
        .filter(|(at, _)| sent.iter().all(|sent| sent.recorded != Some(*at)));
    edits.extend(dropped.map(|(_, call)| (call.line, Edit::Retire)));
    edits
}

pub(super) fn write<'a>(changes: impl IntoIterator<Item = &'a Change>) -> Result<()> {
    let mut by_shelf: BTreeMap<*const Shelf, (&Shelf, BTreeMap<LineNumber, Vec<&Edit>>)> =
        BTreeMap::new();
    for Change { results, obstacle, shelf, edits, .. } in changes {
        if let Some(obstacle) = obstacle {
            return Err(Error::Conflict(format!(
                "case {:?} cannot be accepted: {obstacle}",
                results[0].id
            )));
        }
        let (_, by_line) = by_shelf.entry(Arc::as_ptr(shelf)).or_insert((shelf, BTreeMap::new()));
        edits.iter().for_each(|(line, edit)| by_line.entry(*line).or_default().push(edit));
    }
    let writers = by_shelf.into_values().map(|(shelf, edits)| {
        rewrite(shelf, &edits).map_err(|error| error.within(shelf.path.display()))
    });
    Writer::finish_all(writers.collect::<Result<_>>()?).map(drop)
}

fn rewrite(shelf: &Shelf, edits: &BTreeMap<LineNumber, Vec<&Edit>>) -> Result<Writer> {
    if shelf.stamp.is_none() || stamp(&shelf.path) != shelf.stamp {
        return Err(Error::Conflict(
            "it is no plain file, or has changed since it was read".into(),
        ));
    }
    let mut out = Writer::create(&shelf.path)?.redacting_as(shelf.policy.redactor.clone());
    for line in shelf.lines() {
        let Some(edits) = edits.get(&line) else {
            out.copy(&shelf.text(line)?)?;
            continue;
        };
        let (before, mut added) = (shelf.exchange(line)?, Vec::new());
        let mut exchange = before.clone();
        for edit in edits {
            match (*edit).clone() {
                Edit::Payload(payload) => exchange.message.payload = payload,
                Edit::Outcome(outcome, duration_ms) => {
                    exchange.set_outcome(outcome);
                    exchange.duration_ms = duration_ms;
                }
                Edit::Retire => exchange.incidental = true,
                Edit::Add(call) => added.push(call),
            }
        }
        if exchange == before {
            out.copy(&shelf.text(line)?)?;
        } else if exchange.handled_by.is_some() || exchange.incidental == before.incidental {
            out.write(Line::Message(Box::new(exchange)))?;
        }
        added.into_iter().try_for_each(|call| out.write(Line::Message(call)))?;
    }
    Ok(out)
}

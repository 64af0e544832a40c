//! One run of one case: the calls that it has made, and the recorded ones that they repeat.

use std::cell::OnceCell;
use std::iter::repeat_n;
use std::sync::Arc;

use foldhash::HashSet;
use serde_json::{Value, json};

use super::diff::{Comparison, Difference, Judgements, Side};
use super::place::{Place, opened};
use super::policy::{Marks, Policy};
use super::renaming::{Renaming, places};
use super::shelf::{Case, trace_of};
use crate::corpus::Exchange;
use crate::message::{Fault, Json, Key, Message, Result};

pub(super) const NOT_RECORDED: &str = "not_recorded";
pub(super) const USED_UP: &str = "sent more often than recorded: its answers are used up";
pub(super) const ADDED: &str = "sent, but not recorded";
pub(super) const DROPPED: &str = "recorded, but not sent";

pub(super) type Outcome = Result<Json, Fault>;

pub(super) struct Take {
    pub case: Arc<Case>,
    pub sent: Vec<Sent>,
    pub judgements: Judgements,
    /// Which recorded calls have been repeated.
    is_used: Vec<bool>,
    recorded: Vec<OnceCell<Compared>>,
    renaming: Renaming,
}

pub(super) struct Sent {
    /// With the outcome that it was given.
    pub exchange: Exchange,
    pub source: Source,
    /// The recorded call that it stands for.
    pub recorded: Option<usize>,
    /// The step, among these, that made it.
    pub within: Option<usize>,
    compared: OnceCell<Compared>,
}

/// Where a call's answer came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// It repeats its recorded call.
    Tape,
    /// It differs from its recorded call, and was given that one's answer all the same.
    Nearest,
    Earlier,
    Stub,
    Live,
    /// It wanted an answer, and got none.
    Missed,
    /// It is not recorded, and wanted no answer.
    Unawaited,
}

/// A call as it is compared, and what the rules allow in it.
struct Compared {
    call: Json,
    place: Place,
    marks: Marks,
}

/// What is compared of a message. Ids are left out: they differ from run to run.
fn comparable(message: &Message) -> Json {
    Json::object([
        ("type", Json::of(&message.kind)),
        ("target", Json::of(&message.target)),
        ("payload", message.payload.clone()),
    ])
}

fn open(json: &Json) -> Value {
    opened(json, Json::DEEPEST_INSPECTED)
}

fn outcome_member(outcome: &Outcome) -> (&'static str, Json) {
    match outcome {
        Ok(result) => ("result", result.clone()),
        Err(fault) => ("error", Json::of(fault)),
    }
}

/// All that is compared of one run.
pub(super) fn document<'a>(outcome: &Outcome, calls: impl Iterator<Item = &'a Message>) -> Json {
    Json::object([
        outcome_member(outcome),
        ("sent", Json::of(&calls.map(comparable).collect::<Vec<_>>())),
    ])
}

impl Compared {
    fn new(message: &Message, index: usize, policy: &Policy) -> Self {
        let call = policy.redactor.clone().redact(&comparable(message));
        // Only its own place in the list bears on what the rules allow in it.
        let marks = policy.marks(
            || json!({"sent": Value::from_iter(repeat_n(Value::Null, index).chain([open(&call)]))}),
        );
        Self { call, place: Place::of_call(index), marks }
    }

    fn side(&self) -> Side<'_> {
        Side { value: Some(self.call.clone()), place: self.place.clone(), marks: &self.marks }
    }

    fn absent(&self) -> Side<'_> {
        Side { value: None, ..self.side() }
    }
}

fn has_same_addressee(one: &Message, other: &Message) -> bool {
    one.kind == other.kind && one.target == other.target
}

/// What else tells equal calls apart. A call with no conversation of its own is in its case's.
fn setting<'a>(call: &'a Message, case: &'a Message) -> impl PartialEq {
    let context = call.context_ref.as_ref().or(case.context_ref.as_ref());
    let conversation = context.map(|context| &context.conversation_id);
    (conversation, &call.access_scope, &call.order_key, &call.reply_to)
}

impl Take {
    pub fn new(case: Arc<Case>) -> Self {
        Self {
            sent: Vec::new(),
            judgements: Judgements::default(),
            is_used: vec![false; case.calls.len()],
            recorded: case.calls.iter().map(|_| OnceCell::new()).collect(),
            renaming: renaming(&case, Vec::new()),
            case,
        }
    }

    /// Notes a call, as yet unanswered, and gives its index. On a real bus, a known id is the same call.
    pub fn note(
        &mut self,
        message: &Message,
        is_step: bool,
        within: Option<usize>,
    ) -> Result<usize, usize> {
        if let Some(first) =
            self.sent.iter().position(|sent| sent.exchange.message.id == message.id)
        {
            return Err(first);
        }
        let exchange = Exchange { is_step, ..Exchange::new(message.clone()) };
        self.sent.push(Sent {
            exchange,
            source: Source::Unawaited,
            recorded: None,
            within,
            compared: OnceCell::new(),
        });
        Ok(self.sent.len() - 1)
    }

    /// Takes a recorded call for a sent one, and gives its outcome with the agent's present ids.
    pub fn pair(&mut self, sent: usize, recorded: usize, source: Source) -> Option<Outcome> {
        self.is_used[recorded] = true;
        (self.sent[sent].recorded, self.sent[sent].source) = (Some(recorded), source);
        let recorded = &self.case.calls[recorded].exchange;
        self.sent[sent].exchange.duration_ms = recorded.duration_ms;
        recorded.outcome().map(|outcome| outcome.map(|result| self.renaming.apply(result)))
    }

    fn unused(&self) -> Vec<usize> {
        (0..self.is_used.len()).filter(|at| !self.is_used[*at]).collect()
    }

    fn message(&self, sent: usize) -> &Message {
        &self.sent[sent].exchange.message
    }

    /// Compares a sent call with a recorded one of this case. With `binds`, the ids that they rename
    /// stay renamed.
    fn differences(
        &mut self,
        recorded: usize,
        sent: usize,
        binds: impl Fn(&[Difference]) -> bool,
    ) -> Vec<Difference> {
        let (old, new, policy) = (
            &self.case.calls[recorded].exchange.message,
            &self.sent[sent],
            &self.case.shelf.policy,
        );
        if old.payload == new.exchange.message.payload
            && has_same_addressee(old, &new.exchange.message)
        {
            return Vec::new();
        }
        let expected = self.recorded[recorded].get_or_init(|| Compared::new(old, recorded, policy));
        let actual =
            new.compared.get_or_init(|| Compared::new(&new.exchange.message, sent, policy));
        let mark = self.renaming.mark();
        let mut comparison = Comparison {
            renaming: &mut self.renaming,
            judgements: &mut self.judgements,
            target: Some(&old.target.name),
        };
        let found = comparison.compare(&expected.side(), &actual.side());
        if !binds(&found) {
            self.renaming.undo(mark);
        }
        found
    }

    /// Whether two calls could be one. A target's name may hold a generated id, as a scope's does.
    fn is_comparable(&self, recorded: usize, sent: usize) -> bool {
        let (old, new, ids) = (
            &self.case.calls[recorded].exchange.message,
            self.message(sent),
            &self.case.shelf.policy.ids,
        );
        has_same_addressee(old, new)
            || ((&old.kind, old.target.kind) == (&new.kind, new.target.kind)
                && ids.is_match(&old.target.name)
                && ids.split(&old.target.name).eq(ids.split(&new.target.name)))
    }

    /// The unused recorded call that a sent one repeats, whatever their order.
    pub fn find(&mut self, sent: usize) -> Option<usize> {
        let mut candidates = self.unused();
        candidates.retain(|recorded| self.is_comparable(*recorded, sent));
        let (call, payload_of) =
            (self.message(sent), |at: usize| &self.case.calls[at].exchange.message.payload);
        // Equal calls in two conversations must not swap answers when their order changes.
        let case = &self.case.exchange.message;
        candidates.sort_by_key(|at| {
            setting(&self.case.calls[*at].exchange.message, case) != setting(call, case)
        });
        if let Some(equal) = candidates.iter().find(|at| {
            call.payload == *payload_of(**at)
                && call.target == self.case.calls[**at].exchange.message.target
        }) {
            return Some(*equal);
        }
        // One that is the same value goes before one that is only alike.
        let canonical = call.payload.canonical();
        candidates.sort_by_cached_key(|at| payload_of(*at).canonical() != canonical);
        candidates
            .into_iter()
            .find(|recorded| self.differences(*recorded, sent, <[Difference]>::is_empty).is_empty())
    }

    /// The unused recorded call to the same target that is least unlike a sent one, and how.
    pub fn nearest(&mut self, sent: usize) -> Option<(usize, Vec<Difference>)> {
        let mut candidates = self.unused();
        candidates.retain(|recorded| self.is_comparable(*recorded, sent));
        candidates
            .into_iter()
            .map(|recorded| (recorded, self.differences(recorded, sent, |_| false)))
            .min_by_key(|(_, found)| found.len())
    }

    /// The used recorded calls that a sent one repeats.
    fn used_up(&mut self, sent: usize) -> Vec<usize> {
        let mut used: Vec<usize> = (0..self.is_used.len())
            .filter(|at| self.is_used[*at] && self.is_comparable(*at, sent))
            .collect();
        used.retain(|recorded| self.differences(*recorded, sent, |_| false).is_empty());
        used
    }

    /// The latest answer to such a call in this case, or before it in its conversation.
    pub fn look_back(&mut self, sent: usize) -> Result<Option<Outcome>> {
        let case = self.case.clone();
        if let Some(outcome) =
            self.used_up(sent).last().and_then(|at| case.calls[*at].exchange.outcome())
        {
            return Ok(Some(outcome));
        }
        let (call, policy) = (self.message(sent).clone(), &case.shelf.policy);
        let actual = Compared::new(&call, sent, policy);
        for calls in case.shelf.earlier_calls(case.line) {
            for earlier in calls?
                .iter()
                .rev()
                .map(|earlier| &earlier.exchange)
                .filter(|earlier| has_same_addressee(&earlier.message, &call))
            {
                // Another case's ids were not made up by this one.
                let mut comparison = Comparison {
                    renaming: &mut Renaming::none(),
                    judgements: &mut self.judgements,
                    target: None,
                };
                if earlier.outcome().is_some()
                    && comparison.is_alike(
                        &Compared::new(&earlier.message, sent, policy).side(),
                        &actual.side(),
                    )
                {
                    return Ok(earlier.outcome());
                }
            }
        }
        Ok(None)
    }

    /// What the agent is told of a call that the tape cannot answer.
    pub fn miss(&mut self, sent: usize) -> Fault {
        let target = self.message(sent).target.to_string();
        let shown = |value: &Option<Json>| {
            value.as_ref().map_or("nothing".into(), |value| super::verdict::excerpt(value.as_str()))
        };
        Fault::new(
            NOT_RECORDED,
            match (
                self.used_up(sent).len(),
                self.nearest(sent).and_then(|(_, found)| found.into_iter().next()),
            ) {
                (0, Some(first)) => format!(
                    "the recording has no such call to {target}; the nearest has {} at {}, not {}",
                    shown(&first.expected),
                    first.path,
                    shown(&first.actual)
                ),
                (0, None) => format!("the recording has no such call to {target}"),
                (count, _) => {
                    format!("the {count} recorded answers to this call to {target} are used up")
                }
            },
        )
    }

    /// All that differs. It gives each call that matched nothing the nearest recorded one that is
    /// left, so that a changed argument is one difference, and not a missing call and an added one.
    pub fn judge(&mut self, outcome: &Outcome) -> Vec<Difference> {
        let case = self.case.clone();
        let (policy, recorded_outcome) =
            (&case.shelf.policy, case.exchange.outcome().expect("a case has ended"));
        let recorded_calls = || case.calls.iter().map(|call| &call.exchange.message);
        policy.try_unmatched(recorded_calls(), || {
            open(&document(&recorded_outcome, recorded_calls()))
        });
        let outputs = self
            .sent
            .iter()
            .map(|sent| sent.exchange.message.payload.clone())
            .chain([outcome_member(outcome).1]);
        self.renaming = renaming(&case, outputs.collect());
        self.align();

        let mut found = Vec::new();
        for sent in (0..self.sent.len())
            .filter(|sent| policy.counts(self.message(*sent)))
            .collect::<Vec<_>>()
        {
            match self.sent[sent].recorded {
                Some(recorded) => found.extend(self.differences(recorded, sent, |_| true)),
                None if self.sent[sent].source == Source::Earlier => {}
                None => {
                    let note = if self.used_up(sent).is_empty() { ADDED } else { USED_UP };
                    found.extend(self.lone(&self.message(sent).clone(), sent, note));
                }
            }
        }
        for recorded in
            self.unused().into_iter().filter(|at| policy.counts(&case.calls[*at].exchange.message))
        {
            found.extend(self.lone(&case.calls[recorded].exchange.message, recorded, DROPPED));
        }
        if recorded_outcome != *outcome {
            let documents = [&recorded_outcome, outcome].map(|outcome| {
                policy.redactor.clone().redact(&Json::object([outcome_member(outcome)]))
            });
            let marks = documents.each_ref().map(|document| policy.marks(|| open(document)));
            let side = |at: usize| Side {
                value: Some(documents[at].clone()),
                place: Place::default(),
                marks: &marks[at],
            };
            let mut comparison = Comparison {
                renaming: &mut self.renaming,
                judgements: &mut self.judgements,
                target: None,
            };
            found.extend(comparison.compare(&side(0), &side(1)));
        }
        found
    }

    /// The closest pairs are taken first.
    fn align(&mut self) {
        let mut pairs = Vec::new();
        for sent in (0..self.sent.len())
            .filter(|at| {
                self.sent[*at].recorded.is_none() && self.sent[*at].source != Source::Earlier
            })
            .collect::<Vec<_>>()
        {
            for recorded in self.unused() {
                if self.is_comparable(recorded, sent) {
                    pairs.push((self.differences(recorded, sent, |_| false).len(), sent, recorded));
                }
            }
        }
        pairs.sort_unstable();
        for (_, sent, recorded) in pairs {
            if !self.is_used[recorded] && self.sent[sent].recorded.is_none() {
                (self.is_used[recorded], self.sent[sent].recorded) = (true, Some(recorded));
            }
        }
    }

    /// A call that only one run has.
    fn lone(&mut self, message: &Message, index: usize, note: &'static str) -> Vec<Difference> {
        let call = Compared::new(message, index, &self.case.shelf.policy);
        let (expected, actual) = if note == DROPPED {
            (call.side(), call.absent())
        } else {
            (call.absent(), call.side())
        };
        let mut comparison = Comparison {
            renaming: &mut self.renaming,
            judgements: &mut self.judgements,
            target: Some(&message.target.name),
        };
        comparison
            .compare(&expected, &actual)
            .into_iter()
            .map(|found| Difference { note: Some(note), ..found })
            .collect()
    }
}

/// An id is not the agent's own if the recording has it in the message, the context or an answer
/// before any call of the agent does, or if both runs have it.
fn renaming(case: &Arc<Case>, outputs: Vec<Json>) -> Renaming {
    let case = case.clone();
    let (policy, trace) = (&case.shelf.policy, Key::of(&[trace_of(&case.exchange.message)]));
    Renaming::new(policy.ids.clone(), policy.sightings.clone(), trace, move || {
        let ids = |json: &Json| {
            places(&case.shelf.policy.ids, json)
                .into_iter()
                .map(|place| json.as_str()[place].to_owned())
                .collect::<Vec<_>>()
        };
        let message = &case.exchange.message;
        let context =
            message.context_ref.iter().filter_map(|reference| case.shelf.context(reference).ok());
        let mut fixed: HashSet<String> = context
            .map(|context| context.state)
            .chain([Json::of(message)])
            .flat_map(|given| ids(&given))
            .collect();
        let mut own: HashSet<String> = HashSet::default();
        for Exchange { message, result, .. } in case.calls.iter().map(|call| &call.exchange) {
            own.extend(ids(&comparable(message)).into_iter().filter(|id| !fixed.contains(id)));
            fixed.extend(result.iter().flat_map(ids).filter(|id| !own.contains(id)));
        }
        own.extend(case.exchange.result.iter().flat_map(ids));
        fixed.extend(outputs.iter().flat_map(ids).filter(|id| own.contains(id)));
        fixed
    })
}

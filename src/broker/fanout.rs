//! Topics, broadcasts and lists. Each receiver gets a child message, a *copy*, with its own id and
//! ACK state over the one stored payload.
//!
//! The stored message is the intent. Copies are made in batches, under ids that come out the same
//! if a crash makes it start again.

use std::collections::VecDeque;

use serde_json::json;

use super::access::Party;
use super::publish::Parent;
use super::{Broker, Turn};
use crate::message::{Caller, Json, Key, Message, Name, Result, Seq, Target, TargetKind};
use crate::stored::{Ending, Entry, Event, Rule, Term, outcomes};

const COPIES_PER_STEP: usize = 128;

/// A message whose turn has come to be copied, or whose copies have all ended.
pub(super) struct Spreading {
    seq: Seq,
    /// `None` until the first batch.
    progress: Option<Progress>,
}

struct Progress {
    original: Parent,
    /// Each receiver, and the name that its copy's id is made from.
    receivers: VecDeque<(Target, String)>,
    made: Vec<Key>,
}

impl Spreading {
    pub fn of(seq: Seq) -> Self {
        Self { seq, progress: None }
    }
}

/// A redriven message is copied afresh.
fn copy_id(entry: &Entry, receiver: &str) -> String {
    Key::of_bytes(
        &[&entry.seq.to_string(), &entry.waiting_since().0.to_string(), receiver],
        &entry.id.0,
    )
    .to_id()
}

impl Broker {
    pub(super) fn spread(&mut self, turn: &mut Turn) -> Result<bool> {
        let Some(Spreading { seq, progress }) = self.spreading.pop_front() else {
            return Ok(false);
        };
        let Some(entry) = self.ledger.get(seq).filter(|entry| entry.ending().is_none()).cloned()
        else {
            return Ok(true);
        };
        if entry.has(Term::Spread) {
            return self.gather(turn, &entry).map(|()| true);
        }
        let mut progress = match progress {
            Some(progress) => progress,
            None => {
                let original = Parent::of(&entry, turn)?;
                Progress {
                    receivers: self.receivers(&entry, &original.message),
                    original,
                    made: Vec::new(),
                }
            }
        };
        for _ in 0..COPIES_PER_STEP {
            let Some((target, name)) = progress.receivers.pop_front() else {
                return self.finish_spreading(turn, &entry, progress.made).map(|()| true);
            };
            progress.made.push(self.copy(turn, &entry, &progress.original, target, &name)?);
        }
        self.spreading.push_front(Spreading { seq, progress: Some(progress) });
        Ok(true)
    }

    fn receivers(&self, entry: &Entry, message: &Message) -> VecDeque<(Target, String)> {
        let (route, namespace) = (&entry.route, &entry.route.namespace);
        let names: Vec<Name> = match route.target.kind {
            TargetKind::Topic => {
                self.topics.subscribers(namespace, &route.target.name).into_iter().collect()
            }
            TargetKind::Scope => {
                let members = self.members(Key::of(&[namespace, &route.target.name]));
                members
                    .filter(|member| Some(&***member) != message.source.as_deref())
                    .cloned()
                    .collect()
            }
            _ => {
                return route
                    .target
                    .members
                    .iter()
                    .cloned()
                    .zip((0..).map(|place: usize| place.to_string()))
                    .collect();
            }
        };
        let may_receive = |name: &Name| {
            self.registration_of(namespace, name, |registration| {
                let is_admin = registration.is_some_and(|registration| registration.is_admin);
                self.may_receive(Party { namespace, name, registration, is_admin }, route)
            })
        };
        names
            .into_iter()
            .filter(may_receive)
            .map(|name| (Target::agent(&*name), name.to_string()))
            .collect()
    }

    fn copy(
        &mut self,
        turn: &mut Turn,
        entry: &Entry,
        original: &Parent,
        receiver: Target,
        name: &str,
    ) -> Result<Key> {
        let bus = Caller::admin_of(entry.route.namespace.clone());
        let mut copy = Message {
            id: copy_id(entry, name),
            payload: Json::default(),
            meta: None,
            deliver_at: None,
            ..original.message.clone()
        };
        let id = bus.key(&copy.id);
        if self.find(turn, id)?.is_some() {
            return Ok(id);
        }
        let mut guard = entry.route.guard.clone();
        if receiver.kind == TargetKind::Scope {
            copy.scope_id = Some(receiver.name.clone());
            guard.0.retain(|rule| !matches!(rule, Rule::Scope(_)));
            guard.0.push(Rule::Scope(bus.key(&receiver.name)));
        }
        // It has its original's pin and deadline, which are settled, and not what the envelope asked for.
        let pinned_context =
            copy.context_ref.as_mut().and_then(|context| context.snapshot_version.take());
        let expires_at = copy.expires_at.take();
        let order = copy
            .order_key
            .as_ref()
            .map(|key| Key::of(&[&bus.namespace, key, &receiver.to_string()]));
        (copy.parent_id, copy.target) = (Some(original.message.id.clone()), receiver);

        let mut draft = self.compose(turn, &bus, id, &mut copy, guard, Some(original))?;
        draft
            .terms
            .iter_mut()
            .filter(|term| matches!(term, Term::Order(_)))
            .zip(order)
            .for_each(|(term, own)| *term = Term::Order(own));
        draft.terms.extend(entry.pin().filter(|_| pinned_context.is_some()).map(Term::Pinned));
        draft.terms.extend(entry.expires().map(Term::Expires));
        draft.terms.extend(entry.has(Term::IsReply).then_some(Term::IsReply));
        draft.terms.extend((entry.route.target.kind == TargetKind::Topic).then_some(Term::OnTopic));
        draft.terms.push(Term::CopyOf(entry.copy_of().unwrap_or(entry.id)));
        draft.message.expires_at = expires_at;
        if entry.route.target.kind != TargetKind::List {
            // A subscriber sees which topic it came on.
            draft.message.target = original.message.target.clone();
        }
        self.admit(turn, draft, None).map(|_| id)
    }

    /// A list waits for its copies. A topic or broadcast does not: a subscriber may be away for days.
    fn finish_spreading(&mut self, turn: &mut Turn, entry: &Entry, copies: Vec<Key>) -> Result<()> {
        if entry.route.target.kind != TargetKind::List {
            return self.conclude(
                turn,
                entry.seq,
                Ending::Done,
                Ok(&json!({"copies": copies.len()}).into()),
            );
        }
        self.unschedule(entry.seq);
        self.change_uses(entry.seq, |broker| {
            broker.emit(turn, Event::Spread { seq: entry.seq, awaited: copies })
        });
        self.schedule(turn, entry.seq);
        self.recheck_waits_on(turn, entry.seq);
        Ok(())
    }

    fn gather(&mut self, turn: &mut Turn, entry: &Entry) -> Result<()> {
        let Some(copies) = self.awaited(turn, entry)? else {
            // One was redriven in the meantime.
            self.schedule(turn, entry.seq);
            return Ok(());
        };
        let ids = (0..).map(|place: usize| copy_id(entry, &place.to_string()));
        let result =
            Json::of(&outcomes(ids.zip(&copies), self.settings.max_completion_bytes, turn.tape)?);
        self.conclude(turn, entry.seq, Ending::Done, Ok(&result))
    }
}

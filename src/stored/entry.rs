use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Extent, Route, Shared};
use crate::message::{AttemptOutcome, Key, LeaseId, Name, Seq, State, Time};

/// All that the broker knows of one message. Its content stays in the log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub seq: Seq,
    pub id: Key,
    pub route: Arc<Route>,
    pub priority: u8,
    pub published: Time,
    /// The envelope and payload.
    pub envelope: Extent,
    pub phase: Phase,
    /// How many attempts count against `max_retries`.
    pub spent: u32,
    pub terms: Box<[Term]>,
    pub attempts: Vec<Attempt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Queued,
    /// With the agent of the last attempt.
    Leased,
    Retrying {
        due: Time,
    },
    /// `outcome` is the result if it is done, and otherwise a fault.
    Ended {
        how: Ending,
        at: Time,
        outcome: Extent,
    },
    /// Until the signal among its steps comes.
    Parked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Done,
    Dead,
    Cancelled,
}

/// Something that is true of some messages only. Only `After` and `Attaches` repeat.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Term {
    /// `root` is the oldest ancestor, `hops` generations up.
    Parent {
        seq: Seq,
        root: Seq,
        hops: u32,
    },
    /// The trace, where it is not the message's own id.
    Trace(Key),
    TtlMicros(u64),
    MaxRetries(u32),
    NotBefore(Time),
    Expires(Time),
    Order(Key),
    Conversation(Key),
    Pinned(Pin),
    /// The envelope has a `reply_to`.
    WantsReply,
    /// The bus sent this as the parent's outcome.
    IsReply,
    /// `turn` is its new place among the messages of its order key.
    Redriven {
        at: Time,
        turn: Seq,
    },
    /// Its next attempt runs with nothing else in the process.
    Alone,
    OutageSince(Time),
    /// It waits for the message with this id to end.
    After(Key),
    Attaches(Key),
    /// Its payload and `meta` are those of the message with this id.
    CopyOf(Key),
    /// Every receiver has its copy. `After` now names those that it waits for.
    Spread,
    /// A `control_signal`, which goes ahead of all else.
    IsControl,
    /// The bus sent it, or an ancestor of it, to tell admins of something. Its own troubles are not
    /// told of in turn, or they would never end.
    IsNotice,
    /// A copy for a subscriber.
    OnTopic,
    /// How long a remote agent has extended its present lease for.
    LeasedUntil(Time),
    /// Its copies lie between these, among other messages.
    Copies {
        first: Seq,
        last: Seq,
    },
    /// Its parent's handler runs it, or as a signal waits for it. It is never routed.
    IsStep,
    /// A tool call that may change something.
    IsEffect,
    /// It has a parent, but is the first of another trace.
    StartsTrace,
    /// A handler sent it as a request, and so waited for it.
    IsAwaited,
}

/// A context version, and the last whole state at or before it. Those between are additions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pin {
    pub version: u64,
    pub base: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    /// Counts every delivery of the message, free ones too.
    pub delivery: u32,
    pub agent: Name,
    pub delivered: Time,
    pub received: Option<Time>,
    pub accepted: Option<Time>,
    pub ended: Option<(AttemptOutcome, Time)>,
    /// A [`FailureNote`](super::FailureNote).
    pub failure: Option<Extent>,
    pub progress: Option<Extent>,
    /// What the handler sent or asked for.
    pub calls: Vec<Seq>,
}

macro_rules! term {
    ($entry:expr, $pattern:pat $(if $guard:expr)? => $value:expr) => {
        $entry.terms.iter().find_map(|term| match *term {
            $pattern $(if $guard)? => Some($value),
            _ => None,
        })
    };
}

impl Entry {
    pub fn parent(&self) -> Option<Seq> {
        term!(self, Term::Parent { seq, .. } => seq)
    }

    pub fn root(&self) -> Seq {
        term!(self, Term::Parent { root, .. } => root).unwrap_or(self.seq)
    }

    pub fn hops(&self) -> u32 {
        term!(self, Term::Parent { hops, .. } => hops).unwrap_or(0)
    }

    pub fn trace(&self) -> Key {
        term!(self, Term::Trace(key) => key).unwrap_or(self.id)
    }

    pub fn ttl(&self) -> Option<Duration> {
        term!(self, Term::TtlMicros(micros) => Duration::from_micros(micros))
    }

    pub fn max_retries(&self) -> Option<u32> {
        term!(self, Term::MaxRetries(count) => count)
    }

    pub fn expires(&self) -> Option<Time> {
        term!(self, Term::Expires(time) => time)
    }

    pub fn conversation(&self) -> Option<Key> {
        term!(self, Term::Conversation(key) => key)
    }

    pub fn pin(&self) -> Option<Pin> {
        term!(self, Term::Pinned(pin) => pin)
    }

    pub fn after(&self) -> impl Iterator<Item = Key> {
        self.terms
            .iter()
            .filter_map(|term| if let Term::After(id) = term { Some(*id) } else { None })
    }

    pub fn is_redriven(&self) -> bool {
        term!(self, Term::Redriven { .. } => ()).is_some()
    }

    pub fn leased_until(&self) -> Option<Time> {
        term!(self, Term::LeasedUntil(time) => time)
    }

    pub fn copies(&self) -> Option<(Seq, Seq)> {
        term!(self, Term::Copies { first, last } => (first, last))
    }

    pub fn copy_of(&self) -> Option<Key> {
        term!(self, Term::CopyOf(id) => id)
    }

    /// What it needs for as long as it is kept.
    pub fn uses(&self) -> impl Iterator<Item = Shared> {
        self.terms.iter().filter_map(|term| match *term {
            Term::Pinned(Pin { version: 1.., base }) => {
                Some(Shared::Context(self.conversation()?, base))
            }
            Term::After(id) | Term::CopyOf(id) => Some(Shared::Message(id)),
            Term::Attaches(blob) => Some(Shared::Blob(blob)),
            _ => None,
        })
    }

    pub fn outage_since(&self) -> Option<Time> {
        term!(self, Term::OutageSince(time) => time)
    }

    /// Its order key, and its place among the messages with that key.
    pub fn order(&self) -> Option<(Key, Seq)> {
        let key = term!(self, Term::Order(key) => key)?;
        Some((key, term!(self, Term::Redriven { turn, .. } => turn).unwrap_or(self.seq)))
    }

    /// When it could first be delivered. Its wait, for the sake of priority, counts from then.
    pub fn waiting_since(&self) -> Time {
        let queued = term!(self, Term::Redriven { at, .. } => at).unwrap_or(self.published);
        term!(self, Term::NotBefore(time) => time.max(queued)).unwrap_or(queued)
    }

    /// When it may next be delivered.
    pub fn due(&self) -> Time {
        match self.phase {
            Phase::Retrying { due } => due,
            _ => self.waiting_since(),
        }
    }

    pub fn is_step(&self) -> bool {
        self.has(Term::IsStep)
    }

    /// A step counts once it is finished. Until then its handler's message stands for it.
    pub fn is_counted(&self) -> bool {
        !self.is_step() || self.is_finished()
    }

    /// The groups that history finds it under: its oldest ancestor's, its scope's, and that of a
    /// trace that it starts. Two groups may share a number, so a reader checks what it finds.
    pub fn groups(&self) -> impl Iterator<Item = u64> + use<> {
        let family = self.parent().map(|_| self.root().0);
        let starts_trace = family.is_none() || self.has(Term::StartsTrace);
        let trace = term!(self, Term::Trace(key) if starts_trace => key);
        family.into_iter().chain(trace.into_iter().chain(self.route.guard.scope()).map(Key::group))
    }

    pub fn has(&self, term: Term) -> bool {
        self.terms.contains(&term)
    }

    /// Adds a term, in place of any of its kind.
    pub fn set(&mut self, term: Term) {
        let others = self
            .terms
            .iter()
            .filter(|held| std::mem::discriminant(*held) != std::mem::discriminant(&term));
        self.terms = others.copied().chain([term]).collect();
    }

    pub fn unset(&mut self, is_dropped: impl Fn(&Term) -> bool) {
        self.terms = self.terms.iter().copied().filter(|term| !is_dropped(term)).collect();
    }

    pub fn ending(&self) -> Option<Ending> {
        match self.phase {
            Phase::Ended { how, .. } => Some(how),
            _ => None,
        }
    }

    /// Whether it can never change again. A dead letter can: it may be redriven.
    pub fn is_finished(&self) -> bool {
        matches!(self.ending(), Some(Ending::Done | Ending::Cancelled))
    }

    /// The lease of its latest delivery.
    pub fn lease(&self) -> LeaseId {
        LeaseId {
            seq: self.seq,
            delivery: self.attempts.last().map_or(0, |attempt| attempt.delivery),
        }
    }

    pub fn state(&self) -> State {
        match self.phase {
            Phase::Queued => State::Queued,
            Phase::Leased => self.attempts.last().map_or(State::Delivered, Attempt::last_ack),
            Phase::Retrying { .. } => State::Retrying,
            Phase::Parked => State::Parked,
            Phase::Ended { how: Ending::Done, .. } => State::Done,
            Phase::Ended { how: Ending::Dead, .. } => State::Dead,
            Phase::Ended { how: Ending::Cancelled, .. } => State::Cancelled,
        }
    }

    /// Every piece of content that belongs to it.
    pub fn extents_mut(&mut self) -> impl Iterator<Item = &mut Extent> {
        let outcome = match &mut self.phase {
            Phase::Ended { outcome, .. } => Some(outcome),
            _ => None,
        };
        let notes = self
            .attempts
            .iter_mut()
            .flat_map(|attempt| [&mut attempt.failure, &mut attempt.progress]);
        [&mut self.envelope].into_iter().chain(outcome).chain(notes.flatten())
    }

    pub fn content_bytes(&mut self) -> u64 {
        self.extents_mut().map(|extent| u64::from(extent.length)).sum()
    }
}

impl Attempt {
    pub fn outcome(&self) -> Option<AttemptOutcome> {
        self.ended.map(|(outcome, _)| outcome)
    }

    /// Whether it counts against `max_retries`.
    pub fn is_charged(&self) -> bool {
        use AttemptOutcome::{Crashed, Failed, Timeout};
        matches!(self.outcome(), Some(Failed | Timeout | Crashed))
    }

    pub fn last_ack(&self) -> State {
        match (self.outcome(), self.accepted, self.received) {
            (Some(AttemptOutcome::Done), ..) => State::Done,
            (_, Some(_), _) => State::Accepted,
            (_, None, Some(_)) => State::Received,
            (_, None, None) => State::Delivered,
        }
    }
}

//! The broker's whole view of the world outside it.

use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};

use crate::message::{Error, Json, Key, LeaseId, Now, Reply, Result, Seq, SessionId};
use crate::stored::{Body, Contents, Entry, Event, Extent, Parcel, Row, RowKey};

/// Takes the state that leaves memory. Applying an event writes here and never reads.
pub(crate) trait Archive {
    fn put_finished(&mut self, entry: &Entry);
    fn forget_finished(&mut self, seq: Seq);
    /// `None` removes the row.
    fn put_row(&mut self, key: RowKey, row: Option<Row>);
}

/// The frame that is being built, and all history. Look-ups see everything recorded so far.
pub(crate) trait Tape: Archive + Contents {
    /// Adds an event to the frame, and returns the address of the frame's body.
    fn record(&mut self, event: &Event) -> u64;
    /// Adds content to the frame, for a later event of that frame to point at.
    fn attach(&mut self, write: &mut dyn FnMut(&mut Vec<u8>)) -> Extent;
    /// Ends the frame early, where a command's parts need not land together.
    fn end_frame(&mut self);

    fn finished(&mut self, seq: Seq) -> Result<Option<Entry>>;
    fn finished_by_id(&mut self, id: Key) -> Result<Option<Entry>>;
    fn finished_along(&mut self, walk: Walk, limit: usize) -> Result<Vec<Entry>>;
    /// The first finished messages of a walk that may be in one of [`Entry::groups`].
    fn members(&mut self, group: u64, walk: Walk, limit: usize) -> Result<Vec<Seq>>;
    fn row(&mut self, key: &RowKey) -> Result<Option<Row>>;
    /// The versions of a conversation that history holds.
    fn versions(&mut self, conversation: Key) -> Result<Vec<u64>>;
    /// Some of the synced frames from an address on, and where they end. `None` is the head.
    fn frames_after(&mut self, address: Option<u64>) -> Result<(Vec<Framed>, u64)>;
}

/// A way through messages, from just past one of them.
#[derive(Clone, Copy)]
pub(crate) enum Walk {
    After(Seq),
    Before(Seq),
}

impl Walk {
    pub fn range(self) -> RangeInclusive<Seq> {
        match self {
            Self::After(seq) => seq.next()..=Seq::MAX,
            Self::Before(seq) => Seq::MIN..=Seq(seq.0.saturating_sub(1)),
        }
    }

    pub fn order<T>(
        self,
        mut rising: impl DoubleEndedIterator<Item = T>,
    ) -> impl Iterator<Item = T> {
        std::iter::from_fn(move || {
            if let Self::After(_) = self { rising.next() } else { rising.next_back() }
        })
    }

    pub fn is_before(self, one: Seq, other: Seq) -> bool {
        if let Self::After(_) = self { one < other } else { one > other }
    }

    /// Puts items in its order, each message once, and keeps the first.
    pub fn keep_first<T>(self, items: &mut Vec<T>, limit: usize, seq: impl Fn(&T) -> Seq) {
        items
            .sort_by_key(|item| if let Self::After(_) = self { seq(item).0 } else { !seq(item).0 });
        items.dedup_by_key(|item| seq(item));
        items.truncate(limit);
    }
}

/// A frame's place in the log, and its body.
pub(crate) type Framed = (Range<u64>, Body);

/// One moment of the broker's work.
pub(crate) struct Turn<'a> {
    pub now: Now,
    pub tape: &'a mut dyn Tape,
    /// Released only once all that was recorded before them is synced.
    pub effects: &'a mut Vec<Effect>,
}

impl Turn<'_> {
    pub(super) fn attach(&mut self, json: &Json) -> Extent {
        self.tape.attach(&mut |out| out.extend_from_slice(json.as_str().as_bytes()))
    }
}

/// Names a caller who is waiting for an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Ticket(pub u64);

pub(crate) enum Effect {
    Reply(Ticket, Result<Reply>),
    Push(SessionId, Push),
    /// The session's agent is gone or has connected anew.
    HangUp(SessionId),
    /// A token is no longer valid, so whoever holds a connection open must check theirs.
    Revoked,
}

/// What the bus sends an agent unasked.
pub(crate) enum Push {
    Deliver {
        lease: LeaseId,
        attempt: u32,
        parcel: Parcel,
    },
    /// The lease is lost, so its handler may as well stop.
    Cancel {
        lease: LeaseId,
        reason: Cow<'static, str>,
    },
    /// Another connection has registered under its name, so it must not come back.
    Replaced,
}

pub(crate) enum Answer {
    Now(Reply),
    /// An error for the caller, from a command that did change state.
    Refused(Error),
    /// An [`Effect::Reply`] follows.
    Later,
    /// The reply needs content, which is read beside the engine.
    Read(Reading),
    /// The engine answers once all that is forgotten has left the disk.
    Purge,
    /// The engine answers, with no events and this cursor, once the log has grown past it.
    Follow(u64),
}

pub(crate) type Reading = Box<dyn FnOnce(&dyn Contents) -> Result<Reply> + Send>;

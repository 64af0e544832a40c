use serde::{Deserialize, Serialize};

use super::{Ending, Entry, Extent, Fact, FactKey, Pin, Shared, Snapshot};
use crate::message::{Ack, AttemptOutcome, Key, Name, Seq, Time};

/// Something that happened. Events are outcomes, not commands: applying one decides nothing, so a
/// change of policy cannot change the past. Each happened at its frame's time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Event {
    /// A message's whole state, which supersedes all earlier events about it.
    Stored(Box<Entry>),
    Delivered {
        seq: Seq,
        agent: Name,
        pin: Option<Pin>,
    },
    Acked {
        seq: Seq,
        stage: Ack,
    },
    Progressed {
        seq: Seq,
        note: Extent,
    },
    Called {
        seq: Seq,
        child: Seq,
    },
    /// `Requeued` or `Ended` follows, in the same frame.
    AttemptEnded {
        seq: Seq,
        outcome: AttemptOutcome,
        failure: Option<Extent>,
    },
    /// With no `due`, the message is ready at once.
    Requeued {
        seq: Seq,
        due: Option<Time>,
        alone: bool,
    },
    Ended {
        seq: Seq,
        how: Ending,
        outcome: Extent,
    },
    Redriven {
        seq: Seq,
        turn: Seq,
    },
    ContextWritten {
        conversation: Key,
        snapshot: Snapshot,
        is_latest: bool,
        /// Whether it is an old version, written again by compaction.
        is_copy: bool,
    },
    Noted(Fact),
    Retracted(FactKey),
    /// The wall clock is now this far ahead of bus time.
    ClockMoved {
        skew_micros: i64,
    },
    /// A finished message leaves history.
    Forgotten {
        seq: Seq,
        how: Ending,
        namespace: Name,
    },
    /// These versions leave history, and with `is_whole` the conversation starts afresh.
    ContextForgotten {
        conversation: Key,
        versions: Vec<u64>,
        is_whole: bool,
    },
    /// Nothing before the totals' `log_start` is needed any more. Totals and counts are whole, since
    /// the events that they came from are about to go.
    Trimmed(Totals, Vec<Finished>),
    /// All before this address is to leave the disk, whatever its age.
    Purging {
        through: u64,
    },
    /// A topic, scope or list has made all its copies, and now waits for these.
    Spread {
        seq: Seq,
        awaited: Vec<Key>,
    },
    ChunkStored {
        chunk: Key,
        content: Extent,
    },
    ChunkForgotten(Key),
    /// Something that messages shared is gone, so when it was last used no longer matters.
    Unshared(Shared),
    Extended {
        seq: Seq,
        until: Time,
    },
    Parked {
        seq: Seq,
    },
}

impl Event {
    /// The live message that it changes.
    pub fn subject(&self) -> Option<Seq> {
        match *self {
            Self::Delivered { seq, .. }
            | Self::Acked { seq, .. }
            | Self::Progressed { seq, .. }
            | Self::Called { seq, .. }
            | Self::AttemptEnded { seq, .. }
            | Self::Requeued { seq, .. }
            | Self::Ended { seq, .. }
            | Self::Extended { seq, .. }
            | Self::Spread { seq, .. }
            | Self::Parked { seq }
            | Self::Redriven { seq, .. } => Some(seq),
            _ => None,
        }
    }

    /// Every piece of content that it points at.
    pub fn extents_mut(&mut self) -> impl Iterator<Item = &mut Extent> {
        let (of_entry, own) = match self {
            Self::Stored(entry) => (Some(entry.extents_mut()), None),
            Self::Progressed { note: extent, .. }
            | Self::AttemptEnded { failure: Some(extent), .. }
            | Self::Ended { outcome: extent, .. }
            | Self::ChunkStored { content: extent, .. }
            | Self::ContextWritten { snapshot: Snapshot { content: extent, .. }, .. } => {
                (None, Some(extent))
            }
            _ => (None, None),
        };
        of_entry.into_iter().flatten().chain(own)
    }

    /// Turns offsets in a frame's body into log addresses.
    pub fn located(mut self, body_address: u64) -> Self {
        self.extents_mut()
            .for_each(|extent| extent.address = extent.address.wrapping_add(body_address));
        self
    }
}

/// What is true of the bus as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub last_seq: Seq,
    pub skew_micros: i64,
    /// Where the needed part of the log starts. Zero until the first trim.
    pub log_start: u64,
    pub purge_through: u64,
}

/// How many finished messages history holds of one namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Finished {
    pub namespace: Name,
    pub done: u64,
    pub cancelled: u64,
}

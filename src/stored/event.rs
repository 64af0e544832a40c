use serde::{Deserialize, Serialize};

use super::{Ending, Entry, Extent, Fact, FactKey, Pin, Snapshot};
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
    },
    Noted(Fact),
    Retracted(FactKey),
    /// The wall clock is now this far ahead of bus time.
    ClockMoved {
        skew_micros: i64,
    },
}

impl Event {
    /// Turns offsets in a frame's body into log addresses.
    pub fn located(mut self, body_address: u64) -> Self {
        let locate =
            |extent: &mut Extent| extent.address = extent.address.wrapping_add(body_address);
        match &mut self {
            Self::Stored(entry) => entry.extents_mut().for_each(locate),
            Self::Progressed { note: extent, .. }
            | Self::AttemptEnded { failure: Some(extent), .. }
            | Self::Ended { outcome: extent, .. }
            | Self::ContextWritten { snapshot: Snapshot { content: extent, .. }, .. } => {
                locate(extent)
            }
            _ => {}
        }
        self
    }
}

/// What is true of the bus as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub last_seq: Seq,
    pub done: u64,
    pub cancelled: u64,
    pub skew_micros: i64,
}

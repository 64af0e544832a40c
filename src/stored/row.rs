//! The index's rows, other than messages.

use serde::{Deserialize, Serialize};

use super::{Extent, Fact, FactKey, Pin};
use crate::message::{Key, Time};

/// Names a row of the index. Only facts are also held in memory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum RowKey {
    /// First, so that all facts are one range of the table.
    Fact(FactKey),
    LatestSnapshot(Key),
    Snapshot(Key, u64),
    LastUsed(Shared),
    Chunk(Key),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Row {
    /// With the address of the frame body that noted it.
    Fact(Fact, u64),
    Snapshot(Snapshot),
    /// When it was last added to, or a message that used it finished.
    LastUsed(Time),
    Chunk(Extent),
}

/// Something that messages use, and that must last as long as they do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Shared {
    /// A conversation's whole state at this version, with the additions to it.
    Context(Key, u64),
    /// Another message, for its payload or its outcome.
    Message(Key),
    Blob(Key),
}

/// One version of a conversation's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub pin: Pin,
    /// The whole state if the version is its own base, and otherwise an addition.
    pub content: Extent,
    /// The state's first byte, which says what can be added to it.
    pub shape: u8,
    /// The id of the call that wrote it, if that had one.
    pub write: Option<Key>,
}

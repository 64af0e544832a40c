//! Stored state other than messages.

use serde::{Deserialize, Serialize};

use super::{Extent, Pin};
use crate::message::{Key, Name, Seq, Time};

/// Names a row of the index. Only facts are also held in memory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum RowKey {
    /// First, so that all facts are one range of the table.
    Fact(FactKey),
    LatestSnapshot(Key),
    Snapshot(Key, u64),
    /// By conversation and base version.
    LastUsed(Key, u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Row {
    /// With the address of the frame body that noted it.
    Fact(Fact, u64),
    Snapshot(Snapshot),
    /// When a run of versions was last added to, or a message that pinned one of them finished.
    LastUsed(Time),
}

/// One version of a conversation's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub pin: Pin,
    /// The whole state if the version is its own base, and otherwise an addition.
    pub content: Extent,
    /// The state's first byte, which says what can be added to it.
    pub shape: u8,
}

/// A small piece of durable state. A later fact with the same key replaces it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Fact {
    Agent(AgentRecord),
    /// Messages from `since` on were published after the cancellation began.
    Cancelling {
        what: Cancellation,
        since: Seq,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum FactKey {
    Agent { namespace: Name, name: Name },
    Cancelling(Cancellation),
}

impl Fact {
    pub fn key(&self) -> FactKey {
        match self {
            Self::Agent(agent) => {
                FactKey::Agent { namespace: agent.namespace.clone(), name: agent.name.clone() }
            }
            Self::Cancelling { what, .. } => FactKey::Cancelling(*what),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AgentRecord {
    pub namespace: Name,
    pub name: Name,
    /// Its registration, as JSON.
    pub registration: String,
    pub is_remote: bool,
    pub offline_since: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Cancellation {
    /// The message `top`, whose oldest ancestor is `root`, and its descendants.
    Tree {
        root: Seq,
        top: Seq,
    },
    Trace(Key),
}

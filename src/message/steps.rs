//! Durable steps, and the text that handlers stream.

use serde::{Deserialize, Serialize};

use super::{Json, LeaseId, present};

/// The answer to beginning a step: its stored result, or else the lease to run it under.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Step {
    /// The step's id. It is the same in every attempt, so outside services can take it as an
    /// idempotency key.
    pub id: String,
    /// If the step is to run: what to `complete` or `fail` it with, and to make its own calls under.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease: Option<LeaseId>,
    /// If it has already succeeded: its result.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub result: Option<Json>,
}

/// Text that a handler has streamed. It is not stored: the result is what counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Streamed {
    /// Oldest first.
    pub pieces: Vec<Piece>,
    /// Where to go on from.
    pub cursor: u64,
    /// Whether the message has ended, so that no more will come.
    pub ended: bool,
}

/// Part of a text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Piece {
    /// The pieces of one text share a lease. Another model call, or another try at one, has its own.
    pub lease: LeaseId,
    /// The text.
    pub text: String,
}

//! Corpus files: recorded messages as JSON Lines that people can read, write and review.

mod file;
mod openai;
mod record;
mod redact;
mod values;

use serde::{Deserialize, Serialize};

pub use file::{Reader, Writer};
pub use openai::{Imported, import_openai_chat};
pub use record::{Filter, Recorded, record};
pub(crate) use redact::Redactor;
pub use values::Values;

use crate::message::{ContextChange, Fault, Json, Message, Part, present};

/// A line of a corpus, after its header.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Line {
    /// A message, and how it ended.
    Message(Box<Exchange>),
    /// A version of a conversation's state. It comes before the messages that pin it.
    Context(ContextLine),
    /// The next piece of an artifact. All of them come before the messages that pin it.
    Artifact(Part),
}

/// A message, and how it ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Exchange {
    /// The message. Its `parent_id` makes it a call of that message's handler.
    pub message: Message,
    /// The agent whose case this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handled_by: Option<String>,
    /// Its result. With neither this nor `error`, it had not ended.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub result: Option<Json>,
    /// Why it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Fault>,
    /// The parent's last attempt did not send it, so replay does not expect it: an earlier attempt
    /// did, or the bus.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub incidental: bool,
}

impl Exchange {
    /// A message that has not ended.
    pub fn new(message: Message) -> Self {
        Self { message, handled_by: None, result: None, error: None, incidental: false }
    }
}

/// A version of a conversation's state: whole, or as an addition to the conversation's last line.
#[derive(Clone, Debug, PartialEq)]
pub struct ContextLine {
    /// The conversation.
    pub conversation_id: String,
    /// The version.
    pub snapshot_version: u64,
    /// The state, or the addition.
    pub change: ContextChange,
}

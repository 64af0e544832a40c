//! Corpus files: recorded messages as JSON Lines that people can read, write and review.

mod file;
mod openai;
mod reader;
mod record;
mod redact;
mod resend;
mod values;
mod writer;

use serde::{Deserialize, Serialize};

pub(crate) use file::is_compressed;
pub use openai::{ChatImport, Imported};
pub use reader::Reader;
pub(crate) use reader::parse_line;
pub use record::{Recorded, record};
pub(crate) use redact::{MASK, Redactor, is_masked_form};
pub use resend::{Pace, Resent, resend};
pub use values::Values;
pub use writer::Writer;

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
    /// How long its last attempt took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    /// Its parent's handler ran it itself, so its own calls are made only if it is run live.
    #[serde(rename = "step", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_step: bool,
    /// The parent's last attempt did not send it, so replay does not expect it: an earlier attempt
    /// did, or the bus.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub incidental: bool,
}

impl Exchange {
    /// A message that has not ended.
    pub fn new(message: Message) -> Self {
        Self {
            message,
            handled_by: None,
            result: None,
            error: None,
            duration_ms: None,
            is_step: false,
            incidental: false,
        }
    }

    /// How it ended, if it had.
    pub fn outcome(&self) -> Option<Result<Json, Fault>> {
        self.result.clone().map(Ok).or_else(|| self.error.clone().map(Err))
    }

    pub(crate) fn set_outcome(&mut self, outcome: Option<Result<Json, Fault>>) {
        (self.result, self.error) =
            (outcome.clone().and_then(Result::ok), outcome.and_then(Result::err));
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

//! What the bus tells its callers.

use std::collections::BTreeSet;
use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    AgentStatus, Attachment, Context, Error, Fault, Json, LeaseId, Lifecycle, Message, Seq, Target,
    Usage, present,
};

const BRIEF_BYTES: usize = 300;

/// Proof that a message is on disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Receipt {
    /// The message's id.
    pub id: String,
    /// Its place in the order of publishing.
    pub seq: Seq,
    /// Whether the id was known, so that nothing new was stored.
    pub duplicate: bool,
    /// For a duplicate, where the first message has got to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
    /// For a duplicate that is done, its result.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub result: Option<Json>,
}

/// How far a list of messages got.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Published {
    /// A receipt for each message up to the first that was refused.
    pub receipts: Vec<Receipt>,
    /// Why the next one was refused. Neither it nor any after it was stored.
    #[serde(default, with = "as_refusal", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "server", schemars(with = "Option<super::Refusal>"))]
    pub refused: Option<Error>,
}

mod as_refusal {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::message::{Error, Refusal};

    pub fn serialize<S: Serializer>(error: &Option<Error>, out: S) -> Result<S::Ok, S::Error> {
        error.as_ref().map(Refusal::from).serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Error>, D::Error> {
        Ok(Option::<Refusal>::deserialize(input)?.map(Into::into))
    }
}

/// Where a message has got to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Waiting for its time, its turn or an agent.
    Queued,
    /// Sent to an agent.
    Delivered,
    /// The agent has it.
    Received,
    /// The handler is running.
    Accepted,
    /// Waiting for another attempt.
    Retrying,
    /// Completed.
    Done,
    /// A dead letter, until it is redriven or discarded.
    Dead,
    /// Cancelled.
    Cancelled,
    /// Waiting for a signal.
    Parked,
}

impl State {
    /// Whether the message is done, dead or cancelled.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Done | Self::Dead | Self::Cancelled)
    }
}

/// A message and all that has happened to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Report {
    /// The message.
    pub message: Message,
    /// Where it has got to.
    pub state: State,
    /// Whether it is a step that its parent's handler ran itself, or a signal for that handler.
    #[serde(rename = "step", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_step: bool,
    /// While it is parked, the signals that would resume it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting_for: Vec<String>,
    /// For a step whose result counts tokens, those.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// Its deliveries, oldest first.
    pub attempts: Vec<AttemptReport>,
    /// Its result, once it is done. In JSON it is `null` until then.
    pub result: Option<Json>,
    /// Why it is dead or cancelled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Fault>,
    /// When its next attempt is due, while it is retrying.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "server", schemars(with = "Option<String>"))]
    pub retry_at: Option<Timestamp>,
    /// When it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "server", schemars(with = "Option<String>"))]
    pub ended_at: Option<Timestamp>,
}

impl Report {
    /// With only the start of each long value, as a string.
    pub(crate) fn brief(mut self) -> Self {
        let Message { payload, meta, outcomes, .. } = &mut self.message;
        outcomes.clear();
        for value in [Some(payload), meta.as_mut(), self.result.as_mut()].into_iter().flatten() {
            let text = value.as_str();
            if text.len() > BRIEF_BYTES {
                *value = Json::of(&format!("{}…", &text[..text.floor_char_boundary(BRIEF_BYTES)]));
            }
        }
        self
    }

    /// JSON cannot tell a result of `null` from none, but the state can.
    pub(crate) fn settled(self) -> Self {
        Self {
            result: self.result.or_else(|| (self.state == State::Done).then(Json::default)),
            ..self
        }
    }
}

/// One delivery of a message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct AttemptReport {
    /// The lease that it was given under.
    pub lease: LeaseId,
    /// Who got it.
    pub agent: String,
    /// How it ended, unless it is still running.
    pub outcome: Option<AttemptOutcome>,
    /// The last of `delivered`, `received`, `accepted` and `done` that it reached.
    pub last_ack: State,
    /// What went wrong.
    pub error: Option<String>,
    /// When the bus sent it.
    #[cfg_attr(feature = "server", schemars(with = "String"))]
    pub delivered_at: Timestamp,
    /// When the agent had it.
    #[cfg_attr(feature = "server", schemars(with = "Option<String>"))]
    pub received_at: Option<Timestamp>,
    /// When the handler started.
    #[cfg_attr(feature = "server", schemars(with = "Option<String>"))]
    pub accepted_at: Option<Timestamp>,
    /// When it ended.
    #[cfg_attr(feature = "server", schemars(with = "Option<String>"))]
    pub ended_at: Option<Timestamp>,
    /// The handler's last progress note.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<Json>,
    /// The agent as it was when the attempt failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_state: Option<AgentStatus>,
    /// The messages that the handler sent or asked for, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<Seq>,
}

/// How an attempt ended.
// The order of variants is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AttemptOutcome {
    /// The handler completed.
    Done,
    /// The handler reported a failure.
    Failed,
    /// The lease ran out.
    Timeout,
    /// The agent's process died.
    Crashed,
    /// The handler met an outage. This costs no attempt.
    Unavailable,
    /// The agent or the bus shut down cleanly. This costs no attempt.
    Released,
    /// The completion lost the context's compare-and-set. This costs no attempt.
    StaleContext,
    /// The message was cancelled, or it is a step and its handler ended first.
    Cancelled,
    /// The handler waits for a signal. This costs no attempt.
    Parked,
}

/// Part of a listing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Page {
    /// Messages in the order of publishing, or its reverse. A page may be empty and not the last.
    pub reports: Vec<Report>,
    /// Where the next page starts, unless this is the last.
    pub next: Option<Seq>,
}

/// A dead message, with what is needed to find out why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct DeadLetter {
    /// The message.
    pub message: Message,
    /// Why it is dead.
    pub error: Fault,
    /// Every attempt, with its error and last ACK.
    pub attempts: Vec<AttemptReport>,
    /// The agent as it was at the last failure.
    pub agent_state: Option<AgentStatus>,
    /// The snapshot that the message pinned.
    pub context: Option<Context>,
    /// The message's nearest ancestors, oldest first, and then itself.
    pub call_chain: Vec<Call>,
}

/// A link in a call chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Call {
    /// The message's id.
    pub id: String,
    /// Its type.
    #[serde(rename = "type")]
    pub kind: String,
    /// Its sender.
    pub source: Option<String>,
    /// Its target.
    pub target: Target,
    /// The agent that had it last.
    pub handled_by: Option<String>,
    /// Where it has got to.
    pub state: State,
}

/// Part of the live feed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Happenings {
    /// Oldest first.
    pub events: Vec<Happening>,
    /// Where to go on from.
    pub cursor: u64,
}

/// Something that happened to a message or an agent. It holds no payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Happening {
    /// Where to go on from, having seen this. Going on may repeat an event, but never misses one.
    pub cursor: u64,
    /// When.
    #[cfg_attr(feature = "server", schemars(with = "String"))]
    pub at: Timestamp,
    /// `published`, `delivered`, `received`, `accepted`, `done`, `failed`, `timeout`, `crashed`,
    /// `unavailable`, `released`, `parked`, `dead`, `cancelled`, `redriven`, `online` or `offline`.
    pub event: String,
    /// The message's place in the order of publishing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<Seq>,
    /// Its id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Its target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Target>,
    /// The agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
}

/// These show as they are spelled in JSON.
macro_rules! display_as_in_json {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

display_as_in_json!(State, AttemptOutcome, Lifecycle);

/// What an erasure removed, and what it left.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Erased {
    /// How many messages it removed.
    #[serde(rename = "erased")]
    pub messages: u64,
    /// Their attachments that stay, since other messages use them too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kept_artifacts: Vec<Attachment>,
    /// The conversations that they were in, whose contexts stay.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub kept_conversations: BTreeSet<String>,
}

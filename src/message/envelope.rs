use std::borrow::Cow;
use std::collections::BTreeMap;

use jiff::Timestamp;
use memchr::memmem::Finder;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;
use std::sync::LazyLock;

use super::parse::{if_readable, one_or_many, or_default};
use super::{Attachment, ContextRef, Json, Outcome, Seq, Target};

/// The message types that the bus knows. Any other word is the user's own.
pub mod kind {
    /// Work to do. This is the default.
    pub const TASK_REQUEST: &str = "task_request";
    /// The result of a message that had a `reply_to`.
    pub const TASK_RESPONSE: &str = "task_response";
    /// Something happened.
    pub const EVENT_NOTIFY: &str = "event_notify";
    /// A call to a tool.
    pub const TOOL_CALL: &str = "tool_call";
    /// A call to a chat model.
    pub const MODEL_CALL: &str = "model_call";
    /// Other work that a handler has made durable.
    pub const STEP: &str = "step";
    /// A signal that a handler waits for. Its result is what was sent.
    pub const SIGNAL: &str = "signal";
    /// Why a message that had a `reply_to` is dead or cancelled.
    pub const ERROR: &str = "error";
    /// A sign of life.
    pub const HEARTBEAT: &str = "heartbeat";
    /// An admin's instruction.
    pub const CONTROL_SIGNAL: &str = "control_signal";
}

/// A payload and its envelope.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a message, which is an object with a `target`")]
#[non_exhaustive]
pub struct Message {
    /// The idempotency key. Left empty, it becomes a UUIDv7, or in a handler an id derived from
    /// the call.
    #[serde(default, deserialize_with = "given_id", skip_serializing_if = "String::is_empty")]
    pub id: String,
    /// One of [`kind`], or the user's own word.
    #[serde(rename = "type", default = "default_kind", deserialize_with = "given_kind")]
    pub kind: Cow<'static, str>,
    /// Who should receive it.
    pub target: Target,
    /// The sender. An agent's messages carry its own name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The whole task. It defaults to the parent's, or else to the message's own id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    /// The message whose handler sent this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_id: Option<String>,
    /// Set by the bus.
    #[serde(default, deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    pub seq: Option<Seq>,
    /// Set by the bus.
    #[serde(default, deserialize_with = "if_readable", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "server", schemars(with = "Option<String>"))]
    pub created_at: Option<Timestamp>,
    /// 0 to 9, higher first. Waiting raises it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u8>,
    /// Time for one attempt, from its delivery.
    #[serde(serialize_with = "plain_number", skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<f64>,
    /// Attempts after the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_retries: Option<u32>,
    /// Not delivered before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "server", schemars(with = "Option<String>"))]
    pub deliver_at: Option<Timestamp>,
    /// Dead if not begun by this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "server", schemars(with = "Option<String>"))]
    pub expires_at: Option<Timestamp>,
    /// Messages with one key are handled one at a time, in order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order_key: Option<String>,
    /// Held until the messages with these ids have ended.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
    /// Set by the bus: how each message in `after` ended.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub outcomes: Vec<Outcome>,
    /// Gets the outcome, as a `task_response` or an `error`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_to: Option<Target>,
    /// The conversation state that the handler works from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_ref: Option<ContextRef>,
    /// Artifacts. These, and a `data_ref` in the payload, are pinned to their content at publishing.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Attachment>,
    /// The scope that it is sent in. Only members send and receive there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope_id: Option<String>,
    /// If any are given, it reaches only its sender and agents with one of these capabilities or roles.
    #[serde(default, deserialize_with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub access_scope: Vec<String>,
    /// For a `tool_call`: that it changes nothing, so that a retry may call the tool in other words.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// The user's labels, for filters.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub tags: BTreeMap<String, String>,
    /// Carried along, uninterpreted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meta: Option<Json>,
    /// The content.
    #[serde(default)]
    pub payload: Json,
}

impl Message {
    /// A `task_request` with every other field at its default.
    pub fn new(target: Target, payload: impl Into<Json>) -> Self {
        Self {
            id: String::new(),
            kind: default_kind(),
            target,
            source: None,
            trace_id: None,
            parent_id: None,
            seq: None,
            created_at: None,
            priority: None,
            ttl_seconds: None,
            max_retries: None,
            deliver_at: None,
            expires_at: None,
            order_key: None,
            after: Vec::new(),
            outcomes: Vec::new(),
            reply_to: None,
            attachments: Vec::new(),
            scope_id: None,
            access_scope: Vec::new(),
            context_ref: None,
            read_only: false,
            tags: BTreeMap::new(),
            meta: None,
            payload: payload.into(),
        }
    }

    /// A `task_request` for whoever offers `capability`.
    pub fn to(capability: impl Into<String>, payload: impl Into<Json>) -> Self {
        Self::new(Target::capability(capability), payload)
    }

    /// A `tool_call` for whoever offers the tool as a capability.
    pub fn tool_call(tool: impl Into<String>, arguments: impl Into<Json>) -> Self {
        Self::to(tool, arguments).with_kind(kind::TOOL_CALL)
    }

    /// The record of a signal.
    pub(crate) fn signal(name: &str) -> Self {
        Self::to(name, Json::default()).with_kind(kind::SIGNAL)
    }

    /// Says that the tool it calls changes nothing.
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// Adds a tag.
    pub fn with_tag(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.tags.insert(name.into(), value.into());
        self
    }

    /// Whether it calls a tool that may change something.
    pub(crate) fn is_effect(&self) -> bool {
        !self.read_only && self.kind == kind::TOOL_CALL
    }

    /// Sets the id, which makes publishing safe to repeat.
    pub fn with_id(self, id: impl Into<String>) -> Self {
        Self { id: id.into(), ..self }
    }

    /// Sets the type.
    pub fn with_kind(self, kind: impl Into<Cow<'static, str>>) -> Self {
        Self { kind: kind.into(), ..self }
    }

    /// Has the handler work from this conversation's latest state.
    pub fn in_conversation(self, conversation_id: impl Into<String>) -> Self {
        let context =
            ContextRef { conversation_id: conversation_id.into(), snapshot_version: None };
        Self { context_ref: Some(context), ..self }
    }

    /// Sends it in a scope.
    pub fn in_scope(self, scope_id: impl Into<String>) -> Self {
        Self { scope_id: Some(scope_id.into()), ..self }
    }

    /// Holds it until these messages have ended.
    pub fn after(self, ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { after: ids.into_iter().map(Into::into).collect(), ..self }
    }

    /// Attaches an artifact.
    pub fn attach(mut self, attachment: Attachment) -> Self {
        self.attachments.push(attachment);
        self
    }

    /// The artifact that the payload's `data_ref` names, if it has one.
    pub(crate) fn data_ref(&self) -> Option<String> {
        static FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#""data_ref""#));
        FINDER.find(self.payload.as_str().as_bytes())?;
        self.payload
            .member("data_ref")?
            .parse::<String>()
            .ok()
            .filter(|reference| reference.starts_with(Attachment::PREFIX))
    }

    /// The first of type, target and payload in which two messages differ.
    pub(crate) fn differs_in(&self, other: &Self) -> Option<&'static str> {
        if self.kind != other.kind {
            Some("type")
        } else if self.target != other.target {
            Some("target")
        } else {
            (!self.payload.same_value(&other.payload)).then_some("payload")
        }
    }

    /// About how many bytes it takes. The envelope counts too, or a completion could hold millions
    /// of empty messages.
    pub(crate) fn weight(&self) -> usize {
        256 * (1 + self.target.members.len() + self.after.len() + self.attachments.len())
            + self.payload.size()
            + self.annotation_bytes()
    }

    pub(super) fn annotation_bytes(&self) -> usize {
        let tags: usize = self.tags.iter().map(|(name, value)| name.len() + value.len()).sum();
        tags + self.meta.as_ref().map_or(0, Json::size)
    }
}

impl Attachment {
    /// The artifacts that a result refers to, at any depth: as attachments, or by reference alone.
    pub(crate) fn within(result: &Json) -> Vec<Self> {
        // Nearly all have none, and need no parsing.
        let parsed = result.as_str().contains("store:").then(|| result.parse().ok());
        let (mut open, mut found): (Vec<Value>, _) = (Vec::from_iter(parsed.flatten()), Vec::new());
        while let Some(value) = open.pop() {
            let reference = value.get("ref").unwrap_or(&value).as_str();
            if let Some(reference) = reference.filter(|text| text.starts_with(Self::PREFIX)) {
                let version = value["version"].as_str().map(Into::into);
                found.push(Self { version, ..Self::new(reference) });
            } else if let Value::Array(items) = value {
                open.extend(items);
            } else if let Value::Object(members) = value {
                open.extend(members.into_values());
            }
        }
        found
    }

    /// What tells its content from others: its version, or with none its reference.
    pub(crate) fn identity(&self) -> &String {
        self.version.as_ref().unwrap_or(&self.reference)
    }
}

fn default_kind() -> Cow<'static, str> {
    Cow::Borrowed(kind::TASK_REQUEST)
}

fn given_kind<'de, D: Deserializer<'de>>(input: D) -> Result<Cow<'static, str>, D::Error> {
    Ok(Option::<String>::deserialize(input)?.map_or_else(default_kind, Cow::Owned))
}

/// An empty id is most likely an unset variable, and a fresh id would silently undo idempotency.
fn given_id<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    match Option::<String>::deserialize(input)? {
        Some(id) if id.is_empty() => {
            Err(de::Error::custom("cannot be empty; leave it out instead"))
        }
        id => Ok(id.unwrap_or_default()),
    }
}

/// Writes 30 as `30`, not `30.0`.
fn plain_number<S: serde::Serializer>(value: &Option<f64>, out: S) -> Result<S::Ok, S::Error> {
    match *value {
        Some(number) if number == (number as u64) as f64 => out.serialize_u64(number as u64),
        other => other.serialize(out),
    }
}

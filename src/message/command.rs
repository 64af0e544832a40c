use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::parse::{one_or_many, or_default};
use super::{
    AgentProfile, Artifact, Attachment, Completion, Context, ContextChange, ContextWrite, Control,
    Counted, Data, DeadLetter, Failure, Filter, Grant, Happenings, Json, LeaseId, Message, Page,
    Paging, Part, Published, Receipt, Registration, Report, Scope, Seq, Settings, Stats, Status,
    Step, Streamed, Target, Token, Trace, kind,
};

/// Everything that can be asked of the bus. Each front end turns its input into these, and each
/// is a frame of the session protocol.
///
/// The methods of [`Bus`](crate::Bus) and [`Delivery`](crate::Delivery) of the same names describe
/// them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Command {
    Publish {
        message: Box<Message>,
        lease: Option<LeaseId>,
    },
    PublishAll {
        messages: Vec<Message>,
    },
    Request {
        message: Box<Message>,
        lease: Option<LeaseId>,
        timeout_seconds: Option<f64>,
    },
    Outcome {
        id: String,
        timeout_seconds: Option<f64>,
    },
    /// Begins a step that the handler runs itself.
    Step {
        message: Box<Message>,
        lease: LeaseId,
    },
    /// Gives up a step without saying how it went.
    Abandon {
        lease: LeaseId,
    },
    /// Answers with a signal's payload, or parks the message until there is one.
    WaitFor {
        lease: LeaseId,
        name: String,
        timeout_seconds: Option<f64>,
    },
    Signal {
        id: String,
        name: String,
        #[serde(default)]
        payload: Json,
    },
    Stream {
        lease: LeaseId,
        text: String,
    },
    Watch {
        id: String,
        #[serde(default)]
        after: u64,
    },
    Register(Box<Registration>),
    #[serde(deserialize_with = "super::registration::heartbeat_state")]
    Heartbeat {
        state: Option<Json>,
    },
    /// Asks for no new deliveries for a while. Zero ends the pause.
    Backoff {
        seconds: f64,
    },
    Subscribe {
        pattern: String,
    },
    Unsubscribe {
        pattern: String,
    },
    Agents {
        offering: Option<String>,
    },
    Drained {},
    Leave {
        /// Why the agent's process died, if it did.
        crash: Option<String>,
    },
    Ack {
        lease: LeaseId,
        stage: Ack,
    },
    Extend {
        lease: LeaseId,
        seconds: Option<f64>,
        progress: Option<Json>,
    },
    Complete {
        lease: LeaseId,
        #[serde(default)]
        result: Json,
        #[serde(default, deserialize_with = "or_default")]
        send: Vec<Message>,
        context: Option<ContextChange>,
    },
    Fail {
        lease: LeaseId,
        error: String,
        retry: Option<bool>,
        unavailable: Option<bool>,
        retry_after_seconds: Option<f64>,
        state: Option<Json>,
    },
    Context {
        lease: LeaseId,
    },
    ReadContext {
        conversation_id: String,
        snapshot_version: Option<u64>,
    },
    WriteContext(ContextWrite),
    RestrictContext {
        conversation_id: String,
        #[serde(deserialize_with = "one_or_many")]
        access_scope: Vec<String>,
    },
    OpenScope(Box<Scope>),
    JoinScope {
        scope_id: String,
        agent_id: Option<String>,
    },
    LeaveScope {
        scope_id: String,
        agent_id: Option<String>,
    },
    CloseScope {
        scope_id: String,
    },
    Scopes {},
    ScopeMessages {
        scope_id: String,
        #[serde(default)]
        after: Seq,
    },
    /// Uploads a piece of an artifact, and answers with a token for it.
    PutPart {
        data: Data,
    },
    PutArtifact {
        artifact: Artifact,
        parts: Vec<String>,
    },
    ReadArtifact {
        artifact: Attachment,
        #[serde(default)]
        part: u64,
    },
    DeleteArtifact {
        name: String,
    },
    Control {
        action: Control,
        target: Target,
    },
    Show {
        id: String,
    },
    List {
        #[serde(default)]
        select: Selection,
        #[serde(default)]
        after: Seq,
    },
    Find {
        #[serde(default)]
        filter: Box<Filter>,
        #[serde(default)]
        page: Paging,
    },
    Count {
        #[serde(default)]
        filter: Box<Filter>,
        cursor: Option<Seq>,
    },
    Trace {
        id: String,
    },
    Stats {},
    Status {},
    Cancel {
        id: String,
    },
    CancelTrace {
        trace_id: String,
    },
    DeadLetter {
        id: String,
    },
    Redrive {
        id: String,
    },
    Discard {
        id: String,
    },
    /// The first half of erasing: these messages, and this conversation's contexts, leave history.
    Forget {
        #[serde(default)]
        ids: Vec<String>,
        conversation_id: Option<String>,
        /// The versions of their attachments that are to stay.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        keep: Vec<String>,
    },
    /// The second half: all that has left history leaves the disk.
    Purge {},
    /// Going offline for now: the agent keeps its leases until its heartbeats run out.
    Detach {},
    Events {
        after: Option<u64>,
    },
    /// The limits that the bus runs with.
    Settings {},
    /// `hash` is the first 16 bytes, in hex, of the SHA-256 of `token`, 0xff, the secret, 0xff.
    AddToken {
        hash: String,
        grant: Grant,
    },
    Authenticate {
        hash: String,
    },
    Tokens {},
    RevokeToken {
        id: String,
    },
    Verify {},
    Backup {
        destination: PathBuf,
    },
}

/// The answer to a [`Command`].
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Reply {
    Done,
    Receipt(Receipt),
    Published(Published),
    Result(Json),
    Number(u64),
    Step(Step),
    Streamed(Streamed),
    Context(Option<Context>),
    Report(Box<Report>),
    Page(Page),
    DeadLetter(Box<DeadLetter>),
    Status(Box<Status>),
    Counted(Counted),
    Trace(Trace),
    Stats(Stats),
    Agents(Vec<AgentProfile>),
    Scopes(Vec<Scope>),
    Upload(String),
    Token(Box<Token>),
    Tokens(Vec<Token>),
    Happenings(Happenings),
    Settings(Box<Settings>),
    Attachment(Attachment),
    Part(Box<Part>),
}

impl Reply {
    /// The size of the stored results that it repeats.
    pub(crate) fn stored_bytes(&self) -> u64 {
        let of = |receipt: &Receipt| receipt.result.as_ref().map_or(0, Json::size);
        (match self {
            Self::Result(result) => result.size(),
            Self::Receipt(receipt) => of(receipt),
            Self::Step(step) => step.result.as_ref().map_or(0, Json::size),
            Self::Published(published) => published.receipts.iter().map(of).sum(),
            _ => 0,
        }) as u64
    }
}

/// How far an attempt has come. The third ACK is the completion.
// The order of variants is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Ack {
    /// The message reached the agent.
    Received,
    /// The agent understood it, and the handler is starting.
    Accepted,
}

/// Which messages a listing covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Selection {
    /// All that the bus holds.
    #[default]
    All,
    /// Dead letters.
    Dead,
}

impl Command {
    pub(crate) fn complete(lease: LeaseId, completion: Completion) -> Self {
        let Completion { result, send, context } = completion;
        Self::Complete { lease, result, send, context }
    }

    pub(crate) fn fail(lease: LeaseId, failure: Failure) -> Self {
        Self::Fail {
            lease,
            error: failure.error,
            retry: Some(failure.retry),
            unavailable: Some(failure.unavailable),
            retry_after_seconds: failure.retry_after.map(|wait| wait.as_secs_f64()),
            state: failure.state,
        }
    }

    /// Whether it takes the control lane, past all that is queued.
    pub(crate) fn is_urgent(&self) -> bool {
        match self {
            Self::Heartbeat { .. } | Self::Backoff { .. } | Self::Control { .. } => true,
            Self::Publish { message, lease: None } => message.kind == kind::CONTROL_SIGNAL,
            _ => false,
        }
    }

    /// The messages that the command sends.
    pub(crate) fn outgoing(&mut self) -> &mut [Message] {
        match self {
            Self::Publish { message, .. }
            | Self::Request { message, .. }
            | Self::Step { message, .. } => std::slice::from_mut(message),
            Self::PublishAll { messages } | Self::Complete { send: messages, .. } => messages,
            _ => &mut [],
        }
    }
}

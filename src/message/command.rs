use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::parse::{one_or_many, or_default};
use super::{
    AgentProfile, Artifact, Attachment, Context, ContextChange, ContextWrite, Control, Counted,
    Data, DeadLetter, Filter, Grant, Happenings, Json, LeaseId, Message, Page, Paging, Part,
    Published, Receipt, Registration, Report, Scope, Seq, Settings, Stats, Status, Step, Streamed,
    Target, Token, Trace, kind,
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

/// What a handler ends with. All of it is stored together, or none.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Completion {
    /// The result.
    pub result: Json,
    /// Follow-up messages.
    pub send: Vec<Message>,
    /// The conversation's next version, made against the one that the message pinned.
    pub context: Option<ContextChange>,
}

impl Completion {
    /// A completion with only a result.
    pub fn new(result: impl Into<Json>) -> Self {
        Self { result: result.into(), send: Vec::new(), context: None }
    }

    /// Adds a follow-up message.
    pub fn send(mut self, message: Message) -> Self {
        self.send.push(message);
        self
    }

    /// Changes the conversation's state.
    pub fn context(self, change: ContextChange) -> Self {
        Self { context: Some(change), ..self }
    }
}

impl From<Json> for Completion {
    fn from(result: Json) -> Self {
        Self::new(result)
    }
}

impl From<serde_json::Value> for Completion {
    fn from(result: serde_json::Value) -> Self {
        Self::new(result)
    }
}

/// Why an attempt failed. Any error converts to one that is retried, so `?` works in a handler.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// What went wrong.
    pub error: String,
    /// Whether another attempt could help. If not, the message is dead at once.
    pub retry: bool,
    /// Whether something that the agent depends on is down. That costs no attempt.
    pub unavailable: bool,
    /// The least time to wait before the next attempt.
    pub retry_after: Option<Duration>,
    /// The agent's state, for the dead letter.
    pub state: Option<Json>,
    /// Whether the work was done, and only its result could not be kept.
    pub(crate) is_after_effect: bool,
}

impl Failure {
    /// A failure that is retried.
    pub fn new(error: impl Display) -> Self {
        let error = error.to_string();
        Self {
            error,
            retry: true,
            unavailable: false,
            retry_after: None,
            state: None,
            is_after_effect: false,
        }
    }

    /// A failure that no retry would mend.
    pub fn permanent(error: impl Display) -> Self {
        Self { retry: false, ..Self::new(error) }
    }

    /// The work was done, but its result cannot be stored. Doing it again would only repeat its effect.
    pub fn unstorable(cause: impl Display) -> Self {
        Self {
            is_after_effect: true,
            ..Self::permanent(format_args!("the result cannot be stored: {cause}"))
        }
    }

    /// An outage, such as no connection, a 429 or a 5xx.
    pub fn unavailable(error: impl Display) -> Self {
        Self { unavailable: true, ..Self::new(error) }
    }

    /// The outage that an HTTP answer stands for, if it stands for one. `header` looks its headers up
    /// by their names in lower case.
    pub fn of_outage<'a>(
        status: u16,
        header: impl Fn(&str) -> Option<&'a str>,
        error: impl Display,
    ) -> Option<Self> {
        let number = |name, unit: f64| {
            Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? * unit).ok()
        };
        let date = || {
            let then = jiff::fmt::rfc2822::DateTimeParser::new()
                .parse_timestamp(header("retry-after")?)
                .ok()?;
            then.duration_since(jiff::Timestamp::now()).try_into().ok()
        };
        let retry_after =
            number("retry-after-ms", 0.001).or_else(|| number("retry-after", 1.0)).or_else(date);
        matches!(status, 408 | 429 | 500..)
            .then(|| Self { retry_after, ..Self::unavailable(error) })
    }

    /// Sets the least time to wait, as a `Retry-After` header gives it.
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// Attaches the agent's state.
    pub fn state(self, state: impl Into<Json>) -> Self {
        Self { state: Some(state.into()), ..self }
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        let causes = std::iter::successors(error.source(), |cause| cause.source());
        Self::new(causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}")))
    }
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

//! The one public handle. Every call here is a [`Command`].

mod admin;
mod artifacts;
mod builder;
mod delivery;
mod erase;
mod inbox;
mod search;
mod spans;
mod steps;
mod team;
mod transport;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use builder::Builder;
pub use delivery::Delivery;
pub use erase::Erasure;
pub use inbox::{Inbox, Incoming};
pub use search::Scan;
pub use steps::Begun;

use self::transport::Transport;
use crate::engine::PendingReply;
use crate::message::{
    Caller, Command, Context, ContextChange, ContextWrite, Credential, DeadLetter, Error, Json,
    Message, Page, Published, Receipt, Reply, Report, Result, Selection, Seq, Settings, Token,
};

/// A handle on an open bus, in this process or on a server. Clones share it, and dropping the last one closes it.
///
/// Every call that changes state returns only once the change would survive a power cut.
///
/// # Cancel safety
///
/// A call whose future is dropped may still take effect. Give messages ids, and repeating the call
/// is safe.
#[derive(Clone)]
pub struct Bus {
    transport: Transport,
    settings: Arc<Settings>,
    interceptor: Option<Arc<dyn Interceptor>>,
}

/// Sees each command of a handle before the bus does. Replay answers an agent's calls this way.
pub trait Interceptor: Send + Sync {
    /// Answers the command, or returns `None` to pass it on, changed or not.
    fn intercept(&self, command: &mut Command) -> Option<PendingReply>;

    /// Sees each message before the agent does, and may change it.
    fn deliver(&self, _message: &mut Message) {}
}

/// Takes the one kind of reply that a command has.
macro_rules! expect_reply {
    ($reply:expr, Done) => {
        $reply.map(drop)
    };
    ($reply:expr, $kind:ident) => {
        $reply.map(|reply| match reply {
            $crate::message::Reply::$kind(value) => value,
            other => unreachable!("expected {}, got {other:?}", stringify!($kind)),
        })
    };
}
pub(crate) use expect_reply;

impl Bus {
    /// Stores a message. A known id stores nothing, and returns that message's state and result.
    pub fn publish(&self, message: Message) -> impl Future<Output = Result<Receipt>> {
        // A message is large, and an `async fn` would keep room for it in every caller's task.
        let message = Box::new(message);
        async move {
            expect_reply!(
                self.submit(Command::Publish { message, lease: None }).await.await,
                Receipt
            )
        }
    }

    /// Stores messages in order under one sync, up to the first that is refused.
    pub async fn publish_all(&self, messages: Vec<Message>) -> Result<Published> {
        expect_reply!(self.call(Command::PublishAll { messages }).await, Published)
    }

    /// Publishes a message and waits for its result. It fails as soon as the message is dead or
    /// cancelled, or after [`Settings::request_timeout`].
    pub async fn request(&self, message: Message) -> Result<Json> {
        let request =
            Command::Request { message: Box::new(message), lease: None, timeout_seconds: None };
        expect_reply!(self.call(request).await, Result)
    }

    /// Waits for the result of a message that is already published.
    pub async fn outcome(&self, id: &str, timeout: Option<Duration>) -> Result<Json> {
        let timeout_seconds = timeout.map(|timeout| timeout.as_secs_f64());
        expect_reply!(self.call(Command::Outcome { id: id.into(), timeout_seconds }).await, Result)
    }

    /// A message and all that has happened to it.
    pub async fn show(&self, id: &str) -> Result<Report> {
        expect_reply!(self.call(Command::Show { id: id.into() }).await, Report)
            .map(|report| *report)
    }

    /// A page of the messages after `after`. Start from `Seq(0)`.
    pub async fn list(&self, select: Selection, after: Seq) -> Result<Page> {
        expect_reply!(self.call(Command::List { select, after }).await, Page)
    }

    /// Cancels a message and its descendants, tells their handlers, and returns how many it ended.
    pub async fn cancel(&self, id: &str) -> Result<u64> {
        expect_reply!(self.call(Command::Cancel { id: id.into() }).await, Number)
    }

    /// Cancels all that is unfinished in a trace, and returns how many messages it ended.
    pub async fn cancel_trace(&self, trace_id: &str) -> Result<u64> {
        expect_reply!(self.call(Command::CancelTrace { trace_id: trace_id.into() }).await, Number)
    }

    /// A dead message, with its attempts, agent, context and call chain.
    pub async fn dead_letter(&self, id: &str) -> Result<DeadLetter> {
        expect_reply!(self.call(Command::DeadLetter { id: id.into() }).await, DeadLetter)
            .map(|letter| *letter)
    }

    /// Queues a dead message again, with fresh attempts and no deadline. Its finished steps are kept.
    pub async fn redrive(&self, id: &str) -> Result<()> {
        expect_reply!(self.call(Command::Redrive { id: id.into() }).await, Done)
    }

    /// Ends a dead message as cancelled.
    pub async fn discard(&self, id: &str) -> Result<()> {
        expect_reply!(self.call(Command::Discard { id: id.into() }).await, Done)
    }

    /// A conversation's state at a version, or its latest.
    pub async fn context(
        &self,
        conversation_id: &str,
        snapshot_version: Option<u64>,
    ) -> Result<Context> {
        let read =
            Command::ReadContext { conversation_id: conversation_id.into(), snapshot_version };
        expect_reply!(self.call(read).await, Context)
            .map(|context| context.expect("every conversation has a state"))
    }

    /// Writes a conversation's next version if `expected_version` is still its latest, and returns
    /// the new version. A new conversation is at version 0.
    pub async fn write_context(
        &self,
        conversation_id: &str,
        expected_version: u64,
        change: ContextChange,
    ) -> Result<u64> {
        let conversation_id = conversation_id.into();
        let write = Command::WriteContext(ContextWrite {
            conversation_id,
            expected_version,
            change,
            as_version: None,
            id: Some(fresh_id()),
        });
        expect_reply!(self.call(write).await, Number)
    }

    /// Closes the bus for every handle, and what agents hold goes back at no attempt's cost. Against a
    /// server it ends this connection only: each agent has its own.
    pub async fn close(&self) -> Result<()> {
        self.transport.close().await
    }

    /// The directory, if this process holds it.
    pub fn directory(&self) -> Option<&Path> {
        self.embedded().map(|embedded| embedded.directory.as_path())
    }

    pub(crate) fn embedded(&self) -> Option<&transport::Embedded> {
        match &self.transport {
            Transport::Embedded(embedded) => Some(embedded),
            #[cfg(feature = "client")]
            Transport::Remote(_) => None,
        }
    }

    /// A handle that is whoever holds this token.
    pub(crate) async fn authenticated(&self, secret: &str) -> Result<Self> {
        let (hash, embedded) = (Token::hash(secret), self.embedded().ok_or(Error::Unauthorized)?);
        let Token { namespace, grant, .. } =
            *expect_reply!(self.call(Command::Authenticate { hash: hash.to_hex() }).await, Token)?;
        let (agent, namespace) = (grant.agent_id.as_deref().map(Into::into), namespace.into());
        let caller = Caller {
            namespace,
            is_admin: agent.is_none(),
            agent,
            session: None,
            token: Some(Credential { hash, grant }),
        };
        Ok(Self { transport: Transport::Embedded(embedded.acting_as(caller)), ..self.clone() })
    }

    /// Resolves once this handle can do nothing more, with the reason: its token was revoked, or the
    /// bus has closed or stopped. It is for a bus in this process.
    pub fn ended(&self) -> impl Future<Output = Error> + use<> {
        let (bus, mut revocations) =
            (self.clone(), self.embedded().map(|embedded| embedded.link.revocations.clone()));
        async move {
            while let Some(revocations) = &mut revocations {
                let has_stopped = revocations.changed().await.is_err();
                match bus.call(Command::Settings {}).await {
                    Err(why) => return why,
                    Ok(_) if has_stopped => break,
                    Ok(_) => {}
                }
            }
            Error::Closed
        }
    }

    /// Whether it reached its directory through a process that has since gone, so that opening the
    /// directory again is the way to go on.
    pub async fn is_orphaned(&self) -> bool {
        self.directory().is_none()
            && self.session_agent().is_none()
            && matches!(
                self.call(Command::Settings {}).await,
                Err(Error::Closed | Error::OutcomeUnknown(_))
            )
    }

    /// Whether calls are answered from a recording.
    pub fn is_replay(&self) -> bool {
        let is_replayed_program = self.session_agent().is_some()
            && std::env::var_os(crate::message::REPLAY_VARIABLE).is_some();
        self.interceptor.is_some() || is_replayed_program
    }

    /// In a program that `tapebus work` or `tapebus replay` runs, the one agent that it is run as.
    pub fn session_agent(&self) -> Option<&str> {
        self.transport.session_agent()
    }

    /// The settings that the bus runs with. A server's come without its tables.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// A handle whose commands, and those of agents connected through it, pass `interceptor` first.
    pub fn intercepted(&self, interceptor: Arc<dyn Interceptor>) -> Self {
        Self { interceptor: Some(interceptor), ..self.clone() }
    }

    /// Runs any command.
    pub async fn call(&self, command: Command) -> Result<Reply> {
        self.submit(command).await.await
    }

    /// Queues a command, and returns its answer to come. Commands take effect in the order that
    /// they are queued, so this is how to pipeline them.
    pub async fn submit(&self, mut command: Command) -> PendingReply {
        if let Some(answer) = self.prepare(&mut command) {
            return answer;
        }
        // Heartbeats and control wait behind nothing.
        if !command.is_urgent() {
            self.transport.reserve().await;
        }
        self.transport.send(command)
    }

    /// Returns the answer, if the command is to go no further.
    fn prepare(&self, command: &mut Command) -> Option<PendingReply> {
        for message in command.outgoing() {
            if message.id.is_empty() {
                message.id = fresh_id();
            }
            drop(spans::sending(message));
        }
        self.intercept(command)
    }

    fn tell(&self, mut command: Command) {
        if self.intercept(&mut command).is_none() {
            self.transport.tell(command);
        }
    }

    fn intercept(&self, command: &mut Command) -> Option<PendingReply> {
        self.interceptor.as_ref()?.intercept(command)
    }
}

fn fresh_id() -> String {
    uuid::Uuid::now_v7().hyphenated().encode_lower(&mut [0; 36]).to_owned()
}

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::steps::{Call, Calls};
use super::{Bus, expect_reply};
use crate::engine::PendingReply;
use crate::message::{
    Ack, Command, Completion, Context, Error, Failure, Json, Key, LeaseId, Message, Receipt, Reply,
    Result, Scope, Target, kind,
};

/// One attempt at one message, and the lease to work on it. Clones share the attempt.
///
/// Once the lease is lost, calls fail with [`Error::LeaseLost`]. A delivery
/// that is dropped unanswered times out.
///
/// A [step](Delivery::step) has a delivery of its own, whose message is the step.
#[derive(Clone)]
pub struct Delivery(pub(super) Arc<Attempt>);

pub(super) struct Attempt {
    pub bus: Arc<Bus>,
    lease: LeaseId,
    number: u32,
    message: Message,
    pub calls: Mutex<Calls>,
    /// For a step: the delivery that it was begun under, and which call of that it is.
    pub origin: Option<(Delivery, Option<Call>)>,
    /// What the harness gives its handlers, of which this layer knows nothing.
    kit: OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl Delivery {
    pub(super) fn new(
        bus: Arc<Bus>,
        lease: LeaseId,
        number: u32,
        message: Message,
        origin: Option<(Self, Option<Call>)>,
    ) -> Self {
        let (calls, kit) = Default::default();
        Self(Arc::new(Attempt { bus, lease, number, message, calls, origin, kit }))
    }

    /// For a step, the delivery of the message being handled. Otherwise, itself.
    pub fn handler(&self) -> &Self {
        self.0.origin.as_ref().map_or(self, |(parent, _)| parent.handler())
    }

    pub(crate) fn equip(&self, kit: Arc<dyn Any + Send + Sync>) {
        let _ = self.0.kit.set(kit);
    }

    pub(crate) fn kit<T: Any>(&self) -> Option<&T> {
        self.handler().0.kit.get()?.downcast_ref()
    }

    /// The message.
    pub fn message(&self) -> &Message {
        &self.0.message
    }

    /// The payload as a Rust type. One that does not fit is a failure that no retry would mend.
    pub fn payload<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        self.message()
            .payload
            .parse()
            .map_err(|error| Failure::permanent(format_args!("payload: {error}")))
    }

    /// Which attempt this is, from 1. Attempts that cost nothing repeat a number.
    pub fn attempt(&self) -> u32 {
        self.0.number
    }

    /// The lease.
    pub fn lease(&self) -> LeaseId {
        self.0.lease
    }

    /// A handle that acts as the agent, for calls that are not part of this attempt.
    pub fn bus(&self) -> &Bus {
        &self.0.bus
    }

    /// Notes how far the attempt has come. It does not wait: the note rides with the next sync.
    pub fn ack(&self, stage: Ack) {
        self.bus().tell(Command::Ack { lease: self.lease(), stage });
    }

    /// Sends a child message at once. A later attempt that sends the same does not send it twice.
    pub async fn send(&self, message: Message) -> Result<Receipt> {
        expect_reply!(
            self.call(Command::Publish { message: Box::new(message), lease: Some(self.lease()) })
                .await,
            Receipt
        )
    }

    /// Sends a child message and waits for its result, with this attempt's clock stopped.
    ///
    /// This is a durable step: a later attempt that asks the same gets the stored result, and runs
    /// the child again only if it is dead.
    pub async fn request(&self, message: Message) -> Result<Json> {
        let request = Command::Request {
            message: Box::new(message),
            lease: Some(self.lease()),
            timeout_seconds: None,
        };
        expect_reply!(self.call(request).await, Result)
    }

    /// Sends to every other member of the message's scope.
    pub async fn broadcast(&self, payload: impl Into<Json>) -> Result<Receipt> {
        self.send(
            Message::new(Target::scope(self.scope_id()?), payload).with_kind(kind::EVENT_NOTIFY),
        )
        .await
    }

    /// Sends a `task_response` at once, to the message's `reply_to` or else to its sender. The final
    /// answer needs none of this: it is the handler's result.
    pub async fn reply(&self, payload: impl Into<Json>) -> Result<Receipt> {
        let Message { reply_to, source, .. } = self.handler().message();
        let target = reply_to.clone().or_else(|| source.as_ref().map(Target::agent));
        let target = target.ok_or_else(|| {
            Error::Invalid("the message has no reply_to and no source to reply to".into())
        })?;
        self.send(Message::new(target, payload).with_kind(kind::TASK_RESPONSE)).await
    }

    /// Opens a scope for a subtask, within the message's own if it has one, and returns its id. That
    /// comes from `name` and the message, so every attempt gets the same scope.
    pub async fn open_scope(&self, name: &str, members: &[&str]) -> Result<String> {
        let message = self.handler().message();
        let scope_id = format!("{name}-{:016x}", Key::of(&[&message.id]).group());
        let (parent_id, members) =
            (message.scope_id.clone(), members.iter().map(ToString::to_string).collect());
        self.bus()
            .open_scope(Scope { parent_id, members, ..Scope::new(&scope_id) })
            .await
            .map(|()| scope_id)
    }

    pub(crate) fn scope_id(&self) -> Result<&str> {
        let scope_id = self.handler().message().scope_id.as_deref();
        scope_id.ok_or_else(|| Error::Invalid("the message is in no scope".into()))
    }

    /// Reports the agent's state, which `status` and dead letters show.
    pub async fn report_state(&self, state: impl Into<Json>) -> Result<()> {
        self.bus().report_state(state.into()).await
    }

    /// Shows text to whoever [watches](Bus::watch) the message. It is not stored, nor waited for.
    pub async fn stream(&self, text: impl Into<String>) {
        self.submit(Command::Stream { lease: self.lease(), text: text.into() }).await;
    }

    /// The snapshot that the message pinned, if it belongs to a conversation.
    pub async fn context(&self) -> Result<Option<Context>> {
        expect_reply!(self.call(Command::Context { lease: self.lease() }).await, Context)
    }

    /// Keeps the lease for `extra` from now, or for its whole `ttl` again, and notes progress.
    pub async fn extend(&self, extra: Option<Duration>, progress: Option<Json>) -> Result<()> {
        let seconds = extra.map(|extra| extra.as_secs_f64());
        expect_reply!(
            self.call(Command::Extend { lease: self.lease(), seconds, progress }).await,
            Done
        )
    }

    /// Stores the result, follow-up messages and context change, together or not at all. Repeating
    /// it succeeds.
    pub async fn complete(&self, completion: impl Into<Completion>) -> Result<()> {
        let mut command = Command::complete(self.lease(), completion.into());
        self.prepare(&mut command)?;
        expect_reply!(self.bus().submit(command).await.await, Done)
    }

    /// Ends the attempt as failed.
    pub async fn fail(&self, failure: Failure) -> Result<()> {
        expect_reply!(self.call(Command::fail(self.lease(), failure)).await, Done)
    }

    pub(super) async fn call(&self, command: Command) -> Result<Reply> {
        self.submit(command).await.await
    }

    /// As [`Bus::submit`], with messages that have no id getting one derived from the call.
    pub async fn submit(&self, mut command: Command) -> PendingReply {
        match self.prepare(&mut command) {
            Ok(()) => self.bus().submit(command).await,
            Err(error) => Err(error).into(),
        }
    }
}

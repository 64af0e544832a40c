use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::{Bus, expect_reply};
use crate::engine::PendingReply;
use crate::message::{
    Ack, Command, Completion, Context, Failure, Json, Key, LeaseId, Message, Receipt, Reply, Result,
};

/// One attempt at one message, and the lease to work on it. Clones share the attempt.
///
/// Once the lease is lost, calls fail with [`Error::LeaseLost`](crate::Error::LeaseLost). A delivery
/// that is dropped unanswered times out.
#[derive(Clone)]
pub struct Delivery(Arc<Attempt>);

struct Attempt {
    bus: Bus,
    lease: LeaseId,
    number: u32,
    message: Message,
    /// How often each distinct call has been made.
    calls: Mutex<BTreeMap<Key, u32>>,
}

impl Delivery {
    pub(super) fn new(bus: Bus, lease: LeaseId, number: u32, message: Message) -> Self {
        Self(Arc::new(Attempt { bus, lease, number, message, calls: Mutex::default() }))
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
        expect_reply!(self.call(Command::complete(self.lease(), completion.into())).await, Done)
    }

    /// Ends the attempt as failed.
    pub async fn fail(&self, failure: Failure) -> Result<()> {
        expect_reply!(self.call(Command::fail(self.lease(), failure)).await, Done)
    }

    async fn call(&self, command: Command) -> Result<Reply> {
        self.submit(command).await.await
    }

    /// As [`Bus::submit`], with messages that have no id getting one derived from the call.
    pub async fn submit(&self, mut command: Command) -> PendingReply {
        for message in command.outgoing().iter_mut().filter(|message| message.id.is_empty()) {
            message.id = self.step_id(message);
        }
        self.bus().submit(command).await
    }

    /// It comes from the parent, the content and the count of equal calls, never from the order in
    /// which calls happen to be scheduled, so every attempt arrives at the same ids.
    fn step_id(&self, step: &Message) -> String {
        let references = Json::of(&(&step.target, &step.after, &step.attachments, &step.scope_id));
        let content = Key::of(&[&step.kind, references.as_str(), &step.payload.canonical()]);
        let count =
            *self.0.calls.lock().entry(content).and_modify(|count| *count += 1).or_insert(1);
        Key::of(&[
            &self.message().id,
            &self.lease().seq().to_string(),
            &content.to_id(),
            &count.to_string(),
        ])
        .to_id()
    }
}

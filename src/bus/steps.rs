//! Durable steps and signals, and the ids that make a handler's calls the same in every attempt.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Instrument;

use super::{Bus, Delivery, expect_reply};
use crate::engine::PendingReply;
use crate::message::{
    Command, Error, Failure, Json, Key, Message, Reply, Result, Step, Streamed, kind,
};

/// The calls that an attempt has made.
#[derive(Default)]
pub(super) struct Calls {
    /// How many of each content.
    counts: BTreeMap<Key, u32>,
    /// Steps that failed. An equal call is another try at one of these, and so has its id.
    failed: BTreeSet<Call>,
    signals: BTreeSet<String>,
}

/// A call's content, and which of the equal calls it is.
pub(super) type Call = (Key, u32);

impl Calls {
    fn next(&mut self, content: Key) -> Call {
        let again = self.failed.extract_if((content, 0)..=(content, u32::MAX), |_| true).next();
        again.unwrap_or_else(|| {
            (content, *self.counts.entry(content).and_modify(|count| *count += 1).or_insert(1))
        })
    }
}

/// What came of beginning a step.
pub enum Begun {
    /// It has already succeeded, with this result.
    Stored(Json),
    /// It is to run, and then to be completed, failed or abandoned through this.
    Run(Delivery),
}

impl Delivery {
    /// Runs `work` once, however often the message is tried: a later attempt that names the same step
    /// with the same input gets the stored result. A step that fails or is cut off runs again, so
    /// `work` is given a [key](Delivery::key) to pass to outside services.
    ///
    /// `work` makes its own calls through the delivery that it is given.
    ///
    /// ```no_run
    /// # use tapebus::{Delivery, Failure, json};
    /// # async fn fetch(url: &str, key: &str) -> Result<String, std::io::Error> { Ok(format!("{url} {key}")) }
    /// # async fn handle(task: Delivery, url: &str) -> Result<(), Failure> {
    /// let page: String =
    ///     task.step("fetch", json!(url), async |step| Ok(fetch(url, step.key()).await?)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn step<T, F>(
        &self,
        name: &str,
        input: impl Into<Json>,
        work: impl FnOnce(Delivery) -> F,
    ) -> Result<T, Failure>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, Failure>>,
    {
        self.step_as(Message::to(name, input).with_kind(kind::STEP), work).await
    }

    /// As [`Delivery::step`], recorded as this message. Its target is a capability that only names it.
    pub async fn step_as<T, F>(
        &self,
        mut message: Message,
        work: impl FnOnce(Delivery) -> F,
    ) -> Result<T, Failure>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, Failure>>,
    {
        let result = match self.begin_step(&mut message).await.await? {
            Begun::Stored(result) => result,
            Begun::Run(step) => {
                let mut unfinished = Unfinished(Some(&step));
                let outcome = work(step.clone())
                    .instrument(step.span())
                    .await
                    .and_then(|result| Json::new(&result).map_err(Failure::unstorable));
                unfinished.0 = None;
                step.end_step(outcome).await?
            }
        };
        // The first attempt reads it back too, so that every attempt sees the same value.
        result
            .parse()
            .map_err(|error| Failure::permanent(format_args!("the step's result: {error}")))
    }

    /// Gives a step its id, queues its beginning, and returns the answer to come.
    /// [`Delivery::step`] is built on this.
    pub async fn begin_step(
        &self,
        message: &mut Message,
    ) -> impl Future<Output = Result<Begun>> + use<> {
        let (call, message) = (self.name(message), message.clone());
        let begin = Command::Step { message: Box::new(message.clone()), lease: self.lease() };
        let mut beginning = Beginning { answer: None, parent: self.clone(), call };
        beginning.answer = Some(self.bus().submit(begin).await);
        async move {
            let answer = beginning.answer.as_mut().expect("it was just set").await;
            beginning.answer = None;
            let (call, Step { lease, result, .. }) =
                (beginning.call.take(), expect_reply!(answer, Step)?);
            let Some(lease) = lease else { return Ok(Begun::Stored(result.unwrap_or_default())) };
            let parent = beginning.parent.clone();
            Ok(Begun::Run(Delivery::new(
                parent.0.bus.clone(),
                lease,
                parent.attempt(),
                message,
                Some((parent, call)),
            )))
        }
    }

    /// Records how a step went, and hands that on.
    pub async fn end_step(&self, outcome: Result<Json, Failure>) -> Result<Json, Failure> {
        let failure = match outcome {
            Ok(result) => match self.complete(result.clone()).await {
                Err(refusal) if refusal.is_bad_input() => Failure::unstorable(refusal),
                stored => return Ok(stored.map(|()| result)?),
            },
            Err(failure) => failure,
        };
        if failure.is_after_effect {
            // A step that fails for good is taken to have done nothing.
            self.abandon();
        } else {
            // Its own failure says more than any trouble in recording that.
            let _ = self.fail(failure.clone()).await;
        }
        Err(failure)
    }

    /// Gives up a step without saying how it went. It counts as cut off.
    pub fn abandon(&self) {
        self.free_id();
        self.bus().tell(Command::Abandon { lease: self.lease() });
    }

    /// An idempotency key for outside services: the message's or step's id, which no retry changes.
    pub fn key(&self) -> &str {
        &self.message().id
    }

    /// Returns the payload of the [signal](Bus::signal) of this name for the message.
    ///
    /// If it has not come, the message is parked, holding no slot, lease or attempt, and this fails
    /// with [`Error::Parked`]. The signal, or the timeout, then starts the handler again, which gets
    /// back here through its stored steps. It waits for one signal at a time: to offer a choice, put
    /// that in the payload. After a timeout it fails with the code `timeout`.
    pub async fn wait_for(&self, name: &str, timeout: Option<Duration>) -> Result<Json> {
        let timeout_seconds = timeout.map(|timeout| timeout.as_secs_f64());
        expect_reply!(
            self.call(Command::WaitFor { lease: self.lease(), name: name.into(), timeout_seconds })
                .await,
            Result
        )
    }

    /// Gives a command's messages their ids, and notes what it means for later ones.
    pub(super) fn prepare(&self, command: &mut Command) -> Result<()> {
        match command {
            Command::Fail { .. } | Command::Abandon { .. } => self.free_id(),
            // In a loop, one approval would otherwise stand for all.
            Command::WaitFor { name, .. }
                if !self.handler().0.calls.lock().signals.insert(name.clone()) =>
            {
                return Err(Error::Invalid(format!(
                    "name: the handler has already waited for signal {name:?}; give each wait its own name"
                )));
            }
            _ => command.outgoing().iter_mut().for_each(|message| _ = self.name(message)),
        }
        Ok(())
    }

    /// Gives a message with no id one that comes from the parent, the content and the count of equal
    /// calls, never from the order in which calls happen to be scheduled.
    fn name(&self, message: &mut Message) -> Option<Call> {
        message.id.is_empty().then_some(())?;
        let references =
            Json::of(&(&message.target, &message.after, &message.attachments, &message.scope_id));
        let mut content =
            Key::of(&[&message.kind, references.as_str(), &message.payload.canonical()]);
        let Message { context_ref, access_scope, order_key, reply_to, .. } = &*message;
        // Only when set, so that other calls keep the ids that they are stored under.
        if context_ref.is_some()
            || !access_scope.is_empty()
            || order_key.is_some()
            || reply_to.is_some()
        {
            let setting = Json::of(&(context_ref, access_scope, order_key, reply_to));
            content = Key::of(&[&content.to_id(), setting.as_str()]);
        }
        let call = self.0.calls.lock().next(content);
        let seq = self.lease().seq().to_string();
        message.id = Key::of(&[self.key(), &seq, &content.to_id(), &call.1.to_string()]).to_id();
        Some(call)
    }

    fn free_id(&self) {
        if let Some((parent, call)) = &self.0.origin {
            parent.0.calls.lock().failed.extend(*call);
        }
    }
}

/// A step whose beginning nobody waits for any more is still this call, and nobody will run it.
struct Beginning {
    answer: Option<PendingReply>,
    parent: Delivery,
    call: Option<Call>,
}

impl Drop for Beginning {
    fn drop(&mut self) {
        let (parent, call) = (self.parent.clone(), self.call.take());
        parent.0.calls.lock().failed.extend(call);
        let (Some(answer), Ok(runtime)) =
            (self.answer.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        runtime.spawn(async move {
            // An equal call made since has taken the step over.
            let is_unclaimed =
                || call.is_none_or(|call| parent.0.calls.lock().failed.contains(&call));
            if let Ok(Reply::Step(Step { lease: Some(lease), .. })) = answer.await
                && is_unclaimed()
            {
                parent.bus().tell(Command::Abandon { lease });
            }
        });
    }
}

/// Abandons a step whose future is dropped, or whose work panics.
struct Unfinished<'a>(Option<&'a Delivery>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.into_iter().for_each(Delivery::abandon);
    }
}

impl Bus {
    /// Sends a signal that a message's handler [waits for](Delivery::wait_for), or will. It is for
    /// the message's sender, its scope's owner and admins. Sending the same one again succeeds.
    pub async fn signal(&self, id: &str, name: &str, payload: impl Into<Json>) -> Result<()> {
        expect_reply!(
            self.call(Command::Signal {
                id: id.into(),
                name: name.into(),
                payload: payload.into()
            })
            .await,
            Done
        )
    }

    /// The text that a message's handler has streamed since a cursor, which starts at 0. It waits
    /// until there is some, the message ends, or half a minute passes.
    pub async fn watch(&self, id: &str, after: u64) -> Result<Streamed> {
        expect_reply!(self.call(Command::Watch { id: id.into(), after }).await, Streamed)
    }
}

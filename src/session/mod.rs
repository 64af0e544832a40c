//! The session protocol: the bus's commands as JSON objects, a line each, for agents in other
//! processes. It carries commands and decides no rule.

#[cfg(feature = "process")]
mod child;
#[cfg(feature = "process")]
mod exec;
mod flat;
mod frame;
#[cfg(feature = "process")]
mod program;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::future::pending;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

#[cfg(feature = "process")]
pub use self::{child::ChildAgent, program::Program};
pub use frame::Frame;

use crate::agent::fail_if_refused;
use crate::bus::{Begun, Bus, Delivery, Incoming};
use crate::engine::PendingReply;
use crate::message::{Command, Error, Json, LeaseId, Reply, Result, Step, ToAgent};

/// One agent's side of the protocol, whatever pipe it runs over.
pub(crate) struct Session {
    bus: Bus,
    has_left: bool,
    deliveries: BTreeMap<LeaseId, Delivery>,
    /// The steps that are running under those.
    steps: BTreeMap<LeaseId, Delivery>,
    /// Whether it still works on what was delivered, or begun, on an earlier connection.
    has_kept_leases: bool,
    calls: FuturesUnordered<BoxFuture<'static, Answered>>,
}

struct Answered {
    line: Option<String>,
    /// The lease that the call ended, if any.
    ended: Option<LeaseId>,
    /// The step that it began, if any.
    begun: Option<Delivery>,
}

impl Session {
    pub fn new(bus: Bus) -> Self {
        Self {
            bus,
            has_left: false,
            deliveries: BTreeMap::new(),
            steps: BTreeMap::new(),
            has_kept_leases: false,
            calls: FuturesUnordered::new(),
        }
    }

    /// From now on the agent is the one that this handle acts as.
    pub fn act_as(&mut self, bus: Bus, has_kept_leases: bool) {
        (self.bus, self.has_left, self.has_kept_leases) = (bus, false, has_kept_leases);
    }

    /// Whether the agent has said that it is going.
    pub fn has_left(&self) -> bool {
        self.has_left
    }

    /// The line that tells the agent.
    pub fn push(&mut self, incoming: &Incoming) -> String {
        match incoming {
            Incoming::Delivery(delivery) => {
                self.deliveries.insert(delivery.lease(), delivery.clone());
                ToAgent::delivery(delivery.lease(), delivery.attempt(), delivery.message())
            }
            Incoming::Cancel { lease, reason } => {
                self.forget(*lease);
                ToAgent::Cancel { lease: *lease, reason }.line()
            }
        }
    }

    /// Queues a frame's command. Its answer comes from [`Session::answered`], so calls overlap.
    pub async fn accept(&mut self, Frame { reference, lease, ends_attempt, command }: Frame) {
        self.has_left |= matches!(command, Ok(Command::Leave { .. }));
        let delivery =
            lease.and_then(|lease| self.deliveries.get(&lease).or(self.steps.get(&lease)));
        let answer = match (command, delivery) {
            (Ok(Command::Step { mut message, .. }), Some(delivery)) => {
                let answer = delivery.begin_step(&mut message).await;
                return self.calls.push(begin(reference, answer, message.id).boxed());
            }
            (Ok(command), Some(delivery)) => delivery.submit(command).await,
            // It may be a repeat or an equal call made anew, and either guess could do harm.
            (
                Ok(
                    Command::Publish { message, lease: Some(_) }
                    | Command::Request { message, lease: Some(_), .. }
                    | Command::Step { message, .. },
                ),
                None,
            ) if message.id.is_empty() && self.has_kept_leases => {
                let problem = "message.id: needed under a lease from an earlier connection, to tell a repeat from a new message";
                Err(Error::Invalid(problem.into())).into()
            }
            (Ok(command), None) => self.bus.submit(command).await,
            (Err(error), _) => Err(error).into(),
        };
        self.calls
            .push(settle(reference, delivery.filter(|_| ends_attempt).cloned(), answer).boxed());
    }

    /// Waits for a call to be answered, and gives the line for it if the agent wants one.
    pub async fn answered(&mut self) -> Option<String> {
        let Some(Answered { line, ended, begun }) = self.calls.next().await else {
            return pending().await;
        };
        ended.into_iter().for_each(|lease| self.forget(lease));
        let begun = begun.filter(|step| self.deliveries.contains_key(&step.handler().lease()));
        self.steps.extend(begun.map(|step| (step.lease(), step)));
        line
    }

    fn forget(&mut self, lease: LeaseId) {
        if self.steps.remove(&lease).is_none() {
            self.deliveries.remove(&lease);
            self.steps.retain(|_, step| step.handler().lease() != lease);
        }
    }

    pub async fn renew_leases(&mut self) {
        for lease in self.deliveries.keys().copied().collect::<Vec<_>>() {
            self.bus.submit(Command::Extend { lease, seconds: None, progress: None }).await;
        }
    }

    pub fn calls_in_flight(&self) -> usize {
        self.calls.len()
    }

    /// Whether the agent holds no message.
    pub fn is_idle(&self) -> bool {
        self.deliveries.is_empty()
    }
}

/// Tells whoever can act on it how a call went. `ending` is the delivery that the call answers.
async fn settle(
    reference: Option<Json>,
    ending: Option<Delivery>,
    answer: PendingReply,
) -> Answered {
    let (answer, ended) = (answer.await, ending.as_ref().map(Delivery::lease));
    match (reference, &answer) {
        (Some(reference), _) => {
            // Told that its answer was refused, the agent may give another.
            let may_answer_again = answer.as_ref().is_err_and(|error| error.is_bad_input());
            Answered {
                line: Some(reply_line(&reference, &answer)),
                ended: ended.filter(|_| !may_answer_again),
                begun: None,
            }
        }
        (None, Ok(_)) => Answered { line: None, ended, begun: None },
        (None, Err(error)) => {
            if error.is_bad_input() {
                tracing::warn!(
                    "a frame from an agent was refused: {}",
                    printable(&error.to_string())
                );
            }
            if let Some(delivery) = ending {
                // Boxed, or every call would carry room for it.
                Box::pin(fail_if_refused(&delivery, error)).await;
            }
            Answered { line: None, ended, begun: None }
        }
    }
}

async fn begin(
    reference: Option<Json>,
    answer: impl Future<Output = Result<Begun>>,
    id: String,
) -> Answered {
    let (answer, begun) = match answer.await {
        Ok(Begun::Stored(result)) => (Ok(Step { id, lease: None, result: Some(result) }), None),
        Ok(Begun::Run(step)) => {
            (Ok(Step { id, lease: Some(step.lease()), result: None }), Some(step))
        }
        Err(error) => (Err(error), None),
    };
    let line = reference.map(|reference| reply_line(&reference, &answer.map(Reply::Step)));
    Answered { line, ended: None, begun }
}

pub(crate) fn reply_line(reference: &Json, answer: &Result<Reply>) -> String {
    match answer {
        Ok(result) => ToAgent::Reply { r#ref: reference, result }.line(),
        Err(error) => ToAgent::Refusal { r#ref: reference, error: error.into() }.line(),
    }
}

/// Text that a terminal shows as it is: control characters are spelled out, not obeyed.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| {
        c.is_control()
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars()
        .map(|c| if is_unsafe(c) { c.escape_debug().to_string() } else { c.to_string() })
        .collect()
}

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;

use super::{Bus, Delivery, expect_reply};
use crate::broker::Push;
use crate::message::{Command, Error, Json, LeaseId, Location, Registration, Result};

/// An agent's end of the bus. The agent is online for as long as this lives.
///
/// Dropping it is a clean shutdown: what the agent holds goes back at no attempt's cost. Most
/// programs want the [`Agent`](crate::Agent) harness, which is built on this.
pub struct Inbox {
    bus: Arc<Bus>,
    pushes: mpsc::UnboundedReceiver<Push>,
    /// Whether it is only a connection to an agent that may come back for its leases.
    is_connection: bool,
    was_replaced: bool,
}

/// What the bus sends an agent.
#[non_exhaustive]
pub enum Incoming {
    /// A message to handle.
    Delivery(Delivery),
    /// A lease was lost, so its handler may as well stop.
    Cancel {
        /// The lease.
        lease: LeaseId,
        /// `timeout`, `cancelled`, `parked` or `diverged`.
        reason: Cow<'static, str>,
    },
}

impl Bus {
    /// Brings an agent online.
    pub async fn connect(&self, registration: Registration) -> Result<Inbox> {
        let (transport, pushes) = self.transport.for_agent(&registration).await?;
        let bus = Arc::new(Self { transport, ..self.clone() });
        let inbox = Inbox {
            bus,
            pushes,
            is_connection: registration.location == Location::Remote,
            was_replaced: false,
        };
        inbox.bus.call(Command::Register(Box::new(registration))).await?;
        Ok(inbox)
    }

    pub(super) async fn report_state(&self, state: Json) -> Result<()> {
        expect_reply!(self.call(Command::Heartbeat { state: Some(state) }).await, Done)
    }
}

impl Inbox {
    /// The next thing that the bus sends, or `None` once the bus has closed or stopped.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Incoming> {
        Some(match self.pushes.recv().await? {
            Push::Deliver { lease, attempt, parcel } => {
                let mut message = parcel.open();
                self.bus
                    .interceptor
                    .iter()
                    .for_each(|interceptor| interceptor.deliver(&mut message));
                Incoming::Delivery(Delivery::new(self.bus.clone(), lease, attempt, message, None))
            }
            Push::Cancel { lease, reason } => Incoming::Cancel { lease, reason },
            Push::Replaced => {
                self.was_replaced = true;
                return None;
            }
        })
    }

    /// The next message to handle, passing over all else.
    pub async fn next_delivery(&mut self) -> Option<Delivery> {
        loop {
            if let Incoming::Delivery(delivery) = self.next().await? {
                return Some(delivery);
            }
        }
    }

    /// Once [`Inbox::next`] has ended: why, unless the bus was closed or the agent put out.
    pub async fn why_ended(&self) -> Result<()> {
        match self.bus.scopes().await {
            _ if self.was_replaced => Err(Error::Conflict(
                "another connection has registered under this agent's name".into(),
            )),
            Err(Error::Closed) | Ok(_) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// A handle that acts as this agent.
    pub fn bus(&self) -> &Bus {
        &self.bus
    }

    /// Reports the agent's state, which `status` and dead letters show.
    pub async fn report_state(&self, state: impl Into<Json>) -> Result<()> {
        self.bus.report_state(state.into()).await
    }

    /// Asks for no new deliveries for a while, an hour at most. Zero ends the pause.
    pub async fn back_off(&self, pause: Duration) -> Result<()> {
        expect_reply!(self.bus.call(Command::Backoff { seconds: pause.as_secs_f64() }).await, Done)
    }

    /// Adds a subscription, as [`Registration::subscriptions`] describes.
    pub async fn subscribe(&self, pattern: &str) -> Result<()> {
        expect_reply!(self.bus.call(Command::Subscribe { pattern: pattern.into() }).await, Done)
    }

    /// Ends a subscription.
    pub async fn unsubscribe(&self, pattern: &str) -> Result<()> {
        expect_reply!(self.bus.call(Command::Unsubscribe { pattern: pattern.into() }).await, Done)
    }

    /// Resolves once no message that this agent could take is unfinished.
    pub fn drained(&self) -> impl Future<Output = Result<()>> + use<> {
        let bus = self.bus.clone();
        async move { expect_reply!(bus.call(Command::Drained {}).await, Done) }
    }

    /// Goes offline cleanly, and waits until that is on disk.
    pub async fn leave(self) -> Result<()> {
        expect_reply!(self.bus.call(Command::Leave { crash: None }).await, Done)
    }

    /// Goes offline because the agent's process died. Each message that it held loses an attempt.
    pub async fn crashed(self, cause: impl Into<String>) -> Result<()> {
        expect_reply!(self.bus.call(Command::Leave { crash: Some(cause.into()) }).await, Done)
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        let crash = std::thread::panicking().then(|| "the agent panicked".to_owned());
        self.bus.tell(if self.is_connection {
            Command::Detach {}
        } else {
            Command::Leave { crash }
        });
    }
}

//! The harness: an agent's main loop.

mod tools;
mod until;

use std::any::Any;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::task::{AbortHandle, JoinError, JoinSet};
use tracing::Instrument;

pub use self::tools::Tool;
pub use self::until::{Finish, Until};
use crate::bus::{Bus, Delivery, Incoming};
use crate::message::{Ack, Completion, Error, Failure, LeaseId, Registration, Result};

type Handling = Pin<Box<dyn Future<Output = Result<Completion, Failure>> + Send>>;
pub(crate) type Handler = Arc<dyn Fn(Delivery) -> Handling + Send + Sync>;

/// An agent: a registration, and handlers that run concurrently up to its `max_concurrency`.
///
/// A handler's error or panic fails one attempt, never the agent. A handler whose lease is lost is
/// dropped at its next `.await`.
#[derive(Clone)]
pub struct Agent {
    registration: Registration,
    by_kind: HashMap<String, Handler>,
    otherwise: Option<Handler>,
    pub(crate) kit: Kit,
}

/// What an agent's handlers can reach through their deliveries.
#[derive(Clone, Default)]
pub(crate) struct Kit {
    /// The name that the agent runs under.
    pub name: String,
    pub tools: Vec<Tool>,
    /// What the layers above add.
    pub extension: Option<Arc<dyn Extension>>,
}

/// An ability that is built on the harness.
pub(crate) trait Extension: Any + Send + Sync {
    /// Finds what would fail every message, before the agent takes one.
    fn check(&self) -> Result<()>;
    /// What to do with a message that has no handler.
    fn handler(&self) -> Option<Handler>;
}

impl Agent {
    /// An agent with this name and, as yet, no capability or handler.
    pub fn new(agent_id: impl Into<String>) -> Self {
        Registration::new(agent_id).into()
    }

    /// Says what it does, for people and other agents.
    pub fn description(mut self, description: impl Into<String>) -> Self {
        self.registration.description = Some(description.into());
        self
    }

    /// Sets the time for one attempt, for messages that set none.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.registration.ttl_seconds = Some(timeout.as_secs_f64());
        self
    }

    /// Sets how many attempts follow the first, for messages that set none.
    pub fn retries(mut self, max_retries: u32) -> Self {
        self.registration.max_retries = Some(max_retries);
        self
    }

    /// Adds a tool, in place of any of its name, for its handlers and its model to call.
    pub fn tool(mut self, tool: Tool) -> Self {
        self.kit.tools.retain(|held| held.name != tool.name);
        self.kit.tools.push(tool);
        self
    }

    /// What it tells the bus about itself.
    pub fn registration(&self) -> &Registration {
        &self.registration
    }

    /// Adds a capability.
    pub fn capability(self, name: impl Into<String>) -> Self {
        Self { registration: self.registration.capability(name), ..self }
    }

    /// Adds a role.
    pub fn role(self, name: impl Into<String>) -> Self {
        Self { registration: self.registration.role(name), ..self }
    }

    /// Adds a subscription.
    pub fn subscribe(self, pattern: impl Into<String>) -> Self {
        Self { registration: self.registration.subscribe(pattern), ..self }
    }

    /// Sets how many handlers run at once.
    pub fn concurrency(self, max_concurrency: u32) -> Self {
        Self { registration: self.registration.concurrency(max_concurrency), ..self }
    }

    /// Keeps the handlers, under another registration.
    pub fn registered_as(self, registration: Registration) -> Self {
        Self { registration, ..self }
    }

    /// Handles every type of message that has no handler of its own.
    pub fn handle<H, F, C>(self, handler: H) -> Self
    where
        H: Fn(Delivery) -> F + Send + Sync + 'static,
        F: Future<Output = Result<C, Failure>> + Send + 'static,
        C: Into<Completion>,
    {
        Self { otherwise: Some(boxed(handler)), ..self }
    }

    /// Handles messages of one type.
    pub fn on<H, F, C>(mut self, kind: impl Into<String>, handler: H) -> Self
    where
        H: Fn(Delivery) -> F + Send + Sync + 'static,
        F: Future<Output = Result<C, Failure>> + Send + 'static,
        C: Into<Completion>,
    {
        self.by_kind.insert(kind.into(), boxed(handler));
        self
    }

    /// Finds what would fail every message, such as a model with no key. Running starts with this.
    pub fn check(&self, bus: &Bus) -> Result<()> {
        // A replay has no keys, and needs none.
        self.kit
            .extension
            .iter()
            .filter(|_| !bus.is_replay())
            .try_for_each(|extension| extension.check())
    }

    /// Works until the bus closes. Dropping the future is a clean shutdown, which costs no attempt.
    pub async fn run(self, bus: Bus) -> Result<()> {
        self.run_until(bus, Until::CLOSED).await
    }

    /// Works until the bus closes or `until` says so.
    pub async fn run_until(mut self, bus: Bus, until: Until) -> Result<()> {
        self.check(&bus)?;
        self.otherwise = self.otherwise.or_else(|| self.kit.extension.as_ref()?.handler());
        let name = bus.session_agent().unwrap_or(&self.registration.agent_id).into();
        let kit = Arc::new(Kit { name, ..std::mem::take(&mut self.kit) });
        let mut inbox = bus.connect(self.registration.clone()).await?;
        let (mut reached, mut is_stopping, mut running) =
            (pin!(until.reached(&inbox)), false, Running::default());
        while !(is_stopping && running.by_lease.is_empty()) {
            tokio::select! {
                incoming = inbox.next() => match incoming {
                    Some(Incoming::Delivery(delivery)) => {
                        delivery.equip(kit.clone());
                        running.start(self.handler_for(&delivery), delivery);
                    }
                    Some(Incoming::Cancel { lease, .. }) => running.abort(lease),
                    None => return inbox.why_ended().await,
                },
                Some(ended) = running.tasks.join_next() => running.reap(ended).await,
                () = &mut reached, if !is_stopping => is_stopping = true,
            }
        }
        inbox.leave().await
    }

    /// Runs several agents, until all have stopped or one fails. In a program that `tapebus work` or
    /// `tapebus replay` runs, only the one that they name works.
    pub async fn run_team(
        team: impl IntoIterator<Item = Self>,
        bus: Bus,
        until: Until,
    ) -> Result<()> {
        let mut team: Vec<Self> = team.into_iter().collect();
        if let Some(name) = bus.session_agent().filter(|_| team.len() > 1) {
            let names: Vec<String> =
                team.iter().map(|agent| agent.registration.agent_id.clone()).collect();
            team.retain(|agent| agent.registration.agent_id == name);
            if team.is_empty() {
                return Err(Error::Invalid(format!(
                    "this program is run as {name:?}, but its agents are {names:?}"
                )));
            }
        }
        let mut running: JoinSet<_> =
            team.into_iter().map(|agent| agent.run_until(bus.clone(), until.clone())).collect();
        while let Some(ended) = running.join_next().await {
            ended.unwrap_or(Err(Error::Closed))?;
        }
        Ok(())
    }

    fn handler_for(&self, delivery: &Delivery) -> Option<Handler> {
        self.by_kind.get(&*delivery.message().kind).or(self.otherwise.as_ref()).cloned()
    }
}

impl From<Registration> for Agent {
    fn from(registration: Registration) -> Self {
        Self { registration, by_kind: HashMap::default(), otherwise: None, kit: Kit::default() }
    }
}

/// Fails an attempt whose completion was refused, which would otherwise only time out.
pub(crate) async fn fail_if_refused(delivery: &Delivery, error: &Error) {
    if error.is_bad_input() {
        let _ = delivery
            .fail(Failure::new(format!("the bus refused the agent's answer: {error}")))
            .await;
    }
}

pub(crate) fn boxed<H, F, C>(handler: H) -> Handler
where
    H: Fn(Delivery) -> F + Send + Sync + 'static,
    F: Future<Output = Result<C, Failure>> + Send + 'static,
    C: Into<Completion>,
{
    Arc::new(move |delivery| {
        let handling = handler(delivery);
        Box::pin(async move { handling.await.map(Into::into) })
    })
}

#[derive(Default)]
struct Running {
    tasks: JoinSet<LeaseId>,
    by_lease: HashMap<LeaseId, (AbortHandle, Delivery)>,
}

impl Running {
    fn start(&mut self, handler: Option<Handler>, delivery: Delivery) {
        let task = self.tasks.spawn(attempt(handler, delivery.clone()).instrument(delivery.span()));
        self.by_lease.insert(delivery.lease(), (task, delivery));
    }

    fn abort(&mut self, lease: LeaseId) {
        self.by_lease.remove(&lease).inspect(|(task, _)| task.abort());
    }

    async fn reap(&mut self, ended: Result<LeaseId, JoinError>) {
        let error = match ended {
            Ok(lease) => return drop(self.by_lease.remove(&lease)),
            Err(error) if error.is_cancelled() => return,
            Err(error) => error,
        };
        let panicked = self.by_lease.extract_if(|_, (task, _)| task.id() == error.id()).next();
        let Some((_, (_, delivery))) = panicked else { return };
        let panic = error.into_panic();
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        let _ = delivery
            .fail(Failure::new(format!("the handler panicked: {}", text.unwrap_or("no message"))))
            .await;
    }
}

async fn attempt(handler: Option<Handler>, delivery: Delivery) -> LeaseId {
    let outcome = match handler {
        Some(handler) => {
            delivery.ack(Ack::Accepted);
            handler(delivery.clone()).await
        }
        None => Err(Failure::new(format!(
            "the agent has no handler for type {:?}",
            delivery.message().kind
        ))),
    };
    let answered = match outcome {
        Ok(completion) => delivery.complete(completion).await,
        Err(failure) => {
            tracing::Span::current()
                .record("error.type", if failure.unavailable { "unavailable" } else { "failed" });
            delivery.fail(failure).await
        }
    };
    if let Err(error) = answered {
        fail_if_refused(&delivery, &error).await;
    }
    delivery.lease()
}

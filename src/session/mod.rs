//! The session protocol: the bus's commands as JSON objects, a line each, for agents in other
//! processes. It carries commands and decides no rule.

mod child;
mod exec;
mod frame;
mod program;

use std::collections::BTreeMap;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub use child::ChildAgent;
pub use frame::Frame;
pub use program::{Program, printable};

use crate::agent::fail_if_refused;
use crate::bus::{Bus, Delivery, Incoming};
use crate::message::{Command, Json, LeaseId, Registration, Reply, Result};

/// A line for the agent, and the delivery that it carries, if any.
struct Outgoing {
    line: String,
    delivery: Option<Delivery>,
}

/// One agent's side of the protocol, whatever pipe it runs over.
struct Session {
    bus: Bus,
    /// What the agent was registered as before it said anything.
    registration: Registration,
    deliveries: BTreeMap<LeaseId, Delivery>,
    out: mpsc::UnboundedSender<Outgoing>,
    /// Each gives back the lease that it ended, if any.
    calls: JoinSet<Option<LeaseId>>,
}

impl Session {
    fn new(bus: Bus, registration: Registration, out: mpsc::UnboundedSender<Outgoing>) -> Self {
        Self { bus, registration, deliveries: BTreeMap::new(), out, calls: JoinSet::new() }
    }

    fn push(&mut self, incoming: Incoming) {
        let outgoing = match incoming {
            Incoming::Delivery(delivery) => {
                self.deliveries.insert(delivery.lease(), delivery.clone());
                Outgoing { line: frame::deliver(&delivery), delivery: Some(delivery) }
            }
            Incoming::Cancel { lease, reason } => {
                self.deliveries.remove(&lease);
                Outgoing { line: frame::cancel(lease, reason), delivery: None }
            }
        };
        let _ = self.out.send(outgoing);
    }

    /// Queues a frame's command. Its answer goes out when it comes, so calls overlap.
    async fn accept(&mut self, frame: Frame) {
        while let Some(ended) = self.calls.try_join_next() {
            ended.ok().flatten().map(|lease| self.deliveries.remove(&lease));
        }
        let Frame { reference, lease, ends_attempt, command } = frame;
        let delivery = lease.and_then(|lease| self.deliveries.get(&lease)).cloned();
        let answer = match (command.map(|command| self.adapted(command)), &delivery) {
            (Ok(command), Some(delivery)) => delivery.submit(command).await,
            (Ok(command), None) => self.bus.submit(command).await,
            (Err(error), _) => Err(error).into(),
        };
        let out = self.out.clone();
        self.calls.spawn(async move {
            let is_settled =
                report(&out, reference, delivery.filter(|_| ends_attempt), answer.await).await;
            lease.filter(|_| ends_attempt && is_settled)
        });
    }

    /// The agent's own registration adds to the one made for it, so that one program runs under
    /// any name and transport.
    fn adapted(&self, command: Command) -> Command {
        let Command::Register(own) = command else { return command };
        let given = self.registration.clone();
        Command::Register(Box::new(Registration {
            agent_id: given.agent_id,
            capabilities: [given.capabilities, own.capabilities].concat(),
            roles: [given.roles, own.roles].concat(),
            labels: own.labels.into_iter().chain(given.labels).collect(),
            description: given.description.or(own.description),
            max_concurrency: given.max_concurrency.or(own.max_concurrency),
            version: given.version.or(own.version),
            ttl_seconds: given.ttl_seconds.or(own.ttl_seconds),
            max_retries: given.max_retries.or(own.max_retries),
            location: given.location,
            ..*own
        }))
    }
}

/// Tells whoever can act on it how a call went. False if the agent may yet answer its delivery again.
async fn report(
    out: &mpsc::UnboundedSender<Outgoing>,
    reference: Option<Json>,
    ending: Option<Delivery>,
    answer: Result<Reply>,
) -> bool {
    match (reference, answer) {
        (Some(reference), answer) => {
            let _ = out.send(Outgoing { line: frame::reply(&reference, &answer), delivery: None });
            !answer.is_err_and(|error| error.is_bad_input())
        }
        (None, Ok(_)) => true,
        (None, Err(error)) => {
            tracing::warn!("a frame from the agent was refused: {}", printable(&error.to_string()));
            if let Some(delivery) = ending {
                fail_if_refused(&delivery, &error).await;
            }
            true
        }
    }
}

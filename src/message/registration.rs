use serde::{Deserialize, Serialize};

use super::LeaseId;
use super::parse::or_default;

/// What an agent tells the bus about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Registration {
    /// The agent's name. One agent of a name is online at a time.
    pub agent_id: String,
    /// What it does, for people and other agents.
    pub description: Option<String>,
    /// The capabilities whose messages it takes.
    #[serde(deserialize_with = "or_default")]
    pub capabilities: Vec<String>,
    /// The most messages it holds at once.
    pub max_concurrency: Option<u32>,
    /// Its version, which dead letters record.
    pub version: Option<String>,
    /// Time for one attempt, for messages that set none.
    pub ttl_seconds: Option<f64>,
    /// Attempts after the first, for messages that set none.
    pub max_retries: Option<u32>,
    /// The leases that a reconnecting remote agent still works on. It keeps these, and any others
    /// are delivered again.
    #[serde(deserialize_with = "or_default")]
    pub leases: Vec<LeaseId>,
    /// Where it runs. The transport knows this; an agent cannot claim it.
    #[serde(skip)]
    pub location: Location,
}

impl Registration {
    /// An agent that takes only messages addressed to it by name.
    pub fn new(agent_id: impl Into<String>) -> Self {
        Self { agent_id: agent_id.into(), ..Self::default() }
    }

    /// Adds a capability.
    pub fn capability(mut self, name: impl Into<String>) -> Self {
        self.capabilities.push(name.into());
        self
    }

    /// Sets the most messages it holds at once.
    pub fn concurrency(self, max_concurrency: u32) -> Self {
        Self { max_concurrency: Some(max_concurrency), ..self }
    }

    /// Sets its version.
    pub fn version(self, version: impl Into<String>) -> Self {
        Self { version: Some(version.into()), ..self }
    }
}

/// Where an agent runs, which decides what a crash takes with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Location {
    /// In the process that holds the bus.
    #[default]
    Embedded,
    /// In a process of its own, which ends with the one that holds the bus.
    Child,
    /// In a process that outlives the bus, and so keeps its leases across a restart.
    Remote,
}

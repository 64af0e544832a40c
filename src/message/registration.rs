use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

use super::parse::or_default;
use super::{Json, LeaseId};

/// What an agent tells the bus about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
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
    /// The roles whose messages it takes.
    #[serde(deserialize_with = "or_default")]
    pub roles: Vec<String>,
    /// Topics to subscribe to. Words are parted by dots; `*` stands for one word, and a last `>` for
    /// one or more. A subscription lasts while the agent is offline, until it unsubscribes.
    #[serde(deserialize_with = "or_default")]
    pub subscriptions: Vec<String>,
    /// What targets can require of it, such as a `runtime_pool`.
    #[serde(deserialize_with = "or_default")]
    pub labels: BTreeMap<String, String>,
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
    /// Whether this is the same process on a new connection, so that a drain stays in force.
    #[serde(deserialize_with = "or_default", skip_serializing_if = "std::ops::Not::not")]
    pub resumed: bool,
    /// Where it runs. The transport knows this; an agent cannot claim it.
    #[serde(skip)]
    pub location: Location,
    /// Whether it may do all that an admin may. Only an admin's handle can grant this.
    #[serde(rename = "admin", skip_serializing_if = "std::ops::Not::not")]
    pub is_admin: bool,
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

    /// Adds a role.
    pub fn role(mut self, name: impl Into<String>) -> Self {
        self.roles.push(name.into());
        self
    }

    /// Adds a subscription.
    pub fn subscribe(mut self, pattern: impl Into<String>) -> Self {
        self.subscriptions.push(pattern.into());
        self
    }

    /// Adds a label.
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(name.into(), value.into());
        self
    }

    /// Whether it has one of these capabilities or roles.
    pub(crate) fn holds_any(&self, names: &[String]) -> bool {
        self.capabilities.iter().chain(&self.roles).any(|held| names.contains(held))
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

/// Reads a heartbeat. It may report a `load`, but the bus counts leases itself.
pub(super) fn heartbeat_state<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Json>, D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Heartbeat {
        state: Option<Json>,
        #[serde(rename = "load")]
        _load: Option<Json>,
    }
    Heartbeat::deserialize(input).map(|heartbeat| heartbeat.state)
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

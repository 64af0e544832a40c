//! Scopes and control: the vocabulary of agents that work together.

use serde::{Deserialize, Serialize};

use super::parse::or_default;
use super::{Fault, Json, State, present};

/// Topics on which the bus itself publishes. Only admin agents may subscribe to those under `$bus`.
pub mod topic {
    /// Followed by a conversation's id: each new version of it, for those who may read it.
    pub const CONTEXT: &str = "$context.";
    /// Every control action and `control_signal`.
    pub const CONTROL: &str = "$bus.control";
    /// Every failed attempt and `error`, and each subscription that is dropped.
    pub const ERRORS: &str = "$bus.errors";
    /// Every dead letter.
    pub const DEAD: &str = "$bus.dead";
}

/// A scope bounds one task: only its members send into it and receive from it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Scope {
    /// Its id, unique in its namespace among those that are open.
    pub scope_id: String,
    /// The scope that it is nested in. Membership of the one gives none of the other.
    pub parent_id: Option<String>,
    /// Who hears of waits that time out, and may add members and close it. An agent owns what it opens.
    pub owner: Option<String>,
    /// Its members. The owner is always one.
    #[serde(default, deserialize_with = "or_default")]
    pub members: Vec<String>,
    /// The most messages that one agent gets from one other in this scope.
    pub max_round_trips: Option<u32>,
    /// The result of each message past that cap. With none, they are dead.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub default_answer: Option<Json>,
}

impl Scope {
    /// A scope with no member but its owner.
    pub fn new(scope_id: impl Into<String>) -> Self {
        Self { scope_id: scope_id.into(), ..Self::default() }
    }

    /// Nests it.
    pub fn within(self, parent_id: impl Into<String>) -> Self {
        Self { parent_id: Some(parent_id.into()), ..self }
    }

    /// Adds a member.
    pub fn member(mut self, agent_id: impl Into<String>) -> Self {
        self.members.push(agent_id.into());
        self
    }
}

/// What an admin can do to an agent, a capability, a role or a scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Control {
    /// Stops deliveries, until `Resume`. Handlers that are running go on.
    Pause,
    /// Undoes any of the others.
    Resume,
    /// Pauses, and lets one more delivery through.
    Step,
    /// Stops all deliveries but those that running handlers wait for, and returns once those handlers
    /// have ended. An agent resumes by itself when it next connects.
    Drain,
    /// An agent is disconnected and kept out, and its work goes to others. A capability's or role's
    /// work is cancelled, and more is refused. A scope is closed.
    Terminate,
}

/// How a message ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Outcome {
    /// Its id.
    pub id: String,
    /// `done`, `dead` or `cancelled`.
    pub state: State,
    /// Its result, unless the results together are past `max_completion_bytes`. Then ask for it by id.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub result: Option<Json>,
    /// Why it is dead or cancelled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Fault>,
}

use std::fmt;

use serde::{Deserialize, Serialize};

/// Who should receive a message.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = r#"a target such as {"type":"capability","name":"search"}"#
)]
pub struct Target {
    /// How `name` is resolved.
    #[serde(rename = "type")]
    pub kind: TargetKind,
    /// The agent's or capability's name.
    pub name: String,
}

/// How a target's name is resolved.
// The order of variants is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TargetKind {
    /// The agent with this id.
    Agent,
    /// The least loaded agent that offers this capability.
    Capability,
}

impl Target {
    /// The agent with this id.
    pub fn agent(name: impl Into<String>) -> Self {
        Self { kind: TargetKind::Agent, name: name.into() }
    }

    /// The least loaded agent that offers this capability.
    pub fn capability(name: impl Into<String>) -> Self {
        Self { kind: TargetKind::Capability, name: name.into() }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.serialize(&mut *f)?;
        write!(f, " {}", self.name)
    }
}

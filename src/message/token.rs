use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::parse::or_default;
use super::{Error, Key, Result};

/// What an access token lets its holder be.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Grant {
    /// The agent that it acts as. With none it is an admin's, for the whole bus.
    pub agent_id: Option<String>,
    /// The capabilities that the agent may claim.
    #[serde(deserialize_with = "or_default")]
    pub capabilities: Vec<String>,
    /// The roles that it may claim.
    #[serde(deserialize_with = "or_default")]
    pub roles: Vec<String>,
    /// What it is for, in words.
    pub note: Option<String>,
}

impl Grant {
    /// All that whoever can open the directory may do.
    pub fn admin() -> Self {
        Self::default()
    }

    /// One agent, which may as yet claim nothing but its name.
    pub fn agent(agent_id: impl Into<String>) -> Self {
        Self { agent_id: Some(agent_id.into()), ..Self::default() }
    }

    /// Lets it claim a capability.
    pub fn capability(mut self, name: impl Into<String>) -> Self {
        self.capabilities.push(name.into());
        self
    }

    /// Lets it claim a role.
    pub fn role(mut self, name: impl Into<String>) -> Self {
        self.roles.push(name.into());
        self
    }
}

/// An access token. The bus keeps only a hash of its secret.
// It is stored as JSON, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Token {
    /// Names it, for revoking.
    pub id: String,
    /// The namespace that it acts in.
    pub namespace: String,
    /// What it allows.
    pub grant: Grant,
    /// When it was made.
    #[cfg_attr(feature = "server", schemars(with = "String"))]
    pub created_at: Timestamp,
    /// The secret. It is given once, when the token is made.
    #[serde(rename = "token", skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

impl Token {
    pub(crate) fn secret() -> Result<String> {
        let mut random = [[0; 16]; 2];
        getrandom::fill(random.as_flattened_mut()).map_err(|error| {
            Error::io("get random bytes", std::io::Error::other(error.to_string()))
        })?;
        Ok(format!("tpb_{}", random.map(|half| Key(half).to_hex()).concat()))
    }

    /// Secrets are long and random, so a fast hash is enough.
    pub(crate) fn hash(secret: &str) -> Key {
        Key::of(&["token", secret])
    }
}

/// The token that a caller presented.
#[derive(Clone, Debug)]
pub(crate) struct Credential {
    pub hash: Key,
    pub grant: Grant,
}

use serde::{Deserialize, Serialize};

use super::Guard;
use crate::message::{Key, Name, Seq, TargetKind, Time};

/// A small piece of durable state. A later fact with the same key replaces it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Fact {
    Agent(AgentRecord),
    /// Messages from `since` on were published after the cancellation began.
    Cancelling {
        what: Cancellation,
        since: Seq,
    },
    Scope(ScopeRecord),
    /// Something that belongs to a scope, and goes when it closes.
    InScope(Key, Belonging),
    /// How many messages an agent has had from one sender, in a scope that caps them.
    Trips {
        scope: Key,
        from: Key,
        to: Name,
        count: u32,
    },
    Subscription {
        namespace: Name,
        agent: Name,
        pattern: Name,
    },
    Hold(Addressee, HoldMode),
    ContextGuard(Key, Guard),
    /// An artifact's name, and the blob that it has now.
    Artifact {
        name: Key,
        blob: Key,
    },
    Blob(Blob),
    /// Keeps a stranger from opening a scope of the same name, and so reading what was said in it.
    ClosedScope {
        key: Key,
        owner: Option<Name>,
        at: Time,
    },
    /// An access token, by the hash of its secret, with its [`Token`](crate::Token) as JSON.
    Token(Key, String),
    /// A blob, and a message whose result refers to it.
    Returned(Key, Seq),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum FactKey {
    Agent { namespace: Name, name: Name },
    Cancelling(Cancellation),
    Scope(Key),
    InScope(Key, Belonging),
    Trips { scope: Key, from: Key, to: Name },
    Subscription { namespace: Name, agent: Name, pattern: Name },
    Hold(Addressee),
    ContextGuard(Key),
    Artifact(Key),
    Blob(Key),
    ClosedScope(Key),
    Token(Key),
    Returned(Key, Seq),
}

impl Fact {
    pub fn key(&self) -> FactKey {
        match self {
            Self::Agent(agent) => {
                FactKey::Agent { namespace: agent.namespace.clone(), name: agent.name.clone() }
            }
            Self::Cancelling { what, .. } => FactKey::Cancelling(*what),
            Self::Scope(scope) => FactKey::Scope(scope.key),
            Self::InScope(scope, belonging) => FactKey::InScope(*scope, belonging.clone()),
            Self::Trips { scope, from, to, .. } => {
                FactKey::Trips { scope: *scope, from: *from, to: to.clone() }
            }
            Self::Subscription { namespace, agent, pattern } => FactKey::Subscription {
                namespace: namespace.clone(),
                agent: agent.clone(),
                pattern: pattern.clone(),
            },
            Self::Hold(addressee, _) => FactKey::Hold(addressee.clone()),
            Self::ContextGuard(conversation, _) => FactKey::ContextGuard(*conversation),
            Self::Artifact { name, .. } => FactKey::Artifact(*name),
            Self::Blob(blob) => FactKey::Blob(blob.key),
            Self::ClosedScope { key, .. } => FactKey::ClosedScope(*key),
            Self::Token(hash, _) => FactKey::Token(*hash),
            Self::Returned(blob, by) => FactKey::Returned(*blob, *by),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AgentRecord {
    pub namespace: Name,
    pub name: Name,
    /// Its registration, as JSON.
    pub registration: String,
    pub is_remote: bool,
    pub is_admin: bool,
    pub is_online: bool,
    /// When it came or went.
    pub since: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Cancellation {
    /// The message `top`, whose oldest ancestor is `root`, and its descendants.
    Tree {
        root: Seq,
        top: Seq,
    },
    Trace(Key),
    Scope(Key),
    /// All for the addressee with this key, or only the copies that it was sent as a subscriber.
    Addressee {
        key: Key,
        only_copies: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ScopeRecord {
    pub key: Key,
    pub namespace: Name,
    pub id: String,
    pub parent: Option<Key>,
    pub owner: Option<Name>,
    pub max_round_trips: Option<u32>,
    /// JSON.
    pub default_answer: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Belonging {
    Member(Name),
    Subscope(Key),
    Artifact(Key),
}

/// A target's name, with no conditions: what agents answer to, and what an admin acts on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Addressee {
    pub namespace: Name,
    pub kind: TargetKind,
    pub name: Name,
}

impl Addressee {
    pub fn key(&self) -> Key {
        Key::of(&[&self.namespace, &self.kind.to_string(), &self.name])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum HoldMode {
    Paused,
    Draining,
    Terminated,
}

/// One content of an artifact, as the chunks that make it up. Equal chunks are stored once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub key: Key,
    pub name: Key,
    pub bytes: u64,
    pub chunks: Vec<Key>,
    pub guard: Guard,
    pub written: Time,
}

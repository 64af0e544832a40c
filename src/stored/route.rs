use serde::{Deserialize, Serialize};

use super::Addressee;
use crate::message::{Key, Name, Target};

/// What decides who may take a message, and who may read it. Messages share these.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Route {
    /// The namespace that the message belongs to. Across a bridge, its target is in another.
    pub namespace: Name,
    pub target: Target,
    pub guard: Guard,
}

/// Who may have something, within its namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Guard(pub Vec<Rule>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Rule {
    /// Who sent or wrote it, and so may always read it.
    Author(Key),
    /// Only this scope's members.
    Scope(Key),
    /// Only agents with one of these capabilities or roles.
    Access(Vec<String>),
    /// As `Access`, but for reading alone: any agent may be given it to handle.
    Private(Vec<String>),
    /// Only admins.
    Admin,
}

impl Guard {
    pub fn author(&self) -> Option<Key> {
        self.0.iter().find_map(|rule| if let Rule::Author(key) = rule { Some(*key) } else { None })
    }

    pub fn scope(&self) -> Option<Key> {
        self.0.iter().find_map(|rule| if let Rule::Scope(key) = rule { Some(*key) } else { None })
    }

    /// The capabilities and roles that reading is restricted to, if it is.
    pub fn readers(&self) -> Option<&Vec<String>> {
        self.0.iter().find_map(|rule| {
            if let Rule::Access(names) | Rule::Private(names) = rule { Some(names) } else { None }
        })
    }
}

impl Route {
    /// The namespace of the agents that may take it.
    pub fn destination(&self) -> &str {
        self.target.namespace.as_deref().unwrap_or(&self.namespace)
    }

    pub fn addressee(&self) -> Addressee {
        self.addressee_of(&self.target)
    }

    /// For its target, or one in its list.
    pub fn addressee_of(&self, target: &Target) -> Addressee {
        let namespace =
            target.namespace.as_deref().map_or_else(|| self.namespace.clone(), Name::from);
        Addressee { namespace, kind: target.kind, name: target.name.as_str().into() }
    }
}

use std::collections::BTreeMap;
use std::fmt;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::parse::or_default;

/// Who should receive a message. In JSON it is `{"type", "name"}`, or a list of those.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
#[non_exhaustive]
pub struct Target {
    /// How `name` is resolved.
    #[serde(rename = "type")]
    pub kind: TargetKind,
    /// The name. A list has none.
    pub name: String,
    /// Labels that the receiver must have.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Another namespace, which a bridge must lead to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// A list's targets.
    #[serde(skip)]
    pub members: Vec<Target>,
}

/// How a target's name is resolved.
// The order of variants is part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TargetKind {
    /// The agent with this id.
    Agent,
    /// The least loaded agent that offers this capability.
    Capability,
    /// The least loaded agent with this role. In a scope, one is recruited if no member has it.
    Role,
    /// Every subscriber, each with a child message of its own.
    Topic,
    /// Every member of this scope but the sender, likewise.
    Scope,
    /// Each of several targets, likewise. The result is the list of their outcomes.
    List,
}

impl TargetKind {
    /// Whether each receiver gets a child message.
    pub(crate) fn fans_out(self) -> bool {
        matches!(self, Self::Topic | Self::Scope | Self::List)
    }
}

impl Target {
    /// A target of any kind but a list.
    pub fn new(kind: TargetKind, name: impl Into<String>) -> Self {
        Self {
            kind,
            name: name.into(),
            labels: BTreeMap::new(),
            namespace: None,
            members: Vec::new(),
        }
    }

    /// See [`TargetKind::Agent`].
    pub fn agent(name: impl Into<String>) -> Self {
        Self::new(TargetKind::Agent, name)
    }

    /// See [`TargetKind::Capability`].
    pub fn capability(name: impl Into<String>) -> Self {
        Self::new(TargetKind::Capability, name)
    }

    /// See [`TargetKind::Role`].
    pub fn role(name: impl Into<String>) -> Self {
        Self::new(TargetKind::Role, name)
    }

    /// See [`TargetKind::Topic`].
    pub fn topic(name: impl Into<String>) -> Self {
        Self::new(TargetKind::Topic, name)
    }

    /// See [`TargetKind::Scope`].
    pub fn scope(name: impl Into<String>) -> Self {
        Self::new(TargetKind::Scope, name)
    }

    /// See [`TargetKind::List`].
    pub fn list(members: impl IntoIterator<Item = Self>) -> Self {
        Self { members: members.into_iter().collect(), ..Self::new(TargetKind::List, "") }
    }

    /// Requires a label of the receiver.
    pub fn with_label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(name.into(), value.into());
        self
    }

    /// Sends across a bridge.
    pub fn in_namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// A list's targets, or else this one.
    pub(crate) fn each(&self) -> &[Self] {
        if self.kind == TargetKind::List { &self.members } else { std::slice::from_ref(self) }
    }

    pub(crate) fn each_mut(&mut self) -> &mut [Self] {
        if self.kind == TargetKind::List { &mut self.members } else { std::slice::from_mut(self) }
    }
}

/// The stored form is every field in turn; the JSON form is what people write.
impl Serialize for Target {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.kind {
            _ if !out.is_human_readable() => {
                (self.kind, &self.name, &self.labels, &self.namespace, &self.members).serialize(out)
            }
            TargetKind::List => self.members.serialize(out),
            _ => Self::serialize(self, out),
        }
    }
}

impl<'de> Deserialize<'de> for Target {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        if input.is_human_readable() {
            return input.deserialize_any(OneOrList);
        }
        let (kind, name, labels, namespace, members) = Deserialize::deserialize(input)?;
        Ok(Self { kind, name, labels, namespace, members })
    }
}

struct OneOrList;

impl<'de> Visitor<'de> for OneOrList {
    type Value = Target;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a target such as {"type":"capability","name":"search"}, or a list of them"#)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Target, A::Error> {
        Target::deserialize(MapAccessDeserializer::new(map))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Target, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list)).map(Target::list)
    }
}

impl fmt::Display for TargetKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.each().iter().enumerate().try_for_each(|(place, target)| {
            write!(f, "{}{} {}", if place == 0 { "" } else { ", " }, target.kind, target.name)?;
            target.labels.iter().try_for_each(|(name, value)| write!(f, " with {name}={value}"))?;
            target.namespace.iter().try_for_each(|namespace| write!(f, " in {namespace}"))
        })
    }
}

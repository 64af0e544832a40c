//! Artifacts: large content that messages point at, and that travels in pieces.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::parse::one_or_many;
use super::{Error, Result};

/// Points at an artifact. In JSON, the reference alone will do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
#[non_exhaustive]
pub struct Attachment {
    /// `store://artifacts/NAME`.
    #[serde(rename = "ref")]
    pub reference: String,
    /// The content that the name had when the message was published. The bus sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// That content's size.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
}

impl Attachment {
    /// What every reference starts with.
    pub const PREFIX: &str = "store://artifacts/";

    /// Points at the artifact with this name, or this reference.
    pub fn new(name: &str) -> Self {
        Self::at(format!("{}{}", Self::PREFIX, name.strip_prefix(Self::PREFIX).unwrap_or(name)))
    }

    fn at(reference: String) -> Self {
        Self { reference, version: None, bytes: None }
    }

    pub(crate) fn name(&self) -> Result<&str> {
        let name = self.reference.strip_prefix(Self::PREFIX);
        name.ok_or_else(|| {
            Error::Invalid(format!("an artifact's reference starts with {}", Self::PREFIX))
        })
    }
}

impl Serialize for Attachment {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, out)
    }
}

impl<'de> Deserialize<'de> for Attachment {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(input)? {
            serde_json::Value::String(reference) => Ok(Self::at(reference)),
            object => Self::deserialize(object).map_err(de::Error::custom),
        }
    }
}

/// A name for content that has been uploaded, and who may read it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Artifact {
    /// The name. It is a key, never a file path.
    pub name: String,
    /// If any are given, only its writer and agents with one of these capabilities or roles read it.
    #[serde(default, deserialize_with = "one_or_many")]
    pub access_scope: Vec<String>,
    /// A scope whose members alone read it, and whose closing frees the name.
    pub scope_id: Option<String>,
}

impl<T: Into<String>> From<T> for Artifact {
    fn from(name: T) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// One piece of an artifact.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Part {
    /// The artifact, pinned to the content that this is a piece of.
    pub artifact: Attachment,
    /// How many pieces that has.
    pub parts: u64,
    /// The bytes.
    pub data: Data,
}

/// Bytes. In JSON they are Base64.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Data(pub Vec<u8>);

impl Data {
    /// The most that one piece of an artifact holds.
    pub const PART_BYTES: usize = 1 << 20;
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(input)?).map(Self).map_err(de::Error::custom)
    }
}

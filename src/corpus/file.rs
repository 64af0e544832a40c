//! The form of a corpus file, which its reader and its writer share.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::message::{Attachment, Data, Json, present};

pub(super) const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub tapebus_corpus: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ContextWrapper {
    pub context: ContextFields,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ContextFields {
    pub conversation_id: String,
    pub snapshot_version: u64,
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub state: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub append: Option<Json>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ArtifactFields {
    pub artifact: Attachment,
    pub parts: u64,
    /// Text stays readable, and open to redaction.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base64: Option<Data>,
}

pub(crate) fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "zst")
}

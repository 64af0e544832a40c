use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

use super::Turn;
use crate::agent::Tool;
use crate::bus::Delivery;
use crate::message::{Failure, Json, Usage};

/// A chat model. [`Models`](super::Models) has those of the common providers, and takes your own.
pub trait Model: Send + Sync {
    /// Answers one request, showing its text to `watchers` as it comes, if there are any.
    ///
    /// An outage is [`Failure::unavailable`], and what asking again would not mend is
    /// [`Failure::permanent`].
    fn chat<'a>(
        &'a self,
        request: &'a ModelRequest,
        watchers: Option<Watchers<'a>>,
    ) -> BoxFuture<'a, Result<ModelReply, Failure>>;
}

/// Whoever watches the message that is being handled.
#[derive(Clone, Copy)]
pub struct Watchers<'a>(pub(super) &'a Delivery);

impl Watchers<'_> {
    /// Shows the next piece of text.
    pub async fn show(self, text: String) {
        self.0.stream(text).await;
    }
}

/// What a model is asked. It is the payload of a `model_call`.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct ModelRequest {
    /// The name that the model was asked for by.
    pub model: String,
    /// The chat so far, after any system prompt.
    pub messages: Vec<Turn>,
    /// The tools that it may call.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<Tool>,
    /// A JSON Schema that its final text must follow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Json>,
    /// How freely it samples.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// The most tokens that it may write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u32>,
}

/// What a model answered. It is the result of a `model_call`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelReply {
    /// Its turn.
    pub message: Turn,
    /// The provider's name for the model that answered.
    #[serde(default)]
    pub model: String,
    /// Whether it stopped at a limit on tokens.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// What it cost.
    #[serde(default)]
    pub usage: Usage,
}

impl From<Turn> for ModelReply {
    fn from(message: Turn) -> Self {
        Self { message, model: String::new(), truncated: false, usage: Usage::default() }
    }
}

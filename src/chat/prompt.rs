//! What a handler asks of a model, and which replies will do.

use std::sync::Arc;

use serde::Deserialize;

use super::turn::as_text;
use super::{ModelReply, Turn};
use crate::message::{Json, quotable};

type Check = Arc<dyn Fn(&str) -> Result<(), String> + Send + Sync>;

/// What to ask a model. Whatever is not set here is the agent's own.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompt {
    pub(super) messages: Vec<Turn>,
    pub(super) model: Option<String>,
    pub(super) system: Option<String>,
    pub(super) tools: Option<Vec<String>>,
    pub(super) output_schema: Option<Json>,
    pub(super) temperature: Option<f64>,
    pub(super) max_tokens: Option<u32>,
    pub(super) max_rounds: u32,
    pub(super) stream: bool,
    #[serde(skip)]
    pub(super) check: Option<Check>,
}

impl Default for Prompt {
    fn default() -> Self {
        Self {
            messages: Vec::new(),
            model: None,
            system: None,
            tools: None,
            output_schema: None,
            temperature: None,
            max_tokens: None,
            max_rounds: 25,
            stream: true,
            check: None,
        }
    }
}

impl From<Vec<Turn>> for Prompt {
    fn from(messages: Vec<Turn>) -> Self {
        Self { messages, ..Self::default() }
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        vec![Turn::user(text)].into()
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl Prompt {
    /// Asks another model.
    pub fn model(self, name: impl Into<String>) -> Self {
        Self { model: Some(name.into()), ..self }
    }

    /// Gives another system prompt. An empty one is none.
    pub fn system(self, text: impl Into<String>) -> Self {
        Self { system: Some(text.into()), ..self }
    }

    /// Offers only these of the agent's tools.
    pub fn tools<'a>(self, names: impl IntoIterator<Item = &'a str>) -> Self {
        Self { tools: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Sets how freely the model samples.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Limits each reply. Text that is cut off here is an answer, marked as truncated; text that is
    /// cut off at any other limit is invalid output.
    pub fn max_tokens(self, max_tokens: u32) -> Self {
        Self { max_tokens: Some(max_tokens), ..self }
    }

    /// Sets how often the model is asked before it must have stopped calling tools. The default is 25.
    pub fn max_rounds(self, max_rounds: u32) -> Self {
        Self { max_rounds, ..self }
    }

    /// Whether text goes to watchers as it comes. The default is that it does.
    pub fn stream(self, stream: bool) -> Self {
        Self { stream, ..self }
    }

    /// Has a final text that `check` finds fault with count as invalid output, which is not stored
    /// as a result. So the model is asked again if the message is redriven.
    pub fn checked_by(
        self,
        check: impl Fn(&str) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        Self { check: Some(Arc::new(check)), ..self }
    }

    pub(super) fn find_fault(&self, reply: &ModelReply) -> Result<(), String> {
        let Turn { content, tool_calls, .. } = &reply.message;
        if reply.truncated && (self.max_tokens.is_none() || !tool_calls.is_empty()) {
            return Err("it stopped at its limit on tokens".into());
        }
        if let Some(call) = tool_calls.iter().find(|call| !call.arguments.is_object()) {
            let arguments = as_text(&call.arguments);
            let excerpt = quotable(&arguments);
            return Err(format!("the arguments for {} are no JSON object: {excerpt}", call.name));
        }
        match &self.check {
            Some(check) if tool_calls.is_empty() => check(content),
            _ => Ok(()),
        }
    }
}

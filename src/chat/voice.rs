//! An agent's own model, system prompt and registry.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use super::Models;
use super::registry::DEFAULT;
use super::turn::as_text;
use crate::agent::{Agent, Extension, Handler, Kit, boxed};
use crate::bus::Delivery;
use crate::message::{Json, Result};

/// What an agent declares of its model.
#[derive(Clone, Default)]
pub(super) struct Voice {
    pub model: Option<String>,
    pub system: Option<String>,
    models: Option<Models>,
}

impl Voice {
    pub fn models(&self) -> Result<&Models> {
        static FROM_ENV: OnceLock<Result<Models>> = OnceLock::new();
        self.models.as_ref().map_or_else(
            || FROM_ENV.get_or_init(Models::from_env).as_ref().map_err(Clone::clone),
            Ok,
        )
    }

    pub fn of(kit: &Kit) -> Option<&Self> {
        (&**kit.extension.as_ref()? as &dyn Any).downcast_ref()
    }
}

impl Extension for Voice {
    fn check(&self) -> Result<()> {
        self.models()?.get(self.model.as_deref().unwrap_or(DEFAULT)).map(drop)
    }

    fn handler(&self) -> Option<Handler> {
        Some(boxed(async |task: Delivery| {
            Ok(Json::of(&task.chat(as_text(&task.message().payload)).await?.text))
        }))
    }
}

impl Agent {
    /// Sets its model: `PROVIDER/MODEL`, or a name from its [`Models`]. With no handler of its own,
    /// it then puts each payload to the model, and gives the text of the answer as its result.
    pub fn model(self, name: impl Into<String>) -> Self {
        self.with_voice(|voice| voice.model = Some(name.into()))
    }

    /// Sets its system prompt.
    pub fn system(self, text: impl Into<String>) -> Self {
        self.with_voice(|voice| voice.system = Some(text.into()))
    }

    /// Gives it a registry, in place of [`Models::from_env`].
    pub fn models(self, models: Models) -> Self {
        self.with_voice(|voice| voice.models = Some(models))
    }

    fn with_voice(mut self, change: impl FnOnce(&mut Voice)) -> Self {
        let mut voice = Voice::of(&self.kit).cloned().unwrap_or_default();
        change(&mut voice);
        self.kit.extension = Some(Arc::new(voice));
        self
    }
}

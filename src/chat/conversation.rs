//! A handler's chat with its model: the tool loop, with each call a durable step.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::registry::DEFAULT;
use super::turn::as_text;
use super::{ModelReply, ModelRequest, Models, Role, ToolCall, Turn, Usage, Watchers};
use crate::agent::{Agent, Extension, Handler, Kit, Tool, boxed};
use crate::bus::Delivery;
use crate::message::{Error, Failure, Json, Message, Result, from_json, kind};

/// The target of every `model_call`. Which model was asked for is in its payload.
const TARGET: &str = "model";

type Check = Arc<dyn Fn(&str) -> Result<(), String> + Send + Sync>;

/// What to ask a model. Whatever is not set here is the agent's own.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompt {
    messages: Vec<Turn>,
    model: Option<String>,
    system: Option<String>,
    tools: Option<Vec<String>>,
    output_schema: Option<Json>,
    temperature: Option<f64>,
    max_tokens: Option<u32>,
    max_rounds: u32,
    stream: bool,
    #[serde(skip)]
    check: Option<Check>,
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

    fn find_fault(&self, reply: &ModelReply) -> Result<(), String> {
        let Turn { content, tool_calls, .. } = &reply.message;
        if reply.truncated && (self.max_tokens.is_none() || !tool_calls.is_empty()) {
            return Err("it stopped at its limit on tokens".into());
        }
        if let Some(call) = tool_calls.iter().find(|call| !call.arguments.is_object()) {
            let excerpt: String = as_text(&call.arguments).chars().take(200).collect();
            return Err(format!("the arguments for {} are no JSON object: {excerpt}", call.name));
        }
        match &self.check {
            Some(check) if tool_calls.is_empty() => check(content),
            _ => Ok(()),
        }
    }
}

/// How a chat ended.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// The model's last reply.
    pub text: String,
    /// Whether that stopped at [`Prompt::max_tokens`].
    pub truncated: bool,
    /// All that the model and the tools added to the chat.
    pub turns: Vec<Turn>,
    /// What all of it cost.
    pub usage: Usage,
}

/// What an agent declares of its model.
#[derive(Clone, Default)]
struct Voice {
    model: Option<String>,
    system: Option<String>,
    models: Option<Models>,
}

impl Voice {
    fn models(&self) -> Result<&Models> {
        static FROM_ENV: OnceLock<Result<Models>> = OnceLock::new();
        self.models.as_ref().map_or_else(
            || FROM_ENV.get_or_init(Models::from_env).as_ref().map_err(Clone::clone),
            Ok,
        )
    }

    fn of(kit: &Kit) -> Option<&Self> {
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

impl Delivery {
    /// Asks the agent's model, and runs the tools that it calls, until it answers in words.
    ///
    /// A tool's permanent failure, such as arguments that do not fit, is told to the model as that
    /// call's result. Any other failure ends the chat.
    pub async fn chat(&self, prompt: impl Into<Prompt>) -> Result<Answer, Failure> {
        let prompt = prompt.into();
        let (mut request, mut answer) = (self.request_for(&prompt)?, Answer::default());
        let given = request.messages.len();
        for _ in 0..prompt.max_rounds {
            let reply = self.ask(model_call(&request), &request, &prompt).await?;
            answer.usage += reply.usage;
            let (text, calls) = (reply.message.content.clone(), reply.message.tool_calls.clone());
            request.messages.push(reply.message);
            if calls.is_empty() {
                return Ok(Answer {
                    text,
                    truncated: reply.truncated,
                    turns: request.messages.split_off(given),
                    ..answer
                });
            }
            // All run to their end even if one fails, so that none has to run again.
            let results =
                join_all(calls.iter().map(|call| self.run_tool(&request.tools, call))).await;
            for (call, result) in calls.iter().zip(results) {
                request.messages.push(Turn::result(call, &result?));
            }
        }
        Err(Failure::permanent(format_args!(
            "the model still calls tools after {} rounds (max_rounds)",
            prompt.max_rounds
        )))
    }

    /// As [`Delivery::chat`], with the model told to answer in JSON that fits `T`.
    pub async fn chat_as<T: DeserializeOwned + schemars::JsonSchema>(
        &self,
        prompt: impl Into<Prompt>,
    ) -> Result<T, Failure> {
        let prompt = Prompt { output_schema: Some(Tool::schema_of::<T>()), ..prompt.into() };
        let fits: fn(&str) -> Result<(), String> =
            |text| from_json::<T>(text).map(drop).map_err(|error| error.to_string());
        let text = self.chat(prompt.checked_by(fits)).await?.text;
        from_json(&text)
            .map_err(|error| Failure::permanent(format_args!("invalid output: {error}")))
    }

    pub(super) fn request_for(&self, prompt: &Prompt) -> Result<ModelRequest, Failure> {
        let voice = self.kit().and_then(Voice::of);
        let system = prompt.system.as_ref().or(voice.and_then(|voice| voice.system.as_ref()));
        let system =
            system.filter(|text| !text.is_empty()).map(|text| Turn::new(Role::System, text));
        let named = |name: &String| {
            let tool = self.tools().iter().find(|tool| tool.name == *name).cloned();
            tool.ok_or_else(|| Failure::permanent(format_args!("the agent has no tool {name:?}")))
        };
        let model = prompt.model.as_deref().or(voice.and_then(|voice| voice.model.as_deref()));
        Ok(ModelRequest {
            model: model.unwrap_or(DEFAULT).into(),
            messages: system.into_iter().chain(prompt.messages.iter().cloned()).collect(),
            tools: prompt.tools.as_ref().map_or_else(
                || Ok(self.tools().to_vec()),
                |names| names.iter().map(named).collect(),
            )?,
            output_schema: prompt.output_schema.clone(),
            temperature: prompt.temperature,
            max_tokens: prompt.max_tokens,
        })
    }

    /// One call of the model, recorded as `call`.
    pub(super) async fn ask(
        &self,
        call: Message,
        request: &ModelRequest,
        prompt: &Prompt,
    ) -> Result<ModelReply, Failure> {
        let work = async |step: Delivery| {
            let voice = self.kit().and_then(Voice::of).cloned().unwrap_or_default();
            let model = voice
                .models()
                .and_then(|models| models.get(&request.model))
                .map_err(Failure::permanent)?;
            let reply = model.chat(request, prompt.stream.then_some(Watchers(&step))).await?;
            prompt.find_fault(&reply).map_err(|fault| {
                Failure::permanent(format_args!("invalid output from the model: {fault}"))
            })?;
            Ok(reply)
        };
        self.step_as(call, work).await
    }

    async fn run_tool(&self, offered: &[Tool], call: &ToolCall) -> Result<Json, Failure> {
        let complaint = |problem: String| Json::object([("error", Json::of(&problem))]);
        let Some(tool) = offered.iter().find(|tool| tool.name == call.name) else {
            return Ok(complaint(format!("there is no tool {:?}", call.name)));
        };
        let Some(work) = &tool.work else {
            return match self.request(tool.call_with(call.arguments.clone())).await {
                Err(Error::Failed(fault)) if fault.code == "failed" => Ok(complaint(fault.message)),
                answered => Ok(answered?),
            };
        };
        // The complaint is the step's result, so that a retry tells the model the same.
        let told = async |step| match work(step).await {
            Err(failure) if !failure.retry && !failure.is_after_effect => {
                Ok(complaint(failure.error))
            }
            outcome => Ok(outcome?.result),
        };
        self.step_as(tool.call_with(call.arguments.clone()), told).await
    }
}

pub(super) fn model_call(request: &ModelRequest) -> Message {
    Message::to(TARGET, Json::of(request)).with_kind(kind::MODEL_CALL)
}

//! A handler's chat with its model: the tool loop, with each call a durable step.

use futures_util::future::join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::registry::DEFAULT;
use super::voice::Voice;
use super::{ModelReply, ModelRequest, Prompt, Role, ToolCall, Turn, Watchers};
use crate::agent::Tool;
use crate::bus::Delivery;
use crate::message::{Error, Failure, Json, Message, Result, Usage, from_json, kind};

/// The target of every `model_call`. Which model was asked for is in its payload.
const TARGET: &str = "model";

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

//! Models behind OpenAI-compatible servers and Anthropic's, and what their errors mean for a retry.

use std::error::Error as _;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use genai::adapter::AdapterKind;
use genai::chat::{
    self, ChatMessage, ChatOptions, ChatRequest, ChatStreamEvent, ContentPart, MessageContent,
    StopReason,
};
use genai::resolver::{AuthData, Endpoint};
use genai::{ModelIden, ServiceTarget, webc};

use serde_json::Value;

use super::{Model, ModelReply, ModelRequest, Role, ToolCall, Turn, Watchers};
use crate::message::{Error, Failure, Json, Result, Usage};

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// How much of a server's complaint an error quotes.
const QUOTED_CHARS: usize = 1000;
/// The kinds of error that a provider sends within a stream in place of a 429 or a 5xx.
const OUTAGES: [&str; 5] =
    ["overloaded_error", "rate_limit_error", "api_error", "server_error", "unavailable_error"];

pub(super) struct Provider {
    pub client: genai::Client,
    pub protocol: AdapterKind,
    pub model: String,
    /// With a `/` at its end.
    pub url: String,
    pub key: Option<String>,
    pub streams: bool,
    pub max_tokens: Option<u32>,
}

/// A client that keeps its connections, for all models to share.
pub(super) fn client() -> Result<genai::Client> {
    // It fails if the program has chosen its own, which then serves.
    let _ = crate::client::cryptography().install_default();
    let failed = |cause: String| Error::io("make an HTTP client", std::io::Error::other(cause));
    // A redirect would carry the key to wherever it pointed.
    let http = reqwest::Client::builder()
        .connect_timeout(CONNECT_TIME)
        .redirect(reqwest::redirect::Policy::none());
    let http = http.build().map_err(|error| failed(Failure::from(error).error))?;
    genai::Client::builder().with_reqwest(http).build().map_err(|error| failed(error.to_string()))
}

impl Model for Provider {
    fn chat<'a>(
        &'a self,
        request: &'a ModelRequest,
        watchers: Option<Watchers<'a>>,
    ) -> BoxFuture<'a, Result<ModelReply, Failure>> {
        self.ask(request, watchers.filter(|_| self.streams))
            .map(|reply| reply.map_err(|failure| self.worded(failure)))
            .boxed()
    }
}

impl Provider {
    async fn ask(
        &self,
        request: &ModelRequest,
        watchers: Option<Watchers<'_>>,
    ) -> Result<ModelReply, Failure> {
        let target = ServiceTarget {
            endpoint: Endpoint::from_owned(&*self.url),
            // Servers that want no key still want the header to be well formed.
            auth: AuthData::from_single(self.key.as_deref().unwrap_or("none")),
            model: ModelIden::new(self.protocol, &self.model),
        };
        let (chat, options) = self.translate(request)?;
        let Some(watchers) = watchers else {
            let whole = self
                .client
                .exec_chat(target, chat, Some(&options))
                .await
                .map_err(|error| judge(&error))?;
            return self.reply(whole.content, whole.stop_reason, whole.usage);
        };
        let mut stream = self
            .client
            .exec_chat_stream(target, chat, Some(&options))
            .await
            .map_err(|error| judge(&error))?
            .stream;
        while let Some(event) = stream.next().await {
            match event.map_err(|error| judge(&error))? {
                ChatStreamEvent::Chunk(chunk) => watchers.show(chunk.content).await,
                // Only now are the tool calls whole.
                ChatStreamEvent::End(end) => {
                    return self.reply(
                        end.captured_content.unwrap_or_default(),
                        end.captured_stop_reason,
                        end.captured_usage.unwrap_or_default(),
                    );
                }
                _ => {}
            }
        }
        Err(cut_short("the stream ended early"))
    }

    fn translate(&self, request: &ModelRequest) -> Result<(ChatRequest, ChatOptions), Failure> {
        let mut chat = ChatRequest::default();
        for turn in &request.messages {
            let part = part_of(turn)?;
            match chat.messages.last_mut() {
                // Anthropic wants the results of one turn's calls in one message.
                Some(last) if turn.role == Role::Tool && last.role == part.role => {
                    last.content.extend(part.content)
                }
                _ => chat.messages.push(part),
            }
        }
        for tool in &request.tools {
            chat = chat.append_tool(
                chat::Tool::new(&tool.name)
                    .with_description(&tool.description)
                    .with_schema(tool.parameters.parse()?),
            );
        }
        let schema = request.output_schema.as_ref().map(Json::parse::<Value>).transpose()?;
        let options = ChatOptions {
            temperature: request.temperature,
            max_tokens: request.max_tokens.or(self.max_tokens),
            response_format: schema.map(|schema| chat::JsonSpec::new("output", schema).into()),
            capture_usage: Some(true),
            capture_content: Some(true),
            capture_reasoning_content: Some(true),
            capture_tool_calls: Some(true),
            ..ChatOptions::default()
        };
        Ok((chat, options))
    }

    fn reply(
        &self,
        content: MessageContent,
        stop: Option<StopReason>,
        usage: chat::Usage,
    ) -> Result<ModelReply, Failure> {
        if let Some(StopReason::ContentFilter(reason)) = &stop {
            return Err(Failure::permanent(format_args!(
                "the provider withheld the answer ({reason})"
            )));
        }
        if stop.is_none() && content.is_empty() {
            return Err(Failure::permanent("invalid output: the answer holds nothing"));
        }
        let (mut message, mut reasoning) = (Turn::assistant(""), Vec::new());
        for part in content {
            match part {
                ContentPart::Text(text) => message.content += &text,
                ContentPart::ToolCall(call) => {
                    // Some servers give no arguments at all for a tool that takes none.
                    let is_empty = call.fn_arguments == ""
                        && !stop.as_ref().is_some_and(StopReason::is_max_tokens);
                    let arguments = if is_empty {
                        Value::Object(Default::default())
                    } else {
                        call.fn_arguments
                    };
                    message.tool_calls.push(ToolCall {
                        id: call.call_id,
                        name: call.fn_name,
                        arguments: arguments.into(),
                    });
                }
                other => reasoning.push(other),
            }
        }
        message.reasoning =
            (!reasoning.is_empty() && !message.tool_calls.is_empty()).then(|| Json::of(&reasoning));
        let count =
            |tokens: Option<i32>| tokens.and_then(|tokens| tokens.try_into().ok()).unwrap_or(0);
        Ok(ModelReply {
            message,
            model: self.model.clone(),
            truncated: stop.is_some_and(|stop| stop.is_max_tokens()),
            usage: Usage {
                input_tokens: count(usage.prompt_tokens),
                output_tokens: count(usage.completion_tokens),
            },
        })
    }

    /// Errors are stored, and a server may well quote the key that it refuses.
    fn worded(&self, failure: Failure) -> Failure {
        let error =
            self.key.iter().fold(failure.error, |error, key| error.replace(key, "<the key>"));
        let error: String = error.chars().take(QUOTED_CHARS).collect();
        Failure { error: format!("model {}: {error}", self.model), ..failure }
    }
}

fn part_of(turn: &Turn) -> Result<ChatMessage, Failure> {
    Ok(match turn.role {
        Role::System => ChatMessage::system(&turn.content),
        Role::User => ChatMessage::user(&turn.content),
        Role::Tool => {
            chat::ToolResponse::new(turn.tool_call_id.clone().unwrap_or_default(), &turn.content)
                .into()
        }
        Role::Assistant => {
            let mut parts: Vec<ContentPart> =
                turn.reasoning.as_ref().map(Json::parse).transpose()?.unwrap_or_default();
            parts.extend((!turn.content.is_empty()).then(|| ContentPart::from_text(&turn.content)));
            for ToolCall { id, name, arguments } in turn.tool_calls.iter().cloned() {
                parts.push(ContentPart::ToolCall(chat::ToolCall {
                    call_id: id,
                    fn_name: name,
                    fn_arguments: arguments.parse()?,
                    thought_signatures: None,
                }));
            }
            ChatMessage::assistant(MessageContent::from_parts(parts))
        }
    })
}

/// It has been paid for in part, so unlike an outage it costs an attempt.
fn cut_short(cause: impl std::fmt::Display) -> Failure {
    Failure::new(format_args!("the answer was cut short: {cause}"))
}

fn judge(error: &genai::Error) -> Failure {
    use genai::Error::{
        ChatResponse, ChatResponseGeneration, HttpError, StreamParse, WebModelCall, WebStream,
    };
    match error {
        HttpError { status, body, headers, .. }
        | WebModelCall {
            webc_error: webc::Error::ResponseFailedStatus { status, body, headers },
            ..
        } => {
            let complaint = format!("the server answered {status}: {body}");
            let outage = Failure::of_outage(
                status.as_u16(),
                |name| headers.get(name)?.to_str().ok(),
                &complaint,
            );
            outage.unwrap_or(Failure { retry: status.as_u16() == 409, ..Failure::new(complaint) })
        }
        WebModelCall { webc_error: webc::Error::Reqwest(cause), .. } => judge_transport(cause),
        WebStream { error, .. } => match (error.downcast_ref(), error.downcast_ref()) {
            (Some(refusal), _) => judge(refusal),
            (_, Some(cause)) => judge_transport(cause),
            _ => cut_short(error),
        },
        ChatResponse { body, .. } => {
            let kind = body.get("error").unwrap_or(body)["type"].as_str();
            let complaint = format!("the server broke off: {body}");
            if kind.is_some_and(|kind| OUTAGES.contains(&kind)) {
                Failure::unavailable(complaint)
            } else {
                Failure::new(complaint)
            }
        }
        StreamParse { serde_error, .. } if serde_error.is_eof() => cut_short(serde_error),
        // The error itself quotes the whole request.
        ChatResponseGeneration { cause, .. } => {
            Failure::permanent(format_args!("invalid output: {cause}"))
        }
        other => Failure::permanent(format_args!("invalid output: {other}")),
    }
}

fn judge_transport(error: &reqwest::Error) -> Failure {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    let cause = causes.last().map_or_else(|| error.to_string(), ToString::to_string);
    if error.is_builder() {
        Failure::permanent(format_args!("the request cannot be made: {cause}"))
    } else if error.is_request() {
        let server = error.url().map(|url| url.origin().ascii_serialization()).unwrap_or_default();
        Failure::unavailable(format_args!("no answer from {server}: {cause}"))
    } else {
        cut_short(cause)
    }
}

use serde::{Deserialize, Serialize};

use crate::message::Json;

/// One message of a chat. In JSON it is an OpenAI chat message whose content is text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Turn {
    /// Who speaks.
    pub role: Role,
    /// What is said.
    #[serde(default, deserialize_with = "text")]
    pub content: String,
    /// The tools that the model calls.
    #[serde(
        default,
        deserialize_with = "crate::message::or_default",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's turn answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// The model's reasoning, which some providers want back with its calls' results.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<Json>,
    /// Whether [`Memory`](super::Memory) must keep it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub important: bool,
}

/// Who speaks in a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Standing instructions.
    #[serde(alias = "developer")]
    System,
    /// A person, or another agent.
    User,
    /// The model.
    Assistant,
    /// A tool, with its result.
    Tool,
}

/// A model's call of a tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Wire", into = "Wire")]
pub struct ToolCall {
    /// What the result refers to it by.
    pub id: String,
    /// The tool.
    pub name: String,
    /// Its arguments.
    pub arguments: Json,
}

#[derive(Serialize, Deserialize)]
struct Wire {
    id: String,
    #[serde(rename = "type", default)]
    kind: String,
    function: Function,
}

#[derive(Serialize, Deserialize)]
struct Function {
    name: String,
    arguments: String,
}

impl From<ToolCall> for Wire {
    fn from(ToolCall { id, name, arguments }: ToolCall) -> Self {
        Self {
            id,
            kind: "function".into(),
            function: Function { name, arguments: arguments.to_string() },
        }
    }
}

impl TryFrom<Wire> for ToolCall {
    type Error = crate::message::Error;

    fn try_from(
        Wire { id, function: Function { name, arguments }, .. }: Wire,
    ) -> Result<Self, Self::Error> {
        Ok(Self { id, name, arguments: arguments.parse()? })
    }
}

impl Turn {
    /// A turn of plain text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            tool_calls: Vec::new(),
            tool_call_id: None,
            reasoning: None,
            important: false,
        }
    }

    /// What a person, or another agent, says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new(Role::User, content)
    }

    /// What the model says.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new(Role::Assistant, content)
    }

    /// The model's calls of tools.
    pub fn calls(tool_calls: Vec<ToolCall>) -> Self {
        Self { tool_calls, ..Self::assistant("") }
    }

    /// A tool's result.
    pub fn result(call: &ToolCall, result: &Json) -> Self {
        Self { tool_call_id: Some(call.id.clone()), ..Self::new(Role::Tool, as_text(result)) }
    }

    /// Has memory keep it.
    pub fn important(self) -> Self {
        Self { important: true, ..self }
    }
}

/// A string as it is, and any other value as JSON.
pub(super) fn as_text(value: &Json) -> String {
    serde_json::from_str(value.as_str()).unwrap_or_else(|_| value.to_string())
}

/// A text, `null`, or parts that are all text.
fn text<'de, D: serde::Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected text, or parts that are all text")]
    enum Content {
        Text(Option<String>),
        Parts(Vec<Part>),
    }
    #[derive(Deserialize)]
    struct Part {
        text: String,
    }
    Ok(match Content::deserialize(input)? {
        Content::Text(text) => text.unwrap_or_default(),
        Content::Parts(parts) => {
            parts.into_iter().map(|part| part.text).collect::<Vec<_>>().join("\n")
        }
    })
}

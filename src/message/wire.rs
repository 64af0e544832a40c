//! The frames of the session protocol that go to an agent, and how a client writes and reads its own.

use serde::{Deserialize, Serialize};

use super::{
    Command, Error, Fault, Json, LeaseId, Message, Page, Reply, Report, Result, Settings, present,
};

/// Tells a child that its standard input, the pipe with this inode, is a session.
pub(crate) const SESSION_VARIABLE: &str = "TAPEBUS_SESSION";
/// Set in a program that is being replayed.
pub(crate) const REPLAY_VARIABLE: &str = "TAPEBUS_REPLAY";
/// The agent that the session is for.
pub(crate) const AGENT_VARIABLE: &str = "TAPEBUS_AGENT";

/// A line to an agent.
#[derive(Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(crate) enum ToAgent<'a> {
    Deliver {
        lease: LeaseId,
        attempt: u32,
        message: &'a Message,
    },
    Cancel {
        lease: LeaseId,
        reason: &'a str,
    },
    Reply {
        r#ref: &'a Json,
        result: &'a Reply,
    },
    #[serde(rename = "reply")]
    Refusal {
        r#ref: &'a Json,
        error: Refusal,
    },
    /// The session ends. The error says whether connecting again may help.
    End {
        error: Refusal,
    },
}

impl ToAgent<'_> {
    pub fn line(&self) -> String {
        let mut line = serde_json::to_string(self).expect("frames are JSON");
        line.push('\n');
        line
    }
}

/// Any of those lines, as a client reads it.
#[derive(Deserialize)]
pub(crate) struct FromBus<'a> {
    pub op: &'a str,
    pub r#ref: Option<u64>,
    #[serde(default, deserialize_with = "present")]
    pub result: Option<Json>,
    pub error: Option<Refusal>,
    pub lease: Option<LeaseId>,
    pub attempt: Option<u32>,
    pub message: Option<Box<Message>>,
    pub reason: Option<String>,
}

/// An error on the wire.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub(crate) struct Refusal {
    /// A stable word, such as `invalid`, `conflict`, `busy` or `lease_lost`.
    pub code: String,
    /// The explanation for people.
    pub message: String,
    /// The error's own fields, such as how long to wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Json>,
}

impl From<&Error> for Refusal {
    fn from(error: &Error) -> Self {
        Self {
            code: error.code().into(),
            message: error.to_string(),
            details: Json::new(error).ok(),
        }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { code, message, details }: Refusal) -> Self {
        details
            .and_then(|details| details.parse().ok())
            .unwrap_or(Self::Remote(Fault { code, message }))
    }
}

impl std::str::FromStr for Command {
    type Err = Error;

    /// Reads `{"op": {fields}}`.
    fn from_str(text: &str) -> Result<Self> {
        super::from_json(text)
    }
}

impl Command {
    /// Reads a command from its name and its fields.
    pub(crate) fn from_parts(op: &str, fields: &[(String, Json)]) -> Result<Self> {
        let mut text = format!("{{{}:{{", Json::of(&op));
        for (place, (name, value)) in fields.iter().enumerate() {
            text.extend([
                if place == 0 { "" } else { "," },
                Json::of(name).as_str(),
                ":",
                value.as_str(),
            ]);
        }
        super::from_json(&(text + "}}"))
    }

    /// The command as a line.
    pub(crate) fn frame(&self, reference: Option<u64>) -> Result<String> {
        let text =
            serde_json::to_string(self).map_err(|error| Error::Invalid(error.to_string()))?;
        // It is `{"op":{fields}}`, and no op has a colon in its name.
        let (op, fields) =
            text[1..text.len() - 2].split_once(":{").expect("every command has fields");
        let reference =
            reference.map_or(String::new(), |reference| format!(r#","ref":{reference}"#));
        Ok([r#"{"op":"#, op, &reference, if fields.is_empty() { "" } else { "," }, fields, "}\n"]
            .concat())
    }

    /// How to read its reply, which on the wire does not say what kind it is.
    pub(crate) fn reply_reader(&self) -> fn(Json) -> Result<Reply> {
        match self {
            Self::Publish { .. } => |json| json.parse().map(Reply::Receipt),
            Self::PublishAll { .. } => |json| json.parse().map(Reply::Published),
            Self::Request { .. } | Self::Outcome { .. } | Self::WaitFor { .. } => {
                |json| Ok(Reply::Result(json))
            }
            Self::Step { .. } => |json| json.parse().map(Reply::Step),
            Self::Watch { .. } => |json| json.parse().map(Reply::Streamed),
            Self::Context { .. } | Self::ReadContext { .. } => {
                |json| json.parse().map(Reply::Context)
            }
            Self::Show { .. } => {
                |json| Ok(Reply::Report(Box::new(json.parse::<Report>()?.settled())))
            }
            Self::Count { .. } => |json| json.parse().map(Reply::Counted),
            Self::Trace { .. } => |json| json.parse().map(Reply::Trace),
            Self::Stats {} => |json| json.parse().map(Reply::Stats),
            Self::List { .. } | Self::Find { .. } | Self::ScopeMessages { .. } => |json| {
                let page: Page = json.parse()?;
                Ok(Reply::Page(Page {
                    reports: page.reports.into_iter().map(Report::settled).collect(),
                    ..page
                }))
            },
            Self::DeadLetter { .. } => |json| json.parse().map(Reply::DeadLetter),
            Self::Status {} => |json| json.parse().map(Reply::Status),
            Self::Agents { .. } => |json| json.parse().map(Reply::Agents),
            Self::Scopes {} => |json| json.parse().map(Reply::Scopes),
            Self::PutPart { .. } => |json| json.parse().map(Reply::Upload),
            Self::PutArtifact { .. } => |json| json.parse().map(Reply::Attachment),
            Self::ReadArtifact { .. } => |json| json.parse().map(Reply::Part),
            Self::AddToken { .. } | Self::Authenticate { .. } => {
                |json| json.parse().map(Reply::Token)
            }
            Self::Tokens {} => |json| json.parse().map(Reply::Tokens),
            Self::Events { .. } => |json| json.parse().map(Reply::Happenings),
            Self::Settings {} => |json| {
                Settings::of_any_version(&json).map(|settings| Reply::Settings(settings.into()))
            },
            Self::Verify {} | Self::Backup { .. } => |json| Ok(Reply::Result(json)),
            _ => |json| Ok(json.parse::<Option<u64>>()?.map_or(Reply::Done, Reply::Number)),
        }
    }

    /// Whether sending it again, when its answer was lost, can do no more than it did the first time.
    pub(crate) fn is_repeatable(&self) -> bool {
        !matches!(
            self,
            Self::Control { action: super::Control::Step | super::Control::Terminate, .. }
                | Self::Redrive { .. }
                | Self::Stream { .. }
                | Self::Discard { .. }
                | Self::CloseScope { .. }
                | Self::PutArtifact { .. }
                | Self::DeleteArtifact { .. }
                | Self::RevokeToken { .. }
                | Self::Backup { .. }
        )
    }
}

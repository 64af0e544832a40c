//! The frames of the session protocol that go to an agent, and how a client writes and reads its own.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    Command, Error, Fault, Json, LeaseId, Message, Page, Reply, Report, Result, Settings, from_json,
};

/// Tells a child that its standard input, the pipe with this inode, is a session.
pub(crate) const SESSION_VARIABLE: &str = "TAPEBUS_SESSION";
/// Set in a program that is being replayed.
pub(crate) const REPLAY_VARIABLE: &str = "TAPEBUS_REPLAY";
/// The agent that the session is for.
pub(crate) const AGENT_VARIABLE: &str = "TAPEBUS_AGENT";

/// Enough for most lines, apart from their payloads.
const LINE_BYTES: usize = 192;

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
        let mut line = Vec::with_capacity(LINE_BYTES);
        serde_json::to_writer(&mut line, self).expect("frames are JSON");
        finish(line, &["\n"])
    }

    /// A delivery's line. Its payload was checked when it was stored, and is not read again.
    pub fn delivery(lease: LeaseId, attempt: u32, message: &Message) -> String {
        const END: &str = "null}}";
        let envelope = &Message { payload: Json::default(), ..message.clone() };
        let mut line = Vec::with_capacity(2 * LINE_BYTES + message.payload.size());
        serde_json::to_writer(&mut line, &ToAgent::Deliver { lease, attempt, message: envelope })
            .expect("frames are JSON");
        assert!(line.ends_with(END.as_bytes()), "the payload comes last");
        line.truncate(line.len() - END.len());
        finish(line, &[message.payload.as_str(), "}}\n"])
    }
}

fn finish(line: Vec<u8>, rest: &[&str]) -> String {
    let mut line = String::from_utf8(line).expect("serde_json writes UTF-8");
    line.extend(rest.iter().copied());
    line
}

/// Any of those lines, as a client reads it.
#[derive(Deserialize)]
pub(crate) struct FromBus<'a> {
    pub op: &'a str,
    pub r#ref: Option<u64>,
    #[serde(borrow)]
    pub result: Option<&'a RawValue>,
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
        from_json(text)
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
        from_json(&(text + "}}"))
    }

    /// The command as a line.
    pub(crate) fn frame(&mut self, reference: Option<u64>) -> Result<String> {
        const START: &[u8] = br#"{"op""#;
        let content: usize = self.outgoing().iter().map(|message| message.payload.size()).sum();
        let mut line = Vec::with_capacity(LINE_BYTES + content);
        line.extend(START);
        serde_json::to_writer(&mut line, self)
            .map_err(|error| Error::Invalid(error.to_string()))?;
        // That added `{"name":{fields}}`, which is flattened in place. No name has a colon.
        let colon = memchr::memchr(b':', &line).expect("every command has fields");
        line.truncate(line.len() - 2);
        let comma = if line.len() > colon + 2 { b',' } else { b' ' };
        (line[START.len()], line[colon], line[colon + 1]) = (b':', comma, b' ');
        if let Some(reference) = reference {
            line.extend(br#","ref":"#);
            serde_json::to_writer(&mut line, &reference).expect("a number is JSON");
        }
        Ok(finish(line, &["}\n"]))
    }

    /// How to read its reply, which on the wire does not say what kind it is.
    pub(crate) fn reply_reader(&self) -> fn(&str) -> Result<Reply> {
        match self {
            Self::Publish { .. } => |json| from_json(json).map(Reply::Receipt),
            Self::PublishAll { .. } => |json| from_json(json).map(Reply::Published),
            Self::Request { .. } | Self::Outcome { .. } | Self::WaitFor { .. } => {
                |json| from_json(json).map(Reply::Result)
            }
            Self::Step { .. } => |json| from_json(json).map(Reply::Step),
            Self::Watch { .. } => |json| from_json(json).map(Reply::Streamed),
            Self::Context { .. } | Self::ReadContext { .. } => {
                |json| from_json(json).map(Reply::Context)
            }
            Self::Show { .. } => {
                |json| Ok(Reply::Report(Box::new(from_json::<Report>(json)?.settled())))
            }
            Self::Count { .. } => |json| from_json(json).map(Reply::Counted),
            Self::Trace { .. } => |json| from_json(json).map(Reply::Trace),
            Self::Stats {} => |json| from_json(json).map(Reply::Stats),
            Self::List { .. } | Self::Find { .. } | Self::ScopeMessages { .. } => |json| {
                let page: Page = from_json(json)?;
                Ok(Reply::Page(Page {
                    reports: page.reports.into_iter().map(Report::settled).collect(),
                    ..page
                }))
            },
            Self::DeadLetter { .. } => |json| from_json(json).map(Reply::DeadLetter),
            Self::Status {} => |json| from_json(json).map(Reply::Status),
            Self::Agents { .. } => |json| from_json(json).map(Reply::Agents),
            Self::Scopes {} => |json| from_json(json).map(Reply::Scopes),
            Self::PutPart { .. } => |json| from_json(json).map(Reply::Upload),
            Self::PutArtifact { .. } => |json| from_json(json).map(Reply::Attachment),
            Self::ReadArtifact { .. } => |json| from_json(json).map(Reply::Part),
            Self::AddToken { .. } | Self::Authenticate { .. } => {
                |json| from_json(json).map(Reply::Token)
            }
            Self::Tokens {} => |json| from_json(json).map(Reply::Tokens),
            Self::Events { .. } => |json| from_json(json).map(Reply::Happenings),
            Self::Settings {} => |json| {
                Settings::of_any_version(&from_json(json)?)
                    .map(|settings| Reply::Settings(settings.into()))
            },
            Self::Verify {} | Self::Backup { .. } => |json| from_json(json).map(Reply::Result),
            _ => |json| Ok(from_json::<Option<u64>>(json)?.map_or(Reply::Done, Reply::Number)),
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

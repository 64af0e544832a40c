//! The vocabulary: envelopes, commands, replies, errors and settings. Nothing here does I/O.

mod command;
mod context;
mod envelope;
mod error;
mod ids;
mod json;
mod limits;
mod parse;
mod policy;
mod registration;
mod report;
mod settings;
mod steps;
mod target;
mod team;
mod time;
mod token;
mod wire;

pub use command::{Ack, Command, Completion, Failure, Reply, Selection};
pub use context::{Context, ContextChange, ContextRef, ContextWrite};
pub use envelope::{Message, kind};
pub use error::{Damage, Error, Fault, Result};
pub(crate) use ids::{Caller, Key, Name, SessionId};
pub use ids::{LeaseId, Seq};
pub use json::Json;
pub(crate) use parse::{from_json, from_toml, nearest, one_or_many, or_default, present};
pub use policy::{Bridge, Capability, Limit};
pub use registration::{Location, Registration};
pub use report::{
    AgentProfile, AgentStatus, AttemptOutcome, AttemptReport, Call, Counts, DeadLetter, Happening,
    Happenings, Lifecycle, Page, Published, Receipt, Report, State, Status,
};
pub use settings::Settings;
pub use steps::{Piece, Step, Streamed};
pub use target::{Target, TargetKind};
pub use team::{Artifact, Attachment, Control, Data, Outcome, Part, Scope, topic};
pub(crate) use time::{Now, Time, seconds};
pub(crate) use token::Credential;
pub use token::{Grant, Token};
pub(crate) use wire::{AGENT_VARIABLE, FromBus, Refusal, SESSION_VARIABLE, ToAgent};

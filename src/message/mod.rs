//! The vocabulary: envelopes, commands, replies, errors and settings. Nothing here does I/O.

mod command;
mod context;
mod envelope;
mod error;
mod filter;
mod ids;
mod json;
mod limits;
mod parse;
mod policy;
mod registration;
mod report;
mod settings;
mod stats;
mod status;
mod steps;
mod target;
mod team;
mod time;
mod token;
mod trace;
mod wire;

pub use command::{Ack, Command, Completion, Failure, Reply, Selection};
pub use context::{Context, ContextChange, ContextRef, ContextWrite};
pub use envelope::{Message, kind};
pub use error::{Damage, Error, Fault, Result};
pub use filter::{Counted, Filter, Paging};
pub(crate) use ids::{Caller, Key, Name, SessionId};
pub use ids::{LeaseId, Seq};
pub use json::Json;
pub(crate) use parse::{
    from_file, from_json, from_toml, nearest, one_or_many, or_default, present,
};
pub use policy::{Bridge, Capability, Limit};
pub use registration::{Location, Registration};
pub use report::{
    AttemptOutcome, AttemptReport, Call, DeadLetter, Erased, Happening, Happenings, Page,
    Published, Receipt, Report, State,
};
pub use settings::Settings;
pub(crate) use stats::Tallies;
pub use stats::{Flow, Performance, Stats, Usage};
pub use status::{AgentProfile, AgentStatus, Counts, Lifecycle, Queue, Running, Status};
pub use steps::{Piece, Step, Streamed};
pub use target::{Target, TargetKind};
pub use team::{Artifact, Attachment, Control, Data, Outcome, Part, Scope, topic};
pub(crate) use time::{Now, Time, seconds};
pub(crate) use token::Credential;
pub use token::{Grant, Token};
pub(crate) use trace::Found;
pub use trace::{Hop, Trace};
pub(crate) use wire::{
    AGENT_VARIABLE, FromBus, REPLAY_VARIABLE, Refusal, SESSION_VARIABLE, ToAgent,
};

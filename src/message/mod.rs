//! The vocabulary: envelopes, commands, replies, errors and settings. Nothing here does I/O.

mod artifact;
mod canonical;
mod command;
mod completion;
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
mod seq_map;
mod settings;
mod stats;
mod status;
mod steps;
mod tallies;
mod target;
mod team;
mod text;
mod time;
mod token;
mod trace;
mod wire;

pub use artifact::{Artifact, Attachment, Data, Part};
pub use command::{Ack, Command, Reply, Selection};
pub use completion::{Completion, Failure};
pub use context::{Context, ContextChange, ContextRef, ContextWrite};
pub use envelope::{Message, kind};
pub use error::{Damage, Error, Fault, Result};
pub(crate) use filter::NamedStates;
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
pub(crate) use seq_map::SeqMap;
pub use settings::Settings;
pub use stats::{Flow, Performance, Stats, Usage};
pub use status::{AgentProfile, AgentStatus, Counts, Lifecycle, Queue, Running, Status};
pub use steps::{Piece, Step, Streamed};
pub(crate) use tallies::Tallies;
pub use target::{Target, TargetKind};
pub use team::{Control, Outcome, Scope, topic};
pub(crate) use text::quotable;
pub(crate) use time::{Now, Time, seconds};
pub(crate) use token::Credential;
pub use token::{Grant, Token};
pub(crate) use trace::Found;
pub use trace::{Hop, Trace};
pub(crate) use wire::{
    AGENT_VARIABLE, FromBus, REPLAY_VARIABLE, Refusal, SESSION_VARIABLE, ToAgent,
};

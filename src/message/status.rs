//! The bus and its agents at one moment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Json, Registration, State, Target};

/// The bus at a glance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Status {
    /// How many messages are in each state.
    pub messages: Counts,
    /// The agents that are online.
    pub agents: Vec<AgentStatus>,
    /// The hundred longest queues, longest first.
    pub queues: Vec<Queue>,
    /// The fifty attempts that have been running longest, longest first.
    pub running: Vec<Running>,
    /// What is paused, draining or terminated.
    pub held: Vec<Target>,
    /// How many control signals have been refused since the bus opened.
    pub refused_controls: u64,
    /// What is wrong, in words.
    pub problems: Vec<String>,
    /// For each problem that has one, the id of a message that shows it.
    pub examples: BTreeMap<String, String>,
}

/// How many of the messages that the bus holds are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Counts {
    /// Waiting for a first attempt.
    pub queued: u64,
    /// With an agent.
    pub in_flight: u64,
    /// Waiting for another attempt.
    pub retrying: u64,
    /// Waiting for a signal.
    #[serde(default)]
    pub parked: u64,
    /// Completed.
    pub done: u64,
    /// Dead letters.
    pub dead: u64,
    /// Cancelled.
    pub cancelled: u64,
}

impl Counts {
    /// The count that a message in this state belongs to.
    pub(crate) fn of(&mut self, state: State) -> &mut u64 {
        match state {
            State::Queued => &mut self.queued,
            State::Delivered | State::Received | State::Accepted => &mut self.in_flight,
            State::Retrying => &mut self.retrying,
            State::Parked => &mut self.parked,
            State::Done => &mut self.done,
            State::Dead => &mut self.dead,
            State::Cancelled => &mut self.cancelled,
        }
    }

    /// Each count, by its name in JSON.
    pub fn by_name(&self) -> [(&'static str, u64); 7] {
        let Self { queued, in_flight, retrying, parked, done, dead, cancelled } = *self;
        [
            ("in_flight", in_flight),
            ("queued", queued),
            ("retrying", retrying),
            ("parked", parked),
            ("done", done),
            ("dead", dead),
            ("cancelled", cancelled),
        ]
    }

    /// How many are queued, in flight, retrying or parked.
    pub fn unfinished(&self) -> u64 {
        self.queued + self.in_flight + self.retrying + self.parked
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.queued += more.queued;
        self.in_flight += more.in_flight;
        self.retrying += more.retrying;
        self.parked += more.parked;
        self.done += more.done;
        self.dead += more.dead;
        self.cancelled += more.cancelled;
    }
}

/// An agent at one moment.
// Failed attempts store this as JSON, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct AgentStatus {
    /// Its name.
    pub agent_id: String,
    /// What it is doing.
    pub lifecycle: Lifecycle,
    /// How many messages it holds.
    pub load: u32,
    /// How many it may hold.
    pub max_concurrency: u32,
    /// Its version.
    pub version: Option<String>,
    /// The state that it last reported.
    pub state: Option<Json>,
    /// How many heartbeats it has missed in a row.
    #[serde(default)]
    pub missed_heartbeats: u32,
}

/// An agent, as others can discover it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct AgentProfile {
    /// What it offers, with its present subscriptions.
    pub registration: Registration,
    /// What it is doing.
    pub lifecycle: Lifecycle,
}

/// What an agent is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Lifecycle {
    /// It holds no message.
    Idle,
    /// A handler is running.
    Running,
    /// Every handler is waiting on a request.
    Waiting,
    /// It gets no new work: an admin has paused or is draining it, or it has asked for a pause.
    Paused,
    /// It is not connected.
    Offline,
    /// An admin has put it out, until it is resumed.
    Terminated,
}

/// The unfinished messages for one target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Queue {
    /// The target.
    pub target: Target,
    /// How many are ready, and wait for an agent.
    pub waiting: u64,
    /// How many there are, with those that are running or wait for something else.
    pub unfinished: u64,
    /// How long the first in line has waited.
    pub waited_seconds: f64,
    /// How many agents that offer the target are online.
    pub agents: u64,
}

/// An attempt that is under way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Running {
    /// The message's id.
    pub id: String,
    /// Who has it.
    pub agent: String,
    /// Its target.
    pub target: Target,
    /// The last of `delivered`, `received` and `accepted` that it has reached.
    pub last_ack: State,
    /// How long ago it was delivered.
    pub seconds: f64,
    /// The agents that its handler waits on, or the targets of requests that no agent has yet.
    pub waiting_on: Vec<Target>,
}

//! Holding an agent's work while something that it depends on is down.

use std::time::Duration;

use super::agents::AgentId;
use super::timers::Timer;
use super::{Broker, Turn};
use crate::message::{AttemptOutcome, Time, quotable};
use crate::stored::{Attempt, Entry};

#[derive(Default)]
pub(super) struct Breaker {
    /// `unavailable` failures in a row.
    failures: u32,
    /// How many holds in a row, which sets the length of the next.
    holds: u32,
    flow: Flow,
    last_error: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Flow {
    #[default]
    Open,
    Held {
        until: Time,
    },
    /// One message probes, and each success allows one more, so the load doubles every round.
    Resuming {
        window: u32,
    },
}

impl Breaker {
    /// How many messages an agent of this capacity may hold now.
    pub fn limit(&self, capacity: u32) -> u32 {
        match self.flow {
            Flow::Open => capacity,
            Flow::Held { .. } => 0,
            Flow::Resuming { window } => window.min(capacity),
        }
    }

    /// What `status` says of it.
    pub fn describe(&self, now: Time) -> Option<String> {
        let state = match self.flow {
            Flow::Open => return None,
            Flow::Held { until } => format!(
                "its work is held, with a probe in {} s",
                until.since(now).as_secs_f64().ceil()
            ),
            Flow::Resuming { window: 1 } => "it is probing with one message".to_owned(),
            Flow::Resuming { window } => format!("it is resuming, {window} messages at a time"),
        };
        Some(format!("reported an outage ({}); {state}", self.last_error))
    }
}

impl Broker {
    /// Whether an outage still costs this message no attempt.
    pub(super) fn is_in_grace(&self, entry: &Entry, now: Time) -> bool {
        entry.outage_since().is_none_or(|since| now.since(since) < self.settings.outage_grace)
    }

    /// Whether it last failed as unavailable, or is in line for an agent whose work is held.
    pub(super) fn is_in_outage(&self, entry: &Entry, now: Time) -> bool {
        let last = entry.attempts.iter().rev().find_map(Attempt::outcome);
        let is_held =
            |id| self.agents[id].breaker.flow != Flow::Open && !self.agents[id].has_room();
        (last == Some(AttemptOutcome::Unavailable) && self.is_in_grace(entry, now))
            || (self.is_ready(entry) && self.takers(&entry.route).any(is_held))
    }

    pub(super) fn observe_outage(
        &mut self,
        turn: &Turn,
        agent: AgentId,
        error: &str,
        least_wait: Duration,
    ) {
        let breaker = &mut self.agents[agent].breaker;
        breaker.failures = breaker.failures.saturating_add(1);
        breaker.last_error = quotable(error).into();
        let trips = match breaker.flow {
            Flow::Open => breaker.failures >= self.settings.outage_threshold,
            // It was sent before the hold began.
            Flow::Held { .. } => false,
            Flow::Resuming { .. } => true,
        };
        if trips {
            breaker.holds = breaker.holds.saturating_add(1);
            let holds = breaker.holds;
            let until = turn.now.time + self.backoff(holds).max(least_wait);
            self.agents[agent].breaker.flow = Flow::Held { until };
            self.timers.set(until, Timer::Probe(agent));
        }
    }

    pub(super) fn observe_success(&mut self, agent: AgentId) {
        let capacity = self.agents[agent].capacity;
        let breaker = &mut self.agents[agent].breaker;
        (breaker.failures, breaker.holds) = (0, 0);
        if let Flow::Resuming { window } = breaker.flow {
            breaker.flow = if window + 1 >= capacity {
                Flow::Open
            } else {
                Flow::Resuming { window: window + 1 }
            };
        }
    }

    pub(super) fn allow_probe(&mut self, agent: AgentId) {
        self.agents[agent].breaker.flow = Flow::Resuming { window: 1 };
        self.refresh_slot(agent);
    }

    pub(super) fn reset_breaker(&mut self, agent: AgentId) {
        if let Flow::Held { until } = std::mem::take(&mut self.agents[agent].breaker).flow {
            self.timers.clear(until, Timer::Probe(agent));
        }
    }
}

//! Telling a remote agent that is gone from one that is slow.
//!
//! Agents in this process or its children need no heartbeat: their end is seen directly. So a bus
//! with no remote agent does nothing while it is idle.

use super::agents::AgentId;
use super::timers::Timer;
use super::{Broker, Turn};
use crate::message::{Caller, Json, Location, Result};

impl Broker {
    pub(super) fn heartbeat(
        &mut self,
        turn: &Turn,
        caller: &Caller,
        state: Option<Json>,
    ) -> Result<()> {
        let id = self.agents.of_caller(caller)?;
        self.hear_from(turn, id);
        if let Some(state) = state {
            self.settings.check_json("state", &state)?;
            self.agents[id].state = Some(state);
        }
        Ok(())
    }

    pub(super) fn hear_from(&mut self, turn: &Turn, id: AgentId) {
        self.stop_listening(id);
        if self.agents[id].registration.location == Location::Remote {
            let now = self.timers.agent_time(turn.now.time);
            self.agents[id].last_heard = Some(now);
            self.timers.set(now + self.longest_silence(), Timer::Silent(id));
        }
    }

    pub(super) fn stop_listening(&mut self, id: AgentId) {
        if let Some(heard) = self.agents[id].last_heard.take() {
            self.timers.clear(heard + self.longest_silence(), Timer::Silent(id));
        }
    }

    pub(super) fn missed_heartbeats(&self, turn: &Turn, id: AgentId) -> u32 {
        let silence = self.agents[id]
            .last_heard
            .map(|heard| self.timers.agent_time(turn.now.time).since(heard));
        silence.unwrap_or_default().div_duration_f64(self.settings.heartbeat_interval) as u32
    }

    pub(super) fn evict(&mut self, turn: &mut Turn, id: AgentId) -> Result<()> {
        self.lose_process(
            turn,
            &[id],
            &format!("the agent missed {} heartbeats", self.settings.missed_heartbeats),
        )
    }

    fn longest_silence(&self) -> std::time::Duration {
        self.settings.heartbeat_interval.saturating_mul(self.settings.missed_heartbeats)
    }
}

//! Saying no in time: to senders when too much is unfinished, and to the bus when an agent needs a pause.

use std::time::Duration;

use super::agents::AgentId;
use super::router::Backlog;
use super::timers::Timer;
use super::{Broker, Turn};
use crate::message::{Caller, Error, Key, Result, seconds};
use crate::stored::Route;

/// A pause is asked for again if it is still wanted, so a wrong number cannot lose an agent for good.
const LONGEST_REST: Duration = Duration::from_secs(3600);

/// The last tenth is kept for senders with less than a hundredth waiting, so that one runaway locks nobody out.
fn is_full_for(backlog: &Backlog, sender: Option<Key>, limit: u64) -> bool {
    backlog.total >= limit
        || (backlog.total >= limit - limit / 10 && backlog.of(sender) >= (limit / 100).max(1))
}

impl Broker {
    pub(super) fn require_room(&mut self, route: &Route) -> Result<()> {
        let sender = route.guard.author();
        let is_over = |limit: &&crate::message::Limit| {
            let mut targets = route.target.each().iter().filter(|target| {
                target.kind == limit.target.kind && target.name == limit.target.name
            });
            targets.any(|target| {
                let pool = self.router.find(&route.addressee_of(target));
                pool.map_or(limit.max_unfinished == 0, |pool| {
                    is_full_for(&pool.backlog, sender, limit.max_unfinished)
                })
            })
        };
        let what = match self.settings.limits.iter().find(is_over) {
            Some(limit) => limit.target.to_string(),
            None if is_full_for(&self.backlog, sender, self.settings.max_unfinished) => {
                "the bus".to_owned()
            }
            None => return Ok(()),
        };
        Err(Error::Busy {
            what,
            retry_after: Duration::from_millis(self.backoff(1).as_millis().max(1) as u64),
        })
    }

    pub(super) fn rest(&mut self, turn: &Turn, caller: &Caller, length: f64) -> Result<()> {
        let agent = self.agents.of_caller(caller)?;
        let until = (length != 0.0)
            .then(|| seconds("seconds", length))
            .transpose()?
            .map(|rest| turn.now.time + rest.min(LONGEST_REST));
        self.end_rest(agent);
        if let Some(until) = until {
            self.agents[agent].resting_until = Some(until);
            self.timers.set(until, Timer::Rested(agent));
            self.refresh_slot(agent);
        }
        Ok(())
    }

    pub(super) fn end_rest(&mut self, agent: AgentId) {
        if let Some(until) = self.agents[agent].resting_until.take() {
            self.timers.clear(until, Timer::Rested(agent));
            self.refresh_slot(agent);
        }
    }
}

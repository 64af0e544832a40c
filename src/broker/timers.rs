use std::collections::BTreeSet;
use std::time::Duration;

use super::agents::AgentId;
use super::{Broker, Ticket, Turn};
use crate::message::{Fault, Result, Seq, Time};
use crate::stored::Ending;

/// Every deadline, in order.
///
/// Those that agents must meet run on *agent time*, which is bus time less all the time that the
/// bus itself was stalled. So a slow disk costs no agent its lease.
#[derive(Default)]
pub(super) struct Timers {
    by_bus_time: BTreeSet<(Time, Timer)>,
    by_agent_time: BTreeSet<(Time, Timer)>,
    stalled: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Expires(Seq),
    Due(Seq),
    WaitEnds(Ticket),
    Probe(AgentId),
    Rested(AgentId),
    Unstick(Seq),
    StreamLapses(Seq),
    WatchEnds(Seq, Ticket),
    /// In agent time.
    Diverges(Seq),
    /// In agent time.
    Silent(AgentId),
    /// In agent time.
    LeaseEnds(Seq),
}

impl Timers {
    pub fn agent_time(&self, now: Time) -> Time {
        now - self.stalled
    }

    pub fn set(&mut self, at: Time, timer: Timer) {
        self.set_of(timer).insert((at, timer));
    }

    pub fn clear(&mut self, at: Time, timer: Timer) {
        self.set_of(timer).remove(&(at, timer));
    }

    fn set_of(&mut self, timer: Timer) -> &mut BTreeSet<(Time, Timer)> {
        match timer {
            Timer::Silent(_) | Timer::LeaseEnds(_) | Timer::Diverges(_) => &mut self.by_agent_time,
            _ => &mut self.by_bus_time,
        }
    }

    /// The next timer, and when it fires in bus time.
    fn first(&self) -> Option<(Time, Timer)> {
        let for_agents = self.by_agent_time.first().map(|&(at, timer)| (at + self.stalled, timer));
        self.by_bus_time.first().copied().into_iter().chain(for_agents).min()
    }
}

impl Broker {
    /// When [`Broker::step`] next has work, if no command comes first.
    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.first().map(|(at, _)| at)
    }

    /// Notes that the bus could not listen to its agents for a while.
    pub fn excuse_stall(&mut self, stall: Duration) {
        self.timers.stalled += stall;
    }

    pub(super) fn fire_timer(&mut self, turn: &mut Turn) -> Result<bool> {
        let Some((_, timer)) = self.timers.first().filter(|(at, _)| *at <= turn.now.time) else {
            return Ok(false);
        };
        self.timers.set_of(timer).pop_first();
        match timer {
            Timer::Expires(seq) if self.ledger[seq].is_step() => self.give_up_signal(turn, seq),
            Timer::Expires(seq) => {
                let fault = Fault::new("expired", "no agent began it before its expires_at");
                self.conclude(turn, seq, Ending::Dead, Err(fault))?;
            }
            Timer::Due(seq) => self.schedule(turn, seq),
            Timer::WaitEnds(ticket) => self.give_up_wait(turn, ticket)?,
            Timer::Rested(agent) => self.end_rest(agent),
            Timer::StreamLapses(seq) => self.drop_stream(seq),
            Timer::WatchEnds(seq, ticket) => self.answer_watch(turn, seq, ticket, false),
            Timer::Diverges(seq) => self.diverge(turn, seq)?,
            Timer::Unstick(seq) => self.return_to_lane(seq),
            Timer::Silent(agent) => self.evict(turn, agent)?,
            Timer::Probe(agent) => self.allow_probe(agent),
            Timer::LeaseEnds(seq) => self.time_out(turn, seq)?,
        }
        Ok(true)
    }
}

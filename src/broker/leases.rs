//! A delivery is a lease: its holder, its clock, and what the holder may do before it ends.

use std::time::Duration;

use super::agents::AgentId;
use super::timers::Timer;
use super::{Broker, Effect, Push, Turn};
use crate::message::{
    Ack, AttemptOutcome, Caller, Error, Json, LeaseId, Location, Result, Seq, State, Time, seconds,
};
use crate::stored::{Attempt, Entry, Event, FailureNote, Phase};

pub(super) struct Lease {
    pub agent: AgentId,
    pub ttl: Duration,
    /// About what the delivery takes in memory.
    bytes: u64,
    clock: Clock,
    /// Whether the attempt is known to have repeated every effect of the earlier ones.
    pub has_caught_up: bool,
    /// When its handler last gave a sign of getting on.
    pub last_active: Time,
}

#[derive(Clone, Copy)]
enum Clock {
    /// In agent time.
    Running { until: Time },
    /// The handler is waiting on this many requests.
    Stopped { left: Duration, waits: u32 },
}

impl Lease {
    pub fn is_waiting(&self) -> bool {
        matches!(self.clock, Clock::Stopped { .. })
    }
}

/// The attempt that a lease was given for, if the caller may speak for it.
pub(super) fn attempt_of<'a>(
    entry: &'a Entry,
    caller: &Caller,
    lease: LeaseId,
) -> Option<&'a Attempt> {
    let attempt = entry.attempts.iter().rfind(|attempt| attempt.delivery == lease.delivery)?;
    let is_holder = caller.agent.as_ref().is_none_or(|agent| *agent == attempt.agent);
    (is_holder && *entry.route.destination() == *caller.namespace).then_some(attempt)
}

impl Broker {
    /// The message or step that the caller holds under this lease.
    pub(super) fn held(&self, caller: &Caller, lease: LeaseId) -> Result<&Entry> {
        let entry = self
            .ledger
            .get(lease.seq)
            .filter(|entry| entry.phase == Phase::Leased && entry.lease() == lease);
        entry.filter(|entry| attempt_of(entry, caller, lease).is_some()).ok_or(Error::LeaseLost)
    }

    /// How an attempt that is over ended, so that a call whose answer was lost can be repeated.
    pub(super) fn past_outcome(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        lease: LeaseId,
    ) -> Result<Option<AttemptOutcome>> {
        let entry = self.entry(turn, lease.seq)?;
        Ok(entry.and_then(|entry| attempt_of(&entry, caller, lease)?.outcome()))
    }

    pub(super) fn grant(&mut self, turn: &Turn, seq: Seq, agent: AgentId, bytes: u64) {
        let of_agent = || self.agents[agent].registration.ttl_seconds.map(Duration::from_secs_f64);
        let ttl = self.ledger[seq].ttl().or_else(of_agent).unwrap_or(self.settings.ttl);
        let until = self.timers.agent_time(turn.now.time) + ttl;
        self.timers.set(until, Timer::LeaseEnds(seq));
        self.leases.insert(
            seq,
            Lease {
                agent,
                ttl,
                bytes,
                clock: Clock::Running { until },
                has_caught_up: false,
                last_active: turn.now.time,
            },
        );
        self.agents[agent].leases.insert(seq);
        self.agents[agent].held_bytes += bytes;
        self.remember_server(seq, agent);
        self.refresh_slot(agent);
    }

    pub(super) fn ack(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        lease: LeaseId,
        stage: Ack,
    ) -> Result<()> {
        match (self.held(caller, lease)?.state(), stage) {
            (State::Accepted, _) | (State::Received, Ack::Received) => {}
            _ => self.emit(turn, Event::Acked { seq: lease.seq, stage }),
        }
        Ok(())
    }

    /// Gives the holder `extra` seconds from now, or its whole `ttl` again. It never shortens a lease.
    pub(super) fn extend(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        lease: LeaseId,
        extra: Option<f64>,
        progress: Option<Json>,
    ) -> Result<()> {
        let seq = self.handler_of(self.held(caller, lease)?.seq);
        let extra = extra.map_or(Ok(self.leases[&seq].ttl), |extra| seconds("seconds", extra))?;
        if let Some(progress) = progress {
            self.settings.check_json("progress", &progress)?;
            let note = turn.attach(&progress);
            self.emit(turn, Event::Progressed { seq, note });
        }
        // Only a remote agent's lease outlasts a restart.
        let until = turn.now.time + extra;
        if self.agents[self.leases[&seq].agent].registration.location == Location::Remote
            && self.ledger[seq].leased_until() < Some(until)
        {
            self.emit(turn, Event::Extended { seq, until });
        }
        self.adjust_clock(turn, seq, |left, waits| (left.max(extra), waits));
        Ok(())
    }

    /// Notes that a handler, or one of its steps, has made a call or ended a step.
    pub(super) fn note_progress(&mut self, turn: &Turn, sender: Seq) {
        let handler = self.handler_of(sender);
        self.leases.entry(handler).and_modify(|lease| lease.last_active = turn.now.time);
        self.stir_deferred(handler);
    }

    /// Changes the time that a lease has left, and the number of waits that keep its clock stopped.
    pub(super) fn adjust_clock(
        &mut self,
        turn: &Turn,
        seq: Seq,
        change: impl FnOnce(Duration, u32) -> (Duration, u32),
    ) {
        let now = self.timers.agent_time(turn.now.time);
        let Some(lease) = self.leases.get_mut(&seq) else { return };
        lease.last_active = turn.now.time;
        let (left, waits) = match lease.clock {
            Clock::Running { until } => {
                self.timers.clear(until, Timer::LeaseEnds(seq));
                change(until.since(now), 0)
            }
            Clock::Stopped { left, waits } => change(left, waits),
        };
        lease.clock = if waits > 0 {
            Clock::Stopped { left, waits }
        } else {
            self.timers.set(now + left, Timer::LeaseEnds(seq));
            Clock::Running { until: now + left }
        };
    }

    /// Records how the running attempt of a message or a step ended, which cuts its own steps off.
    pub(super) fn record_attempt_end(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        outcome: AttemptOutcome,
        error: Option<&str>,
    ) {
        self.cut_off_steps(turn, seq);
        let note = error.map(|error| FailureNote {
            error: error.into(),
            agent: self.agent_status(turn, self.leases[&self.handler_of(seq)].agent),
        });
        let failure = note.map(|note| turn.attach(&Json::of(&note)));
        self.emit(turn, Event::AttemptEnded { seq, outcome, failure });
    }

    /// Ends the running attempt and frees its slot. The caller then requeues or concludes the message.
    pub(super) fn end_attempt(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        outcome: AttemptOutcome,
        error: Option<&str>,
    ) {
        let Lease { agent, clock, bytes, .. } = self.leases[&seq];
        let lease = self.ledger[seq].lease();
        self.record_attempt_end(turn, seq, outcome, error);
        self.stir_deferred(seq);
        self.observe_attempt(seq, &self.agents[agent].namespace.clone(), error);

        if let Clock::Running { until } = clock {
            self.timers.clear(until, Timer::LeaseEnds(seq));
        }
        self.leases.remove(&seq);
        self.agents[agent].leases.remove(&seq);
        self.agents[agent].held_bytes -= bytes;
        self.abandon_waits(turn, lease);
        if outcome == AttemptOutcome::Done {
            self.observe_success(agent);
        }
        if self.settings.weighted_routing && (error.is_some() || outcome == AttemptOutcome::Done) {
            let delivered =
                self.ledger[seq].attempts.last().map_or(turn.now.time, |attempt| attempt.delivered);
            self.agents[agent].performance.observe(turn.now.time.since(delivered), error.is_some());
        }
        self.refresh_slot(agent);
        self.notify_held_drains(turn);

        let reason = match outcome {
            AttemptOutcome::Timeout => "timeout",
            AttemptOutcome::Cancelled => "cancelled",
            AttemptOutcome::Parked => "parked",
            _ => return,
        };
        self.stop_handler(turn, agent, lease, reason);
    }

    /// Tells an agent that a lease is lost.
    pub(super) fn stop_handler(
        &self,
        turn: &mut Turn,
        agent: AgentId,
        lease: LeaseId,
        reason: &'static str,
    ) {
        let session = self.agents[agent].session;
        turn.effects.extend(
            session.map(|session| {
                Effect::Push(session, Push::Cancel { lease, reason: reason.into() })
            }),
        );
    }
}

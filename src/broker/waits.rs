//! Callers who wait: for a message's outcome, or for an agent's work to run out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashSet;

use super::agents::AgentId;
use super::timers::Timer;
use super::{Answer, Broker, Effect, Ticket, Turn};
use crate::message::{
    Caller, Error, Fault, Json, LeaseId, Message, Reply, Result, Seq, State, Time, seconds,
};
use crate::stored::{Entry, Phase};

#[derive(Default)]
pub(super) struct Waits {
    by_ticket: BTreeMap<Ticket, Wait>,
    by_message: BTreeSet<(Seq, Ticket)>,
    by_handler: BTreeSet<(LeaseId, Ticket)>,
    drains: Vec<(Ticket, AgentId)>,
}

struct Wait {
    on: Seq,
    /// The handler that waits, whose clock is stopped meanwhile.
    handler: Option<LeaseId>,
    timeout: Duration,
    until: Time,
    /// A handler that named no timeout outwaits a signal or an outage.
    is_patient: bool,
    /// Whether its message was held up when its time last ran out.
    was_held_up: bool,
}

fn tickets_of<K: Ord + Copy>(set: &BTreeSet<(K, Ticket)>, key: K) -> Vec<Ticket> {
    set.range((key, Ticket(0))..=(key, Ticket(u64::MAX))).map(|(_, ticket)| *ticket).collect()
}

pub(super) fn given_timeout(given: Option<f64>) -> Result<Option<Duration>> {
    given.map(|given| seconds("timeout_seconds", given)).transpose()
}

impl Waits {
    pub fn awaited_by(&self, handler: LeaseId) -> Vec<Seq> {
        tickets_of(&self.by_handler, handler)
            .iter()
            .map(|ticket| self.by_ticket[ticket].on)
            .collect()
    }

    pub fn awaited_by_handlers(&self) -> impl Iterator<Item = (Seq, Seq)> {
        self.by_handler.iter().map(|(handler, ticket)| (handler.seq, self.by_ticket[ticket].on))
    }
}

impl Broker {
    pub(super) fn request(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        ticket: Ticket,
        message: &mut Message,
        lease: Option<LeaseId>,
        timeout_seconds: Option<f64>,
    ) -> Result<Answer> {
        let timeout = given_timeout(timeout_seconds)?;
        let runs_again = lease
            .is_some_and(|lease| self.is_dead_step_of_earlier_attempt(caller, lease, &message.id));
        let receipt = self.publish(turn, caller, message, lease, lease.is_some())?;
        if let Some(result) = receipt.result {
            return Ok(Answer::Now(Reply::Result(result)));
        }
        if let Some(lease) = lease.filter(|_| runs_again)
            && !self.was_made_good(turn, lease.seq, receipt.seq)?
        {
            self.revive(turn, receipt.seq);
        }
        let handler = lease.map(|lease| self.ledger[self.handler_of(lease.seq)].lease());
        match self.entry(turn, receipt.seq)? {
            Some(entry) => self.wait_for(turn, ticket, &entry, handler, timeout),
            None => unreachable!("the message was just published or found"),
        }
    }

    /// Such a step runs again. One that this attempt has already asked for does not, or repeating a
    /// call whose answer was lost would hide its failure. Nor does one that never ran: a limit
    /// stopped that, which asking again must not get around.
    fn is_dead_step_of_earlier_attempt(&self, caller: &Caller, lease: LeaseId, id: &str) -> bool {
        let (Ok(handler), Some(step)) =
            (self.held(caller, lease), self.ledger.by_id(caller.key(id)))
        else {
            return false;
        };
        step.state() == State::Dead
            && !step.is_step()
            && step.parent() == Some(handler.seq)
            && handler.attempts.last().is_some_and(|attempt| !attempt.calls.contains(&step.seq))
            && !step.attempts.is_empty()
            && self.check_revivable(step).is_ok()
    }

    pub(super) fn outcome(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        ticket: Ticket,
        id: &str,
        timeout_seconds: Option<f64>,
    ) -> Result<Answer> {
        let timeout = given_timeout(timeout_seconds)?;
        let entry = self.named(turn, caller, id)?;
        self.wait_for(turn, ticket, &entry, None, timeout)
    }

    fn wait_for(
        &mut self,
        turn: &mut Turn,
        ticket: Ticket,
        entry: &Entry,
        handler: Option<LeaseId>,
        timeout: Option<Duration>,
    ) -> Result<Answer> {
        match entry.outcome(turn.tape)? {
            Some(Ok(result)) => return Ok(Answer::Now(Reply::Result(result))),
            Some(Err(fault)) => return Ok(Answer::Refused(Error::Failed(fault))),
            None => {}
        }
        let is_patient = handler.is_some() && timeout.is_none();
        let timeout = timeout.unwrap_or(self.settings.request_timeout);
        let until = turn.now.time + timeout;
        self.timers.set(until, Timer::WaitEnds(ticket));
        self.waits.by_ticket.insert(
            ticket,
            Wait { on: entry.seq, handler, timeout, until, is_patient, was_held_up: false },
        );
        self.waits.by_message.insert((entry.seq, ticket));
        if let Some(lease) = handler {
            self.waits.by_handler.insert((lease, ticket));
            self.adjust_clock(turn, lease.seq, |left, waits| (left, waits + 1));
            self.break_if_deadlocked(turn, ticket);
        }
        Ok(Answer::Later)
    }

    fn break_if_deadlocked(&mut self, turn: &mut Turn, ticket: Ticket) {
        let wait = &self.waits.by_ticket[&ticket];
        if let Some(cycle) = wait.handler.and_then(|handler| self.deadlock(handler.seq, wait.on)) {
            self.end_wait(turn, ticket, Err(Error::Deadlock { cycle }));
        }
    }

    /// For a message that has come to depend on more than it did when it was first waited for.
    pub(super) fn recheck_waits_on(&mut self, turn: &mut Turn, seq: Seq) {
        tickets_of(&self.waits.by_message, seq)
            .into_iter()
            .for_each(|ticket| self.break_if_deadlocked(turn, ticket));
    }

    fn end_wait(&mut self, turn: &mut Turn, ticket: Ticket, answer: Result<Reply>) {
        let Some(wait) = self.waits.by_ticket.remove(&ticket) else { return };
        self.timers.clear(wait.until, Timer::WaitEnds(ticket));
        self.waits.by_message.remove(&(wait.on, ticket));
        if let Some(lease) = wait.handler {
            self.waits.by_handler.remove(&(lease, ticket));
            self.adjust_clock(turn, lease.seq, |left, waits| (left, waits - 1));
        }
        turn.effects.push(Effect::Reply(ticket, answer));
    }

    pub(super) fn notify_outcome(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        outcome: &Result<&Json, Fault>,
    ) {
        for ticket in tickets_of(&self.waits.by_message, seq) {
            self.end_wait(
                turn,
                ticket,
                outcome.clone().cloned().map(Reply::Result).map_err(Error::Failed),
            );
        }
    }

    pub(super) fn give_up_wait(&mut self, turn: &mut Turn, ticket: Ticket) -> Result<()> {
        let Wait { on, handler, timeout, is_patient, was_held_up, .. } =
            self.waits.by_ticket[&ticket];
        let is_held_up = is_patient && self.is_held_up(on, turn.now.time);
        // One that was held up last time may only just have got going again.
        if is_held_up || was_held_up {
            let until = turn.now.time + timeout;
            self.timers.set(until, Timer::WaitEnds(ticket));
            self.waits.by_ticket.entry(ticket).and_modify(|wait| {
                (wait.until, wait.was_held_up) = (until, is_held_up);
            });
            return Ok(());
        }
        let error = Error::Timeout(timeout);
        self.end_wait(turn, ticket, Err(error.clone()));
        handler.map_or(Ok(()), |handler| {
            self.report_timeout(turn, handler.seq, on, &Fault::from(&error))
        })
    }

    /// Whether a message, or anything that it waits on, is parked or in an outage.
    fn is_held_up(&self, awaited: Seq, now: Time) -> bool {
        let (mut open, mut seen, mut examined) =
            (vec![awaited], BTreeSet::new(), HashSet::default());
        while let Some(seq) = open.pop() {
            let Some(entry) = self.ledger.get(seq).filter(|_| seen.insert(seq)) else { continue };
            if entry.phase == Phase::Parked || self.is_in_outage(entry, now) {
                return true;
            }
            open.extend(self.blockers(seq, &mut examined).into_iter().flatten());
        }
        false
    }

    /// Ends the waits of a handler whose attempt is over.
    pub(super) fn abandon_waits(&mut self, turn: &mut Turn, lease: LeaseId) {
        for ticket in tickets_of(&self.waits.by_handler, lease) {
            self.end_wait(turn, ticket, Err(Error::LeaseLost));
        }
    }

    pub(super) fn drained(&mut self, caller: &Caller, ticket: Ticket) -> Result<Answer> {
        let agent = self.agents.of_caller(caller)?;
        if self.is_drained(agent) {
            return Ok(Answer::Now(Reply::Done));
        }
        self.waits.drains.push((ticket, agent));
        Ok(Answer::Later)
    }

    fn is_drained(&self, agent: AgentId) -> bool {
        let pools = self.agents[agent].pools.iter().map(|(pool, _)| *pool);
        let serving =
            pools.filter(|id| self.router.pool(*id).is_some_and(|pool| pool.admits(agent)));
        !serving
            .flat_map(|pool| self.router.lanes_of(pool))
            .any(|lane| self.could_take(agent, &lane.route))
    }

    pub(super) fn notify_drained(&mut self, turn: &mut Turn) {
        let mut drains = std::mem::take(&mut self.waits.drains);
        let over = drains.extract_if(.., |(_, agent)| self.is_drained(*agent));
        turn.effects.extend(over.map(|(ticket, _)| Effect::Reply(ticket, Ok(Reply::Done))));
        self.waits.drains = drains;
    }

    pub(super) fn abandon_drains(&mut self, turn: &mut Turn, agent: AgentId) {
        let over = self.waits.drains.extract_if(.., |(_, draining)| *draining == agent);
        turn.effects.extend(over.map(|(ticket, _)| Effect::Reply(ticket, Err(Error::Closed))));
    }
}

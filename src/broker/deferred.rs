//! Calls that are put aside until their handler has got further: a tool call that may repeat an
//! effect, and a wait that would cut other steps off. They are decided afresh whenever it does.

use std::collections::{BTreeMap, BTreeSet};

use super::timers::Timer;
use super::{Answer, Broker, Effect, Ticket, Turn};
use crate::message::{AttemptOutcome, Caller, Command, Error, Fault, Result, Seq, Time};
use crate::stored::Ending;

#[derive(Default)]
pub(super) struct Deferred {
    by_handler: BTreeMap<Seq, Calls>,
    /// The handlers that have got further.
    stirred: BTreeSet<Seq>,
}

#[derive(Default)]
struct Calls {
    waiting: Vec<(Ticket, Caller, Command)>,
    /// The steps that those calls were made within, which cannot end before them.
    blocked: BTreeSet<Seq>,
    /// When the message is given up unless the handler gets further, and why.
    verdict: Option<(Time, Fault)>,
}

impl Broker {
    /// Puts a command aside if it must wait. One that is to be refused never must.
    pub(super) fn defer(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        ticket: Ticket,
        command: &Command,
    ) -> Result<bool> {
        let (sender, fault) = match command {
            Command::Publish { message, lease: Some(lease) }
            | Command::Request { message, lease: Some(lease), .. }
            | Command::Step { message, lease }
                if message.is_effect() && self.held(caller, *lease).is_ok() =>
            {
                let Some(fault) = self.divergence(turn, caller, lease.seq, message)? else {
                    return Ok(false);
                };
                (lease.seq, Some(fault))
            }
            Command::WaitFor { lease, name, .. }
                if self.held(caller, *lease).is_ok()
                    && self.has_busy_step(self.handler_of(lease.seq), Some(lease.seq))
                    && !self.has_signal(turn, lease.seq, name)? =>
            {
                (lease.seq, None)
            }
            _ => return Ok(false),
        };
        let (handler, blocked) =
            (self.handler_of(sender), self.enclosing(sender).collect::<Vec<_>>());
        let calls = self.deferred.by_handler.entry(handler).or_default();
        calls.blocked.extend(blocked);
        calls.waiting.push((ticket, caller.clone(), command.clone()));
        if let Some(fault) = fault.filter(|_| calls.verdict.is_none()) {
            let deadline = self.timers.agent_time(turn.now.time) + self.settings.divergence_wait;
            self.timers.set(deadline, Timer::Diverges(handler));
            calls.verdict = Some((deadline, fault));
        }
        Ok(true)
    }

    /// Whether a step of this handler is getting on with its work, apart from those around `waiter`.
    fn has_busy_step(&self, handler: Seq, waiter: Option<Seq>) -> bool {
        let mut idle: BTreeSet<Seq> =
            waiter.into_iter().flat_map(|waiter| self.enclosing(waiter)).chain([handler]).collect();
        idle.extend(
            self.deferred.by_handler.get(&handler).into_iter().flat_map(|calls| &calls.blocked),
        );
        idle.iter().flat_map(|parent| self.running_steps(*parent)).any(|step| !idle.contains(&step))
    }

    /// Has a handler's calls decided afresh, if it has any.
    pub(super) fn stir_deferred(&mut self, handler: Seq) {
        self.deferred
            .stirred
            .extend(self.deferred.by_handler.contains_key(&handler).then_some(handler));
    }

    /// Decides one handler's calls afresh. False if none has got further.
    pub(super) fn retry_deferred(&mut self, turn: &mut Turn) -> Result<bool> {
        let Some(handler) = self.deferred.stirred.pop_first() else { return Ok(false) };
        let Calls { waiting, verdict, .. } =
            self.deferred.by_handler.remove(&handler).unwrap_or_default();
        verdict
            .into_iter()
            .for_each(|(deadline, _)| self.timers.clear(deadline, Timer::Diverges(handler)));
        for (ticket, caller, mut command) in waiting {
            let answer = match self.handle(turn, &caller, ticket, &mut command) {
                Err(cause) if cause.is_storage_failure() => return Err(cause),
                Err(refusal) | Ok(Answer::Refused(refusal)) => Err(refusal),
                Ok(Answer::Now(reply)) => Ok(reply),
                Ok(_) => continue,
            };
            turn.effects.push(Effect::Reply(ticket, answer));
        }
        Ok(true)
    }

    pub(super) fn diverge(&mut self, turn: &mut Turn, seq: Seq) -> Result<()> {
        // It may be on its way to the earlier call. The lease bounds the wait.
        if self.has_busy_step(seq, None) {
            self.stir_deferred(seq);
            return Ok(());
        }
        let Some(Calls { waiting, verdict: Some((_, fault)), .. }) =
            self.deferred.by_handler.remove(&seq)
        else {
            unreachable!("the timer is cleared with the verdict");
        };
        for (ticket, ..) in waiting {
            turn.effects.push(Effect::Reply(ticket, Err(Error::Failed(fault.clone()))));
        }
        let (agent, lease) = (self.leases[&seq].agent, self.ledger[seq].lease());
        self.end_attempt(turn, seq, AttemptOutcome::Failed, Some(&fault.message));
        self.stop_handler(turn, agent, lease, "diverged");
        self.conclude(turn, seq, Ending::Dead, Err(fault))
    }
}

//! Steps that a handler runs itself.
//!
//! A step is a child message that is never routed. It is leased to its parent's handler on the spot,
//! takes no slot, and runs on that handler's clock. One that fails or is cut off is dead, but no
//! dead letter: it runs again when the handler next asks for it.

use super::publish::Parent;
use super::timers::Timer;
use super::{Answer, Broker, Turn};
use crate::message::{
    Ack, AttemptOutcome, Caller, Error, Failure, Fault, Json, LeaseId, Message, Reply, Result, Seq,
    Step, TargetKind,
};
use crate::stored::{Ending, Entry, Event, Phase, Rule, Term};

/// The code of a step that failed for good.
pub(super) const REFUSED: &str = "refused";
/// Ending a step ends those within it, by recursion.
const MOST_NESTED: usize = 32;

impl Broker {
    /// The message whose handler runs this step. For any other message, itself.
    pub(super) fn handler_of(&self, seq: Seq) -> Seq {
        self.enclosing(seq).last().unwrap_or(seq)
    }

    /// A step, the steps that it is within, and last its handler's message.
    pub(super) fn enclosing(&self, seq: Seq) -> impl Iterator<Item = Seq> {
        std::iter::successors(Some(seq), |seq| {
            self.ledger.get(*seq).filter(|entry| entry.is_step())?.parent()
        })
    }

    pub(super) fn running_steps(&self, parent: Seq) -> impl Iterator<Item = Seq> {
        self.lookups.steps(parent).filter(|step| self.ledger[*step].phase == Phase::Leased)
    }

    pub(super) fn begin_step(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        message: &mut Message,
        lease: LeaseId,
    ) -> Result<Answer> {
        let sender = self.held(caller, lease)?;
        let agent = sender.attempts.last().expect("it is leased").agent.clone();
        check_unrouted(message)?;
        if self.enclosing(lease.seq).count() > MOST_NESTED {
            return Err(Error::Invalid(format!("steps nest at most {MOST_NESTED} deep")));
        }
        message.source = Some(agent.to_string());
        let step = self.admit_step(turn, caller, message, lease.seq, Some(lease.seq))?;
        let (seq, id) = (step.seq, std::mem::take(&mut message.id));
        match step.outcome(turn.tape)? {
            Some(Ok(result)) => {
                return Ok(Answer::Now(Reply::Step(Step {
                    id,
                    lease: None,
                    result: Some(result),
                })));
            }
            // A limit stopped one that never ran, which asking again must not get around.
            Some(Err(fault))
                if step.is_finished()
                    || step.attempts.is_empty()
                    || self.was_made_good(turn, lease.seq, seq)? =>
            {
                return Ok(Answer::Refused(Error::Failed(fault)));
            }
            // The first answer was lost.
            None if step.phase == Phase::Leased => {}
            _ => {
                // What a step did before it failed must be repeated, as an earlier attempt's must.
                let handler = self.handler_of(seq);
                self.leases
                    .entry(handler)
                    .and_modify(|lease| lease.has_caught_up &= step.attempts.is_empty());
                self.emit(turn, Event::Delivered { seq, agent, pin: None });
                self.emit(turn, Event::Acked { seq, stage: Ack::Accepted });
            }
        }
        let lease = Some(self.ledger[seq].lease());
        Ok(Answer::Now(Reply::Step(Step { id, lease, result: None })))
    }

    /// Stores a step of `parent` unless it is known, and notes it as a call of `sender`.
    pub(super) fn admit_step(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        message: &mut Message,
        parent: Seq,
        sender: Option<Seq>,
    ) -> Result<Entry> {
        self.settings.check_message(message)?;
        // It is the parent's, whichever agent has that now.
        let bus = Caller::admin_of(caller.namespace.clone());
        // Otherwise anyone who could guess the id could forge the result.
        if self
            .find(turn, bus.key(&message.id))?
            .is_some_and(|known| !known.is_step() || known.parent() != Some(parent))
        {
            return Err(Error::Conflict(format!("id: {:?} is already used", message.id)));
        }
        let inherited = Parent::of(&self.ledger[parent], turn)?;
        let mut draft = self.draft_addressed(turn, &bus, message, Some(&inherited), |_| None)?;
        // A prompt may quote anything that its agent can read, so only that agent reads it back.
        draft.route.guard.0.extend(draft.message.source.is_some().then_some(Rule::Admin));
        draft.terms.push(Term::IsStep);
        let seq = self.admit(turn, draft, sender)?;
        Ok(self.entry(turn, seq)?.expect("the step was just stored or found"))
    }

    pub(super) fn complete_step(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        result: &Json,
        is_result_alone: bool,
    ) -> Result<Answer> {
        if !is_result_alone {
            return Err(Error::Invalid(
                "a step ends with a result alone, and no `send` or `context`".into(),
            ));
        }
        self.observe_step(seq, result);
        self.record_attempt_end(turn, seq, AttemptOutcome::Done, None);
        self.conclude(turn, seq, Ending::Done, Ok(result)).map(|()| Answer::Now(Reply::Done))
    }

    pub(super) fn fail_step(&mut self, turn: &mut Turn, seq: Seq, failure: Failure) {
        let outcome =
            if failure.unavailable { AttemptOutcome::Unavailable } else { AttemptOutcome::Failed };
        self.record_attempt_end(turn, seq, outcome, Some(&failure.error));
        let fault = Fault::new(
            if failure.retry { outcome.to_string() } else { REFUSED.into() },
            failure.error,
        );
        self.conclude_step(turn, seq, Ending::Dead, Err(fault));
    }

    pub(super) fn abandon_step(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        lease: LeaseId,
    ) -> Result<()> {
        if !self.held(caller, lease)?.is_step() {
            return Err(Error::Invalid("lease: only a step can be abandoned".into()));
        }
        self.cut_off(turn, lease.seq);
        Ok(())
    }

    /// Ends the steps that are still running as their parent's attempt ends.
    pub(super) fn cut_off_steps(&mut self, turn: &mut Turn, parent: Seq) {
        for step in self.running_steps(parent).collect::<Vec<_>>() {
            self.cut_off(turn, step);
        }
    }

    fn cut_off(&mut self, turn: &mut Turn, step: Seq) {
        self.record_attempt_end(turn, step, AttemptOutcome::Cancelled, None);
        let fault = Fault::new("cut_off", "its handler ended before it did");
        self.conclude_step(turn, step, Ending::Dead, Err(fault));
    }

    /// Finishes the steps that nobody will ask for again. Each keeps its own fault, for replay.
    pub(super) fn close_steps(&mut self, turn: &mut Turn, parent: Seq) -> Result<()> {
        for step in self.lookups.steps(parent).collect::<Vec<_>>() {
            let fault = self.ledger[step].outcome(turn.tape)?.and_then(Result::err);
            let fault = fault
                .unwrap_or_else(|| Fault::new("cancelled", "its handler ended before it came"));
            self.conclude(turn, step, Ending::Cancelled, Err(fault))?;
        }
        Ok(())
    }

    pub(super) fn conclude_step(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        how: Ending,
        outcome: Result<&Json, Fault>,
    ) {
        let step = &self.ledger[seq];
        step.expires()
            .into_iter()
            .for_each(|deadline| self.timers.clear(deadline, Timer::Expires(seq)));
        if how != Ending::Dead {
            self.lookups.remove(step);
        }
        self.note_progress(turn, seq);
        self.record_ending(turn, seq, how, outcome);
    }

    /// Picks a step up after a restart.
    pub(super) fn resume_step(&mut self, turn: &mut Turn, seq: Seq) -> Result<()> {
        let Some(step) = self.ledger.get(seq) else { return Ok(()) };
        // Only a repair can have parted a step from its parent, or from its parent's attempt.
        match step.parent().and_then(|parent| self.ledger.get(parent)).map(|parent| parent.phase) {
            None => return self.cancel_one(turn, seq),
            Some(parent) if step.phase == Phase::Leased && parent != Phase::Leased => {
                self.cut_off(turn, seq)
            }
            Some(_) => step
                .expires()
                .into_iter()
                .for_each(|deadline| self.timers.set(deadline, Timer::Expires(seq))),
        }
        Ok(())
    }
}

/// A step runs here and now, so nothing that says where or when can hold for it.
fn check_unrouted(message: &Message) -> Result<()> {
    let routing = [
        (
            "target",
            message.target.kind != TargetKind::Capability || message.target.namespace.is_some(),
        ),
        ("after", !message.after.is_empty()),
        ("scope_id", message.scope_id.is_some()),
        ("context_ref", message.context_ref.is_some()),
        ("attachments", !message.attachments.is_empty()),
        ("reply_to", message.reply_to.is_some()),
        ("order_key", message.order_key.is_some()),
        ("deliver_at", message.deliver_at.is_some()),
        ("expires_at", message.expires_at.is_some()),
    ];
    match routing.into_iter().find(|(_, is_set)| *is_set) {
        Some((field, _)) => Err(Error::Invalid(format!(
            "{field}: a step runs where and as its handler does, and its target is a capability that only names it"
        ))),
        None => Ok(()),
    }
}

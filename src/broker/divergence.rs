//! No effect twice in other words.
//!
//! A retry that calls a tool anew, while it has not repeated a call to that tool that an earlier
//! attempt made, may be rewording that call. It may also just be making its calls in another order,
//! so the new call is [deferred](super::deferred) before the message is given up.

use foldhash::HashSet;

use super::steps::REFUSED;
use super::{Broker, Turn};
use crate::message::{AttemptOutcome, Caller, Fault, Message, Result, Seq, Target};
use crate::stored::{Attempt, Entry, Phase, Term};

impl Broker {
    /// The fault for the handler, if making this call now could repeat an effect.
    pub(super) fn divergence(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        sender: Seq,
        call: &Message,
    ) -> Result<Option<Fault>> {
        let handler = self.handler_of(sender);
        if self.enclosing(sender).all(|seq| self.ledger[seq].attempts.len() < 2)
            || self.leases[&handler].has_caught_up
            || self.find(turn, caller.key(&call.id))?.is_some()
        {
            return Ok(None);
        }
        let effects = self.unrepeated_effects(turn, handler)?;
        self.leases.entry(handler).and_modify(|lease| lease.has_caught_up = effects.is_empty());
        let earlier =
            effects.iter().find(|effect| self.is_same_tool(&effect.route.target, &call.target));
        let Some(earlier) = earlier else { return Ok(None) };
        Ok(Some(Fault::new(
            "diverged",
            format!(
                "the retry called {} with new arguments, in place of call {} of an earlier attempt",
                call.target.name,
                earlier.message(turn.tape)?.id,
            ),
        )))
    }

    /// Whether the handler had gone on from a tool call that failed, and called that tool again.
    /// Running the first now could have the effect twice.
    pub(super) fn was_made_good(&self, turn: &mut Turn, sender: Seq, dead: Seq) -> Result<bool> {
        let dead = &self.ledger[dead];
        let (Phase::Ended { at: died, .. }, true) = (dead.phase, dead.has(Term::IsEffect)) else {
            return Ok(false);
        };
        let is_cut_off = dead
            .attempts
            .last()
            .is_some_and(|attempt| attempt.outcome() == Some(AttemptOutcome::Cancelled));
        let follows = |effect: &Entry| {
            effect.published >= died
                && effect.seq > dead.seq
                && self.is_same_tool(&effect.route.target, &dead.route.target)
        };
        Ok(!is_cut_off
            && self.unrepeated_effects(turn, self.handler_of(sender))?.iter().any(follows))
    }

    fn is_same_tool(&self, one: &Target, other: &Target) -> bool {
        let [one, other] = [one, other]
            .map(|target| self.settings.canonical(&target.name).unwrap_or(&target.name));
        one == other
    }

    /// The tool calls of earlier attempts that may have changed something, and that this attempt
    /// has not asked for. Those within a step count too, until it is asked for and has succeeded.
    fn unrepeated_effects(&self, turn: &mut Turn, handler: Seq) -> Result<Vec<Entry>> {
        let (mut asked, mut running) = (HashSet::default(), vec![handler]);
        while let Some(sender) = running.pop() {
            asked.extend(
                self.ledger[sender]
                    .attempts
                    .last()
                    .into_iter()
                    .flat_map(|attempt| &attempt.calls)
                    .copied(),
            );
            running.extend(self.lookups.steps(sender).filter(|step| asked.contains(step)));
        }
        let calls_of = |entry: &Entry| {
            entry.attempts.iter().flat_map(|attempt| attempt.calls.clone()).collect::<Vec<_>>()
        };
        let (mut open, mut seen, mut effects) =
            (calls_of(&self.ledger[handler]), HashSet::default(), Vec::new());
        while let Some(seq) = open.pop() {
            let is_settled = asked.contains(&seq) && self.ledger.get(seq).is_none();
            if is_settled || !seen.insert(seq) {
                continue;
            }
            let Some(call) = self.entry(turn, seq)? else { continue };
            if call.is_step() {
                open.extend(calls_of(&call));
            }
            if call.has(Term::IsEffect) && !asked.contains(&seq) && may_have_happened(turn, &call)?
            {
                effects.push(call);
            }
        }
        Ok(effects)
    }
}

/// Only a tool that refused the call, or never got to it, is known to have done nothing. One that
/// failed in any other way may have timed out just after its effect.
fn may_have_happened(turn: &Turn, call: &Entry) -> Result<bool> {
    let Some(Err(fault)) = call.outcome(turn.tape)? else { return Ok(true) };
    let ran: Vec<_> = call
        .attempts
        .iter()
        .map(Attempt::outcome)
        .filter(|outcome| *outcome != Some(AttemptOutcome::Unavailable))
        .collect();
    // A routed call that is dead after one failure was not to be retried.
    let was_refused =
        ran == [Some(AttemptOutcome::Failed)] && (!call.is_step() || fault.code == REFUSED);
    Ok(!ran.is_empty() && !was_refused)
}

//! No effect twice in other words.
//!
//! A retry that calls a tool anew, while it has not repeated a call to that tool that an earlier
//! attempt made, may be rewording that call. It may also just be making its calls in another order,
//! so the new call is [deferred](super::deferred) before the message is given up.

use foldhash::HashSet;

use super::{Broker, Turn};
use crate::message::{AttemptOutcome, Caller, Fault, Message, Result, Seq};
use crate::stored::{Ending, Entry, Phase, Term};

impl Broker {
    /// The fault for the handler, if making this call now could repeat an effect.
    pub(super) fn divergence(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        handler: Seq,
        call: &Message,
    ) -> Result<Option<Fault>> {
        if self.ledger[handler].attempts.len() < 2
            || self.leases[&handler].has_caught_up
            || self.find(turn, caller.key(&call.id))?.is_some()
        {
            return Ok(None);
        }
        let effects = self.unrepeated_effects(turn, handler)?;
        self.leases.entry(handler).and_modify(|lease| lease.has_caught_up = effects.is_empty());
        let tool = |name: &String| self.settings.canonical(name).unwrap_or(name).clone();
        let earlier = effects
            .iter()
            .find(|effect| tool(&effect.route.target.name) == tool(&call.target.name));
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

    /// Whether the handler had asked again for a tool call that died, and that second call
    /// succeeded. Running the dead one now would have its effect twice.
    pub(super) fn was_made_good(&self, turn: &mut Turn, sender: Seq, dead: Seq) -> Result<bool> {
        let dead = &self.ledger[dead];
        let (Phase::Ended { at: died, .. }, true) = (dead.phase, dead.has(Term::IsEffect)) else {
            return Ok(false);
        };
        let call = dead.message(turn.tape)?;
        for effect in self.unrepeated_effects(turn, self.handler_of(sender))? {
            if effect.published >= died
                && effect.seq > dead.seq
                && call.differs_in(&effect.message(turn.tape)?).is_none()
            {
                return Ok(true);
            }
        }
        Ok(false)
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
            if call.has(Term::IsEffect) && !asked.contains(&seq) && may_have_happened(&call) {
                effects.push(call);
            }
        }
        Ok(effects)
    }
}

/// Only a tool that said it had failed, or never began, is known to have done nothing.
fn may_have_happened(call: &Entry) -> bool {
    use AttemptOutcome::{Failed, Unavailable};
    matches!(call.ending(), None | Some(Ending::Done))
        || call
            .attempts
            .iter()
            .any(|attempt| !matches!(attempt.outcome(), Some(Failed | Unavailable)))
}

//! How messages end, and who is told.

use std::borrow::Cow;

use foldhash::HashMap;
use serde_json::json;

use super::publish::{Draft, Parent, check_repeat};
use super::{Answer, Broker, Turn};
use crate::message::{
    AttemptOutcome, Caller, ContextChange, Error, Fault, Json, LeaseId, Message, Reply, Result,
    Seq, topic,
};
use crate::stored::{Ending, Event, Fact, Guard, Phase, Rule, Term};

impl Broker {
    /// Stores the result, the follow-up messages and the context's next version in one frame.
    pub(super) fn complete(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        lease: LeaseId,
        result: &Json,
        send: &mut [Message],
        context: Option<&ContextChange>,
    ) -> Result<Answer> {
        let Ok(entry) = self.held(caller, lease) else {
            return match self.past_outcome(turn, caller, lease)? {
                Some(AttemptOutcome::Done) => Ok(Answer::Now(Reply::Done)),
                _ => Err(Error::LeaseLost),
            };
        };
        let seq = entry.seq;
        self.settings.check_completion(result, send, context)?;
        if entry.is_step() {
            return self.complete_step(turn, seq, result, send.is_empty() && context.is_none());
        }
        let (context_pin, readers) =
            (entry.conversation().zip(entry.pin()), entry.route.guard.readers().cloned());
        let drafts = self.draft_follow_ups(turn, caller, seq, send)?;
        if let Some(change) = context {
            let Some((conversation, pin)) = context_pin else {
                return Err(Error::Invalid(
                    "context: the message has no context_ref to change".into(),
                ));
            };
            self.require_context_access(caller, conversation)?;
            let has_listeners = self.topics.has_any(&caller.namespace, topic::CONTEXT);
            let reference = has_listeners
                .then(|| self.ledger[seq].message(turn.tape))
                .transpose()?
                .and_then(|message| message.context_ref);
            match self.advance_context(
                turn,
                conversation,
                pin.version,
                change,
                pin.version + 1,
                None,
            ) {
                Err(stale @ Error::StaleContext { .. }) => {
                    self.change_uses(seq, |broker| {
                        broker.end_attempt(turn, seq, AttemptOutcome::StaleContext, None)
                    });
                    self.requeue(turn, seq, None, false);
                    return Ok(Answer::Refused(stale));
                }
                written => written?,
            };
            // A conversation that starts in a restricted message is no more readable than that.
            if let Some(readers) =
                readers.filter(|_| pin.version == 0 && self.context_guard(conversation).is_none())
            {
                let author = self.ledger[seq].route.guard.author().map(Rule::Author);
                self.note(
                    turn,
                    Fact::ContextGuard(
                        conversation,
                        Guard(author.into_iter().chain([Rule::Access(readers)]).collect()),
                    ),
                );
            }
            if let Some(reference) = reference {
                self.announce_version(turn, caller, &reference.conversation_id, pin.version + 1)?;
            }
        }
        for draft in drafts {
            self.admit(turn, draft, Some(seq))?;
        }
        self.end_attempt(turn, seq, AttemptOutcome::Done, None);
        self.conclude(turn, seq, Ending::Done, Ok(result))?;
        Ok(Answer::Now(Reply::Done))
    }

    fn draft_follow_ups<'a>(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        seq: Seq,
        messages: &'a mut [Message],
    ) -> Result<Vec<Draft<'a>>> {
        if messages.is_empty() {
            return Ok(Vec::new());
        }
        let parent = Parent::of(&self.ledger[seq], turn)?;
        let mut drafts: Vec<Draft> = Vec::with_capacity(messages.len());
        let mut first_with_id = HashMap::default();
        for (place, message) in messages.iter_mut().enumerate() {
            let draft = self.draft(turn, caller, message, Some(&parent), |id| {
                first_with_id.get(&id).map(|place: &usize| drafts[*place].route.guard.clone())
            });
            let draft = draft.map_err(|error| error.within(format_args!("send[{place}]")))?;
            if let Some(first) = drafts.get(*first_with_id.entry(draft.id).or_insert(place)) {
                check_repeat(draft.message, first.message)?;
            }
            drafts.push(draft);
        }
        Ok(drafts)
    }

    /// Ends a message that has no running attempt, and tells all who wait on it.
    pub(super) fn conclude(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        how: Ending,
        outcome: Result<&Json, Fault>,
    ) -> Result<()> {
        if how != Ending::Dead {
            self.close_steps(turn, seq)?;
        }
        if self.ledger[seq].is_step() {
            self.conclude_step(turn, seq, how, outcome);
            return Ok(());
        }
        let entry = &self.ledger[seq];
        let (phase, wants_reply) = (entry.phase, entry.has(Term::WantsReply));
        if how == Ending::Dead {
            self.lookups.dead.insert(seq);
        } else {
            self.lookups.remove(entry);
        }
        if let Phase::Ended { .. } = phase {
            self.lookups.dead.remove(&seq);
        } else {
            if wants_reply {
                self.send_reply(turn, seq, how, content_of(&outcome).into_owned())?;
            }
            if let (Ending::Dead, Err(fault)) = (how, &outcome) {
                self.announce(
                    turn,
                    topic::DEAD,
                    seq,
                    &json!({"event": "dead_letter", "error": fault}),
                )?;
            }
            if phase != Phase::Leased {
                self.unschedule(seq);
            }
            self.delist(turn, seq);
        }
        self.record_ending(turn, seq, how, outcome);
        Ok(())
    }

    pub(super) fn record_ending(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        how: Ending,
        outcome: Result<&Json, Fault>,
    ) {
        if let Ok(result) = outcome {
            self.pin_returned(turn, seq, result);
        }
        let (id, extent) = (self.ledger[seq].id, turn.attach(&content_of(&outcome)));
        self.emit(turn, Event::Ended { seq, how, outcome: extent });
        self.notify_outcome(turn, seq, &outcome);
        self.end_watches(turn, seq);
        self.wake_dependents(turn, id);
    }
}

fn content_of<'a>(outcome: &Result<&'a Json, Fault>) -> Cow<'a, Json> {
    outcome
        .as_ref()
        .map_or_else(|fault| Cow::Owned(Json::of(fault)), |result| Cow::Borrowed(*result))
}

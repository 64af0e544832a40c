//! How messages end, and who is told.

use std::borrow::Cow;

use foldhash::HashMap;

use super::publish::{Draft, Parent, check_repeat};
use super::{Answer, Broker, Turn};
use crate::message::{
    AttemptOutcome, Caller, ContextChange, Error, Fault, Json, Key, LeaseId, Message, Reply,
    Result, Seq, kind,
};
use crate::stored::{Ending, Event, Phase, Term};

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
        let drafts = self.draft_follow_ups(turn, caller, seq, send)?;
        if let Some(change) = context {
            let (Some(conversation), Some(pin)) = (entry.conversation(), entry.pin()) else {
                return Err(Error::Invalid(
                    "context: the message has no context_ref to change".into(),
                ));
            };
            match self.advance_context(turn, conversation, pin.version, change, None) {
                Err(stale @ Error::StaleContext { .. }) => {
                    // The event drops its pin.
                    self.lookups.remove(&self.ledger[seq]);
                    self.end_attempt(turn, seq, AttemptOutcome::StaleContext, None);
                    self.lookups.add(&self.ledger[seq]);
                    self.requeue(turn, seq, None, false);
                    return Ok(Answer::Refused(stale));
                }
                written => written?,
            };
        }
        for draft in &drafts {
            self.admit(turn, caller, draft, Some(seq));
        }
        self.end_attempt(turn, seq, AttemptOutcome::Done, None);
        self.conclude(turn, seq, Ending::Done, Ok(result))?;
        Ok(Answer::Now(Reply::Done))
    }

    fn draft_follow_ups<'a>(
        &self,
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
            let draft = self.draft(turn, caller, message, Some(&parent));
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
        let content = outcome
            .as_ref()
            .map_or_else(|fault| Cow::Owned(Json::of(fault)), |result| Cow::Borrowed(*result));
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
                self.send_reply(turn, seq, how, Json::clone(&content))?;
            }
            if phase != Phase::Leased {
                self.unschedule(seq);
            }
            self.delist(turn, seq);
        }
        let extent = turn.attach(&content);
        self.emit(turn, Event::Ended { seq, how, outcome: extent });
        self.notify_outcome(turn, seq, &outcome);
        Ok(())
    }

    fn send_reply(&mut self, turn: &mut Turn, seq: Seq, how: Ending, content: Json) -> Result<()> {
        let entry = &self.ledger[seq];
        let parent = Parent::of(entry, turn)?;
        let Some(target) = parent.message.reply_to.clone() else { return Ok(()) };
        // A redriven message ends more than once, and each ending has its own reply.
        let id =
            Key::of(&[&parent.message.id, "reply", &self.ledger.totals().last_seq.to_string()])
                .to_id();
        let kind = if how == Ending::Done { kind::TASK_RESPONSE } else { kind::ERROR };
        let mut reply = Message::new(target, content).with_id(id).with_kind(kind);
        reply.source = entry.attempts.last().map(|attempt| attempt.agent.to_string());
        reply.priority = Some(entry.priority);
        let bus = Caller::admin_of(entry.route.namespace.clone());
        let mut draft = self.draft_unchecked(turn, &bus, &mut reply, Some(&parent))?;
        draft.terms.push(Term::IsReply);
        self.admit(turn, &bus, &draft, None);
        Ok(())
    }
}

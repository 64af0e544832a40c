//! Taking messages in: inheritance, limits and idempotency.

use std::sync::Arc;

use super::{Broker, Turn};
use crate::message::{
    Caller, ContextRef, Error, Key, LeaseId, Message, Published, Receipt, Result, Seq, seconds,
};
use crate::stored::{Entry, Event, Phase, Route, Term};

/// A message that has passed every check, and is not yet stored.
pub(super) struct Draft<'a> {
    pub message: &'a mut Message,
    pub id: Key,
    pub terms: Vec<Term>,
    /// The message that already has this id.
    pub known: Option<Box<Entry>>,
}

/// What a message hands down to those that its handler sends.
pub(super) struct Parent {
    link: Term,
    pub message: Message,
}

impl Parent {
    pub fn of(entry: &Entry, turn: &Turn) -> Result<Self> {
        let link = Term::Parent {
            seq: entry.seq,
            root: entry.root(),
            hops: entry.hops().saturating_add(1),
        };
        Ok(Self { link, message: entry.message(turn.tape)? })
    }
}

impl Broker {
    pub(super) fn publish(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        message: &mut Message,
        lease: Option<LeaseId>,
    ) -> Result<Receipt> {
        let sender = lease.map(|lease| self.held(caller, lease)).transpose()?;
        let parent = sender.map(|entry| Parent::of(entry, turn)).transpose()?;
        let draft = self.draft(turn, caller, message, parent.as_ref())?;
        let mut receipt = Receipt {
            id: String::new(),
            seq: Seq::MIN,
            duplicate: false,
            state: None,
            result: None,
        };
        if let Some(known) = &draft.known {
            receipt.duplicate = true;
            receipt.state = Some(known.state());
            receipt.result = known.outcome(turn.tape)?.and_then(Result::ok);
        }
        receipt.seq = self.admit(turn, caller, &draft, lease.map(LeaseId::seq));
        Ok(Receipt { id: std::mem::take(&mut draft.message.id), ..receipt })
    }

    pub(super) fn publish_all(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        messages: &mut [Message],
    ) -> Result<Published> {
        let mut receipts = Vec::with_capacity(messages.len());
        for message in messages {
            match self.publish(turn, caller, message, None) {
                Ok(receipt) => receipts.push(receipt),
                Err(error) if error.is_storage_failure() => return Err(error),
                Err(refusal) => return Ok(Published { receipts, refused: Some(refusal) }),
            }
            // So that damage to one frame costs one message.
            turn.tape.end_frame();
        }
        Ok(Published { receipts, refused: None })
    }

    /// Checks a message and works out its terms. `sender` is the message being handled, if any.
    pub(super) fn draft<'a>(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        message: &'a mut Message,
        sender: Option<&Parent>,
    ) -> Result<Draft<'a>> {
        self.settings.check_message(message)?;
        if let Some(agent) = &caller.agent
            && *message.source.get_or_insert_with(|| agent.to_string()) != **agent
        {
            return Err(Error::Forbidden(format!(
                "source: {agent:?} cannot send under another name"
            )));
        }
        self.draft_unchecked(turn, caller, message, sender)
    }

    /// For the bus's own messages, which no limit may refuse.
    pub(super) fn draft_unchecked<'a>(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        message: &'a mut Message,
        sender: Option<&Parent>,
    ) -> Result<Draft<'a>> {
        let id = caller.key(&message.id);
        if let Some(known) = self.find(turn, id)? {
            check_repeat(message, &known.message(turn.tape)?)?;
            return Ok(Draft { message, id, terms: Vec::new(), known: Some(Box::new(known)) });
        }
        let named_parent = match message.parent_id.as_deref().filter(|_| sender.is_none()) {
            Some(id) => self
                .find(turn, caller.key(id))?
                .map(|entry| Parent::of(&entry, turn))
                .transpose()?,
            None => None,
        };
        let parent = sender.or(named_parent.as_ref());
        if let Some(parent) = parent {
            inherit(message, &parent.message);
        }
        message.trace_id.take_if(|trace| *trace == message.id);

        let mut terms = Vec::new();
        terms.extend(parent.map(|parent| parent.link));
        terms.extend(message.trace_id.as_ref().map(|trace| Term::Trace(caller.key(trace))));
        if let Some(ttl) = message.ttl_seconds {
            terms.push(Term::TtlMicros(
                seconds("ttl_seconds", ttl)?.as_micros().try_into().unwrap_or(u64::MAX),
            ));
        }
        terms.extend(message.max_retries.map(Term::MaxRetries));
        terms.extend(message.deliver_at.map(|wall| Term::NotBefore(turn.now.time_of(wall))));
        terms.extend(message.expires_at.map(|wall| Term::Expires(turn.now.time_of(wall))));
        terms.extend(message.order_key.as_ref().map(|key| Term::Order(caller.key(key))));
        terms.extend(message.reply_to.as_ref().map(|_| Term::WantsReply));
        if let Some(ContextRef { conversation_id, snapshot_version }) = &message.context_ref {
            terms.push(Term::Conversation(caller.key(conversation_id)));
            if snapshot_version.is_some() {
                terms.push(Term::Pinned(self.resolve_version(
                    turn,
                    caller,
                    conversation_id,
                    *snapshot_version,
                )?));
            }
        }
        Ok(Draft { message, id, terms, known: None })
    }

    /// Stores a draft unless its id is known, and notes it as a call of `sender`'s attempt.
    pub(super) fn admit(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        draft: &Draft,
        sender: Option<Seq>,
    ) -> Seq {
        let known =
            draft.known.as_deref().or_else(|| self.ledger.by_id(draft.id)).map(|entry| entry.seq);
        let seq = known.unwrap_or_else(|| self.store(turn, caller, draft));
        if let Some(sender) = sender {
            self.emit(turn, Event::Called { seq: sender, child: seq });
        }
        seq
    }

    fn store(&mut self, turn: &mut Turn, caller: &Caller, draft: &Draft) -> Seq {
        let (seq, created) = (self.ledger.totals().last_seq.next(), turn.now.wall());
        let entry = Box::new(Entry {
            seq,
            id: draft.id,
            route: Arc::new(Route {
                namespace: caller.namespace.clone(),
                target: draft.message.target.clone(),
            }),
            priority: draft.message.priority.unwrap_or(self.settings.priority),
            published: turn.now.time,
            envelope: turn.tape.attach(&mut |out| draft.message.encode_into(created, out)),
            phase: Phase::Queued,
            spent: 0,
            terms: draft.terms.as_slice().into(),
            attempts: Vec::new(),
        });
        self.lookups.add(&entry);
        self.emit(turn, Event::Stored(entry));
        self.enlist(seq);
        self.schedule(turn, seq);
        seq
    }
}

/// A known id must stand for the same message.
pub(super) fn check_repeat(message: &Message, first: &Message) -> Result<()> {
    match message.differs_in(first) {
        Some(field) => Err(Error::Conflict(format!(
            "id: {:?} is already used, with another {field}",
            message.id
        ))),
        None => Ok(()),
    }
}

fn inherit(message: &mut Message, parent: &Message) {
    message.parent_id = Some(parent.id.clone());
    message.trace_id = message.trace_id.take().or_else(|| parent.trace_id.clone());
    if message.context_ref.is_none() {
        let conversation =
            parent.context_ref.as_ref().map(|context| context.conversation_id.clone());
        message.context_ref = conversation
            .map(|conversation_id| ContextRef { conversation_id, snapshot_version: None });
    }
}

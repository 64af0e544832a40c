//! Taking messages in: inheritance, checks and idempotency.

use std::sync::Arc;

use super::{Broker, Turn};
use crate::message::{
    Caller, ContextRef, Error, Fault, Key, LeaseId, Message, Published, Receipt, Result, Seq,
    TargetKind, kind, seconds,
};
use crate::stored::{Ending, Entry, Event, Guard, Phase, Route, Rule, Term};

const TRACE_CONTEXT: [&str; 2] = ["traceparent", "tracestate"];

/// A message that has passed every check, and is not yet stored.
pub(super) struct Draft<'a> {
    pub message: &'a mut Message,
    pub id: Key,
    pub route: Route,
    pub terms: Vec<Term>,
    /// The message that already has this id.
    pub known: Option<Box<Entry>>,
}

/// What a message hands down to those that its handler sends.
pub(super) struct Parent {
    pub terms: Vec<Term>,
    pub route: Arc<Route>,
    pub message: Message,
}

impl Parent {
    pub fn of(entry: &Entry, turn: &Turn) -> Result<Self> {
        let link = Term::Parent {
            seq: entry.seq,
            root: entry.root(),
            hops: entry.hops().saturating_add(1),
        };
        let terms =
            [link].into_iter().chain(entry.has(Term::IsNotice).then_some(Term::IsNotice)).collect();
        Ok(Self { terms, route: entry.route.clone(), message: entry.message(turn.tape)? })
    }
}

impl Broker {
    pub(super) fn publish(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        message: &mut Message,
        lease: Option<LeaseId>,
        is_awaited: bool,
    ) -> Result<Receipt> {
        let sender = lease.map(|lease| self.held(caller, lease)).transpose()?;
        let parent = sender.map(|entry| Parent::of(entry, turn)).transpose()?;
        let mut draft = self.draft(turn, caller, message, parent.as_ref(), |_| None)?;
        draft.terms.extend(is_awaited.then_some(Term::IsAwaited));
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
        } else if lease.is_none() && !draft.terms.contains(&Term::IsControl) {
            self.require_room(&draft.route)?;
        }
        receipt.seq = self.admit(turn, draft, lease.map(LeaseId::seq))?;
        Ok(Receipt { id: std::mem::take(&mut message.id), ..receipt })
    }

    pub(super) fn publish_all(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        messages: &mut [Message],
    ) -> Result<Published> {
        let mut receipts = Vec::with_capacity(messages.len());
        for message in messages {
            match self.publish(turn, caller, message, None, false) {
                Ok(receipt) => receipts.push(receipt),
                Err(error) if error.is_storage_failure() => return Err(error),
                Err(refusal) => return Ok(Published { receipts, refused: Some(refusal) }),
            }
            // So that damage to one frame costs one message.
            turn.tape.end_frame();
        }
        Ok(Published { receipts, refused: None })
    }

    /// Checks a caller's message. `sender` is the message being handled, if any, and `alongside`
    /// gives the guards of the messages that are about to be stored with this one.
    pub(super) fn draft<'a>(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        message: &'a mut Message,
        sender: Option<&Parent>,
        alongside: impl Fn(Key) -> Option<Guard>,
    ) -> Result<Draft<'a>> {
        self.settings.check_message(message)?;
        self.address(caller, message)?;
        self.draft_addressed(turn, caller, message, sender, alongside)
    }

    /// As [`Broker::draft`], for a message whose form, source and target are settled.
    pub(super) fn draft_addressed<'a>(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        message: &'a mut Message,
        sender: Option<&Parent>,
        alongside: impl Fn(Key) -> Option<Guard>,
    ) -> Result<Draft<'a>> {
        let id = caller.key(&message.id);
        if let Some(known) = self.find(turn, id)? {
            let route = Route::clone(&known.route);
            match self.joined(turn, known.clone())?.filter(|_| self.may_read(caller, &known)) {
                Some(first) => check_repeat(message, &first.message(turn.tape)?)?,
                None => {
                    return Err(Error::Conflict(format!("id: {:?} is already used", message.id)));
                }
            }
            return Ok(Draft {
                message,
                id,
                route,
                terms: Vec::new(),
                known: Some(Box::new(known)),
            });
        }
        let named_parent = match message.parent_id.as_deref().filter(|_| sender.is_none()) {
            Some(id) => {
                self.visible(turn, caller, id)?.map(|entry| Parent::of(&entry, turn)).transpose()?
            }
            None => None,
        };
        let parent = sender.or(named_parent.as_ref());
        parent.into_iter().for_each(|parent| inherit(message, parent, caller));
        self.check_references(caller, message)?;

        let scope = message.scope_id.as_deref().map(|scope| caller.key(scope));
        let mut guard = self.guard(caller, message.source.as_deref(), scope, &message.access_scope);
        // A step quotes its parent, so it is no more readable than that.
        let inherited = parent
            .and_then(|parent| parent.route.guard.readers())
            .filter(|_| guard.readers().is_none());
        guard.0.extend(inherited.cloned().map(Rule::Private));
        // Likewise it will hold the outcomes that it waits for, which its handler alone is then shown.
        let mut holds_secrets = false;
        for id in &message.after {
            let stored = || self.named(turn, caller, id).map(|entry| entry.route.guard.clone());
            let awaited = alongside(caller.key(id))
                .map_or_else(stored, Ok)
                .map_err(|error| error.within("after"))?;
            holds_secrets |= awaited
                .0
                .iter()
                .any(|rule| !matches!(rule, Rule::Author(_)) && !guard.0.contains(rule));
        }
        guard.0.extend(holds_secrets.then(|| Rule::Private(Vec::new())));
        self.compose(turn, caller, id, message, guard, parent)
    }

    /// Settles who the message is from and whom it is for.
    fn address(&mut self, caller: &Caller, message: &mut Message) -> Result<()> {
        if let Some(agent) = &caller.agent
            && *message.source.get_or_insert_with(|| agent.to_string()) != **agent
            && !caller.is_admin
        {
            return Err(Error::Forbidden(format!(
                "source: {agent:?} cannot send under another name"
            )));
        }
        if message.kind == kind::CONTROL_SIGNAL {
            self.require_control(caller)?;
        }
        self.settings.resolve_target("target", &mut message.target)?;
        message
            .reply_to
            .iter_mut()
            .try_for_each(|target| self.settings.resolve_target("reply_to", target))?;
        for target in message
            .reply_to
            .iter_mut()
            .chain([&mut message.target])
            .flat_map(|target| target.each_mut())
        {
            target.namespace.take_if(|namespace| *namespace == *caller.namespace);
            self.require_bridge(caller, target)?;
        }
        Ok(())
    }

    /// Checks the scope, context and artifacts that it names, and pins the artifacts.
    fn check_references(&self, caller: &Caller, message: &mut Message) -> Result<()> {
        if message.target.kind == TargetKind::Scope {
            // A broadcast is in the scope that it goes to, whichever one its parent was in.
            message.scope_id = Some(message.target.name.clone());
        }
        let targets =
            || message.reply_to.iter().chain([&message.target]).flat_map(|target| target.each());
        let broadcasts =
            targets().filter(|target| target.kind == TargetKind::Scope).map(|target| &target.name);
        broadcasts
            .chain(&message.scope_id)
            .try_for_each(|scope| self.require_member(caller, scope).map(drop))?;
        message
            .target
            .each()
            .iter()
            .try_for_each(|target| self.require_not_terminated(caller, target))?;
        let crosses_bridge = targets().any(|target| target.namespace.is_some());

        if let Some(context) = &message.context_ref {
            self.require_context_access(caller, caller.key(&context.conversation_id))?;
        }
        self.pin_attachments(caller, message)?;
        if crosses_bridge
            && (message.scope_id.is_some()
                || message.context_ref.is_some()
                || !message.attachments.is_empty())
        {
            return Err(Error::Forbidden(
                "a scope, a context or an artifact cannot cross a bridge".into(),
            ));
        }
        Ok(())
    }

    /// Works out a message's terms. The bus's own messages start here, since nothing may refuse them.
    pub(super) fn compose<'a>(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        id: Key,
        message: &'a mut Message,
        guard: Guard,
        parent: Option<&Parent>,
    ) -> Result<Draft<'a>> {
        message.trace_id.take_if(|trace| *trace == message.id);
        let mut terms = parent.map_or_else(Vec::new, |parent| parent.terms.clone());
        terms.extend(message.trace_id.as_ref().map(|trace| Term::Trace(caller.key(trace))));
        let leaves_trace = |parent: &Parent| {
            message.trace_id.is_some() && parent.message.trace_id != message.trace_id
        };
        terms.extend(parent.is_some_and(leaves_trace).then_some(Term::StartsTrace));
        terms.extend((parent.is_some() && message.is_effect()).then_some(Term::IsEffect));
        if let Some(ttl) = message.ttl_seconds {
            terms.push(Term::TtlMicros(
                seconds("ttl_seconds", ttl)?.as_micros().try_into().unwrap_or(u64::MAX),
            ));
        }
        terms.extend(message.max_retries.map(Term::MaxRetries));
        terms.extend(message.deliver_at.map(|wall| Term::NotBefore(turn.now.time_of(wall))));
        terms.extend(message.expires_at.map(|wall| Term::Expires(turn.now.time_of(wall))));
        terms.extend(message.after.iter().map(|id| Term::After(caller.key(id))));
        terms.extend(
            message
                .attachments
                .iter()
                .filter_map(|it| Key::from_hex(it.version.as_deref()?))
                .map(Term::Attaches),
        );
        terms.extend((message.kind == kind::CONTROL_SIGNAL).then_some(Term::IsControl));
        // Where there are copies, each keeps its own order and sends its own reply.
        if !message.target.kind.fans_out() {
            terms.extend(message.order_key.as_ref().map(|key| Term::Order(caller.key(key))));
            terms.extend(message.reply_to.as_ref().map(|_| Term::WantsReply));
        }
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
        let route =
            Route { namespace: caller.namespace.clone(), target: message.target.clone(), guard };
        if route.target.namespace.is_some() {
            // So that it cannot pass for an agent of the same name over there.
            message.source = Some(format!(
                "{}/{}",
                caller.namespace,
                message.source.as_deref().unwrap_or_default()
            ));
        }
        Ok(Draft { message, id, route, terms, known: None })
    }

    /// Stores a draft unless its id is known, and notes it as a call of `sender`'s attempt.
    pub(super) fn admit(
        &mut self,
        turn: &mut Turn,
        draft: Draft,
        sender: Option<Seq>,
    ) -> Result<Seq> {
        let known =
            draft.known.as_deref().or_else(|| self.ledger.by_id(draft.id)).map(|known| known.seq);
        let (is_known, seq) = (known.is_some(), known.map_or_else(|| self.store(turn, draft), Ok)?);
        // A call that is repeated because its answer was lost is still one call.
        let is_repeat = |sender: &Seq| {
            is_known
                && self.ledger[*sender]
                    .attempts
                    .last()
                    .is_some_and(|attempt| attempt.calls.contains(&seq))
        };
        if let Some(sender) = sender.filter(|sender| !is_repeat(sender)) {
            self.emit(turn, Event::Called { seq: sender, child: seq });
            self.note_progress(turn, sender);
        }
        Ok(seq)
    }

    fn store(
        &mut self,
        turn: &mut Turn,
        Draft { message, id, route, terms, .. }: Draft,
    ) -> Result<Seq> {
        let (seq, created) = (self.ledger.totals().last_seq.next(), turn.now.wall());
        let entry = Box::new(Entry {
            seq,
            id,
            route: Arc::new(route),
            priority: message.priority.unwrap_or(self.settings.priority),
            published: turn.now.time,
            envelope: turn.tape.attach(&mut |out| message.encode_into(created, out)),
            phase: Phase::Queued,
            spent: 0,
            terms: terms.into(),
            attempts: Vec::new(),
        });
        let is_too_deep = entry.hops() > self.settings.max_hops
            && !(entry.has(Term::IsNotice) && entry.has(Term::IsReply));
        let is_routed = !entry.is_step();
        self.lookups.add(&entry);
        self.emit(turn, Event::Stored(entry));
        if is_routed {
            self.enlist(seq);
            self.announce_message(turn, seq, message)?;
        }
        // Refusing it would fail the handler that sent it, which did nothing wrong.
        if is_too_deep {
            let fault = Fault::new(
                "too_many_hops",
                format!(
                    "the causal chain is longer than {} hops (max_hops)",
                    self.settings.max_hops
                ),
            );
            return self.conclude(turn, seq, Ending::Dead, Err(fault)).map(|()| seq);
        }
        if is_routed {
            self.schedule(turn, seq);
        }
        Ok(seq)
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

pub(super) fn inherit(message: &mut Message, parent: &Parent, caller: &Caller) {
    let stays_home = parent.route.namespace == caller.namespace
        && message.target.each().iter().all(|target| target.namespace.is_none());
    let parent = &parent.message;
    message.parent_id = Some(parent.id.clone());
    message.trace_id = message.trace_id.take().or_else(|| parent.trace_id.clone());
    // Trace context is handed on as it came. A handler with spans of its own sets its own.
    if !message.tags.contains_key(TRACE_CONTEXT[0]) {
        let given = TRACE_CONTEXT.into_iter().filter_map(|name| parent.tags.get_key_value(name));
        message.tags.extend(given.map(|(name, value)| (name.clone(), value.clone())));
    }
    if stays_home {
        let conversation =
            parent.context_ref.as_ref().map(|context| context.conversation_id.clone());
        let latest = conversation
            .map(|conversation_id| ContextRef { conversation_id, snapshot_version: None });
        message.context_ref = message.context_ref.take().or(latest);
        message.scope_id = message.scope_id.take().or_else(|| parent.scope_id.clone());
    }
}

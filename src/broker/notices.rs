//! The messages that the bus itself sends: replies, a word to a scope's owner, and notices to admins.

use serde_json::json;

use super::publish::{Parent, inherit};
use super::{Broker, Turn};
use crate::message::{
    Caller, ContextRef, Fault, Json, Key, Message, Name, Result, Seq, Target, kind, topic,
};
use crate::stored::{Ending, Entry, Guard, Rule, Term};

impl Broker {
    /// Sends a message's outcome to its `reply_to`. The reply is guarded as the message was.
    pub(super) fn send_reply(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        how: Ending,
        outcome: Json,
    ) -> Result<()> {
        let entry = &self.ledger[seq];
        let (parent, bus) =
            (Parent::of(entry, turn)?, Caller::admin_of(entry.route.namespace.clone()));
        let Some(target) = parent.message.reply_to.clone() else { return Ok(()) };
        let mut reply = Message::new(target, outcome).with_kind(if how == Ending::Done {
            kind::TASK_RESPONSE
        } else {
            kind::ERROR
        });
        reply.source = entry.attempts.last().map(|attempt| attempt.agent.to_string());
        reply.priority = Some(entry.priority);
        reply.access_scope.clone_from(&parent.message.access_scope);
        inherit(&mut reply, &parent, &bus);
        // With its scope closed, nobody would be left to receive it.
        let mut guard = entry.route.guard.clone();
        if guard.scope().is_some_and(|scope| self.scope(scope).is_none()) {
            reply.scope_id = None;
            guard.0.retain(|rule| !matches!(rule, Rule::Scope(_)));
        }
        self.send_own(turn, &bus, reply, guard, Some(&parent), &[])
    }

    /// Tells the owner of the scope that a handler's wait there has timed out.
    pub(super) fn report_timeout(
        &mut self,
        turn: &mut Turn,
        waiting: Seq,
        awaited: Seq,
        fault: &Fault,
    ) -> Result<()> {
        let (waiter, awaited) = (&self.ledger[waiting], &self.ledger[awaited]);
        let scope = awaited
            .route
            .guard
            .scope()
            .or(waiter.route.guard.scope())
            .and_then(|scope| self.scope(scope));
        let Some((scope, owner)) = scope.and_then(|scope| Some((scope, scope.owner.as_ref()?)))
        else {
            return Ok(());
        };
        let (parent, bus) = (Parent::of(awaited, turn)?, Caller::admin_of(scope.namespace.clone()));
        let payload = json!({
            "code": fault.code,
            "message": fault.message,
            "agent": waiter.attempts.last().map(|attempt| &attempt.agent),
            "waiting_on": parent.message.id,
            "target": awaited.route.target,
        });
        let mut error = Message::new(Target::agent(&**owner), payload)
            .with_kind(kind::ERROR)
            .in_scope(&scope.id);
        (error.parent_id, error.trace_id) =
            (Some(parent.message.id.clone()), parent.message.trace_id.clone());
        self.send_own(turn, &bus, error, Guard(vec![Rule::Scope(scope.key)]), Some(&parent), &[])
    }

    /// Tells admins of a control signal or an error that has just been published.
    pub(super) fn announce_message(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        message: &Message,
    ) -> Result<()> {
        let topic = match &*message.kind {
            kind::CONTROL_SIGNAL => topic::CONTROL,
            kind::ERROR => topic::ERRORS,
            _ => return Ok(()),
        };
        if self.ledger[seq].copy_of().is_some() {
            return Ok(());
        }
        self.announce(turn, topic, seq, &json!({"event": message.kind, "source": message.source}))
    }

    pub(super) fn announce_failure(
        &mut self,
        turn: &mut Turn,
        seq: Seq,
        fault: &Fault,
    ) -> Result<()> {
        let agent = self.ledger[seq].attempts.last().map(|attempt| &attempt.agent);
        self.announce(
            turn,
            topic::ERRORS,
            seq,
            &json!({"event": "attempt_failed", "agent": agent, "error": fault}),
        )
    }

    /// Tells admins what has happened to a message. They can look up the rest by its id.
    pub(super) fn announce(
        &mut self,
        turn: &mut Turn,
        topic: &str,
        seq: Seq,
        what: &serde_json::Value,
    ) -> Result<()> {
        let entry: &Entry = &self.ledger[seq];
        let namespace = entry.route.namespace.clone();
        if entry.has(Term::IsNotice) || self.topics.subscribers(&namespace, topic).is_empty() {
            return Ok(());
        }
        let (parent, mut what) = (Parent::of(entry, turn)?, what.clone());
        (what["id"], what["target"]) = (json!(parent.message.id), json!(entry.route.target));
        self.notify_admins(turn, &namespace, topic, what, Some(&parent))
    }

    pub(super) fn notify_admins(
        &mut self,
        turn: &mut Turn,
        namespace: &Name,
        topic: &str,
        what: serde_json::Value,
        about: Option<&Parent>,
    ) -> Result<()> {
        if self.topics.subscribers(namespace, topic).is_empty() {
            return Ok(());
        }
        let mut notice = Message::new(Target::topic(topic), what).with_kind(kind::EVENT_NOTIFY);
        notice.parent_id = about.map(|about| about.message.id.clone());
        notice.priority = Some(9);
        self.send_own(
            turn,
            &Caller::admin_of(namespace.clone()),
            notice,
            Guard(vec![Rule::Admin]),
            about,
            &[Term::IsNotice],
        )
    }

    /// Tells subscribers of a conversation's new version. The message pins it, so they can read it.
    pub(super) fn announce_version(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        conversation_id: &str,
        version: u64,
    ) -> Result<()> {
        let topic = format!("{}{conversation_id}", topic::CONTEXT);
        if self.topics.subscribers(&caller.namespace, &topic).is_empty() {
            return Ok(());
        }
        let reference =
            ContextRef { conversation_id: conversation_id.into(), snapshot_version: Some(version) };
        let mut notice =
            Message::new(Target::topic(topic), Json::of(&reference)).with_kind(kind::EVENT_NOTIFY);
        notice.context_ref = Some(reference);
        let guard = self.context_guard(caller.key(conversation_id)).cloned().unwrap_or_default();
        self.send_own(turn, &Caller::admin_of(caller.namespace.clone()), notice, guard, None, &[])
    }

    fn send_own(
        &mut self,
        turn: &mut Turn,
        bus: &Caller,
        mut message: Message,
        guard: Guard,
        parent: Option<&Parent>,
        terms: &[Term],
    ) -> Result<()> {
        message.id = self.fresh_id();
        let mut draft =
            self.compose(turn, bus, bus.key(&message.id), &mut message, guard, parent)?;
        draft.terms.extend(terms.iter().chain(&[Term::IsReply]));
        self.admit(turn, draft, None).map(drop)
    }

    /// An id that no caller can have taken, or guessed.
    pub(super) fn fresh_id(&mut self) -> String {
        Key::of_bytes(
            &[&self.ledger.totals().last_seq.to_string()],
            &self.random.u128(..).to_le_bytes(),
        )
        .to_id()
    }
}

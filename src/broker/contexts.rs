//! Conversations' state: immutable versions, written by compare-and-set.

use super::{Answer, Broker, Turn};
use crate::message::{Caller, ContextChange, ContextWrite, Error, Key, LeaseId, Reply, Result};
use crate::stored::{ContextChain, Entry, Event, Fact, FactKey, Guard, Pin, Row, RowKey, Snapshot};

pub(super) fn snapshot(turn: &mut Turn, key: RowKey) -> Result<Option<Snapshot>> {
    Ok(match turn.tape.row(&key)? {
        Some(Row::Snapshot(snapshot)) => Some(snapshot),
        _ => None,
    })
}

impl Broker {
    /// Version 0, which is empty, for a conversation that nobody has written.
    pub(super) fn latest_snapshot(&self, turn: &mut Turn, conversation: Key) -> Result<Snapshot> {
        Ok(snapshot(turn, RowKey::LatestSnapshot(conversation))?.unwrap_or_default())
    }

    pub(super) fn resolve_version(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        conversation_id: &str,
        version: Option<u64>,
    ) -> Result<Pin> {
        let conversation = caller.key(conversation_id);
        match version {
            None => Ok(self.latest_snapshot(turn, conversation)?.pin),
            Some(0) => Ok(Pin::default()),
            Some(version) => match snapshot(turn, RowKey::Snapshot(conversation, version))? {
                Some(snapshot) => Ok(snapshot.pin),
                None => Err(Error::NotFound(format!(
                    "snapshot_version {version} of conversation {conversation_id:?}"
                ))),
            },
        }
    }

    fn chain(&self, turn: &mut Turn, conversation: Key, pin: Pin) -> Result<ContextChain> {
        let mut parts = Vec::new();
        for version in pin.base.max(1)..=pin.version {
            let Some(part) = snapshot(turn, RowKey::Snapshot(conversation, version))? else {
                return Err(Error::NotFound(format!("version {version} of the context")));
            };
            parts.push(part.content);
        }
        Ok(ContextChain { version: pin.version, parts })
    }

    pub(super) fn pinned_chain(
        &self,
        turn: &mut Turn,
        entry: &Entry,
    ) -> Result<Option<ContextChain>> {
        entry
            .conversation()
            .zip(entry.pin())
            .map(|(conversation, pin)| self.chain(turn, conversation, pin))
            .transpose()
    }

    pub(super) fn pinned_context(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        lease: LeaseId,
    ) -> Result<Answer> {
        let entry = self.ledger[self.handler_of(self.held(caller, lease)?.seq)].clone();
        entry
            .conversation()
            .into_iter()
            .try_for_each(|conversation| self.require_context_access(caller, conversation))?;
        let Some(chain) = self.pinned_chain(turn, &entry)? else {
            return Ok(Answer::Now(Reply::Context(None)));
        };
        Ok(Answer::Read(Box::new(move |contents| {
            let reference = entry.message(contents)?.context_ref;
            reference
                .map(|reference| chain.read(reference.conversation_id, contents))
                .transpose()
                .map(Reply::Context)
        })))
    }

    pub(super) fn read_context(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        conversation_id: String,
        version: Option<u64>,
    ) -> Result<Answer> {
        self.require_context_access(caller, caller.key(&conversation_id))?;
        let pin = self.resolve_version(turn, caller, &conversation_id, version)?;
        let chain = self.chain(turn, caller.key(&conversation_id), pin)?;
        Ok(Answer::Read(Box::new(move |contents| {
            Ok(Reply::Context(Some(chain.read(conversation_id, contents)?)))
        })))
    }

    /// A write that is repeated under the same `id` succeeds again, and adds nothing.
    pub(super) fn write_context(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        write: &ContextWrite,
    ) -> Result<u64> {
        let ContextWrite { conversation_id, expected_version, change, as_version, id } = write;
        self.settings.check_name("conversation_id", conversation_id)?;
        self.settings.check_json("change", change.json())?;
        let (conversation, id) =
            (caller.key(conversation_id), id.as_deref().map(|id| caller.key(id)));
        self.require_context_access(caller, conversation)?;
        let version = as_version.unwrap_or(expected_version.saturating_add(1));
        if id.is_none()
            || snapshot(turn, RowKey::Snapshot(conversation, version))?
                .is_none_or(|held| held.write != id)
        {
            self.advance_context(turn, conversation, *expected_version, change, version, id)?;
            self.announce_version(turn, caller, conversation_id, version)?;
        }
        Ok(version)
    }

    pub(super) fn context_guard(&self, conversation: Key) -> Option<&Guard> {
        self.ledger.fact(&FactKey::ContextGuard(conversation)).and_then(|fact| {
            if let Fact::ContextGuard(_, guard) = fact { Some(guard) } else { None }
        })
    }

    /// Anyone may restrict a conversation that is still empty, and then owns its list. An empty list lifts it.
    pub(super) fn restrict_context(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        conversation_id: &str,
        access_scope: &[String],
    ) -> Result<()> {
        self.settings.check_name("conversation_id", conversation_id)?;
        self.settings.check_names("access_scope", access_scope)?;
        let conversation = caller.key(conversation_id);
        match self.context_guard(conversation) {
            Some(guard) => self.require_author(caller, guard)?,
            _ if self.latest_snapshot(turn, conversation)?.pin.version > 0 => {
                caller.require_admin()?
            }
            _ => {}
        }
        match access_scope {
            [] => self.retract(turn, FactKey::ContextGuard(conversation)),
            _ => self.note(
                turn,
                Fact::ContextGuard(
                    conversation,
                    self.guard(caller, caller.agent.as_deref(), None, access_scope),
                ),
            ),
        }
        Ok(())
    }

    /// Writes the version after `expected`, if that is still the latest.
    pub(super) fn advance_context(
        &mut self,
        turn: &mut Turn,
        conversation: Key,
        expected: u64,
        change: &ContextChange,
        version: u64,
        write: Option<Key>,
    ) -> Result<()> {
        let latest = self.latest_snapshot(turn, conversation)?;
        if latest.pin.version != expected {
            return Err(Error::StaleContext { expected, latest: latest.pin.version });
        }
        let json = change.json();
        let shape = json.as_str().as_bytes()[0];
        let base = match change {
            _ if version <= expected || version > i64::MAX as u64 => {
                return Err(Error::Invalid(format!(
                    "as_version: {version} cannot follow {expected}"
                )));
            }
            ContextChange::State(_) => version,
            ContextChange::Append(_) if version != expected + 1 => {
                return Err(Error::Invalid("as_version: an addition cannot skip versions".into()));
            }
            ContextChange::Append(_)
                if !(json.is_array() || json.is_object())
                    || (expected > 0 && shape != latest.shape) =>
            {
                return Err(Error::Invalid(
                    "append: an array adds to an array, and an object to an object".into(),
                ));
            }
            ContextChange::Append(_) if expected == 0 => version,
            ContextChange::Append(_) => latest.pin.base,
        };
        let snapshot =
            Snapshot { pin: Pin { version, base }, content: turn.attach(json), shape, write };
        self.emit(
            turn,
            Event::ContextWritten { conversation, snapshot, is_latest: true, is_copy: false },
        );
        Ok(())
    }
}

//! What history keeps, and what it lets go.
//!
//! Compaction shows the broker each record in the oldest part of the log. What is still wanted is
//! written again at the head, whole; the rest is forgotten. Both are events like any other, so no
//! stale copy can land after a newer change.

use foldhash::HashSet;

use super::artifacts::stored_chunk;
use super::contexts::snapshot;
use super::{Answer, Broker, Turn};
use crate::message::{Caller, Key, Reply, Result, Seq, Time};
use crate::stored::{Ending, Entry, Event, Fact, FactKey, Phase, Row, RowKey, Shared, Snapshot};

/// A family with more live members than this keeps all its inner messages, unexamined.
const RELATIVES_EXAMINED: usize = 16;

/// A record that some state starts from, and where its content or frame body lies. If the state
/// now points elsewhere, the record is stale.
pub(crate) enum Origin {
    Message(Seq, u64),
    Snapshot(Key, u64, u64),
    Fact(FactKey, u64),
    Chunk(Key, u64),
}

impl Origin {
    pub fn of(event: Event, body_address: u64) -> Option<Self> {
        match event {
            Event::Stored(entry) => Some(Self::Message(entry.seq, entry.envelope.address)),
            Event::ContextWritten { conversation, snapshot, .. } => {
                Some(Self::Snapshot(conversation, snapshot.pin.version, snapshot.content.address))
            }
            Event::ChunkStored { chunk, content } => Some(Self::Chunk(chunk, content.address)),
            Event::Noted(fact) => Some(Self::Fact(fact.key(), body_address)),
            _ => None,
        }
    }
}

/// How far back history reaches.
#[derive(Clone, Copy)]
pub(crate) struct Horizon {
    /// What finished before this goes, unless something live needs it.
    pub finished: Time,
    /// No message that is kept for its own sake was published before this.
    pub published: Time,
}

impl Broker {
    /// Keeps or forgets what starts at `origin`. If keeping it takes more than `room` bytes, does
    /// nothing and returns how many.
    pub fn keep_or_forget(
        &mut self,
        turn: &mut Turn,
        origin: &Origin,
        horizon: Horizon,
        room: u64,
    ) -> Result<Option<u64>> {
        let mut event = match *origin {
            Origin::Message(seq, address) => {
                match self.entry(turn, seq)?.filter(|entry| entry.envelope.address == address) {
                    Some(entry) => self.fate_of_message(turn, entry, horizon)?,
                    None => return Ok(None),
                }
            }
            Origin::Snapshot(conversation, version, address) => {
                match snapshot(turn, RowKey::Snapshot(conversation, version))?
                    .filter(|held| held.content.address == address)
                {
                    Some(held) => self.fate_of_snapshot(turn, conversation, held, horizon)?,
                    None => return Ok(None),
                }
            }
            Origin::Chunk(chunk, address) => {
                match stored_chunk(turn, chunk)?.filter(|content| content.address == address) {
                    Some(content) if self.chunks.is_held(chunk, turn.now.time) => {
                        Event::ChunkStored { chunk, content }
                    }
                    Some(_) => Event::ChunkForgotten(chunk),
                    None => return Ok(None),
                }
            }
            Origin::Fact(ref key, address) => {
                let fact = self
                    .ledger
                    .noted(key)
                    .filter(|(_, noted)| *noted == address)
                    .map(|(fact, _)| fact.clone());
                return fact
                    .map_or(Ok(()), |fact| self.keep_or_forget_fact(turn, fact, horizon))
                    .map(|()| None);
            }
        };
        let bytes = event.extents_mut().map(|extent| u64::from(extent.length)).sum();
        if bytes > room {
            return Ok(Some(bytes));
        }
        // All is read before any is written, so that meeting damage leaves nothing half done.
        let contents = event
            .extents_mut()
            .map(|extent| Ok(turn.tape.bytes(*extent)?.into_owned()))
            .collect::<Result<Vec<_>>>()?;
        for (extent, content) in event.extents_mut().zip(&contents) {
            *extent = turn.tape.attach(&mut |out| out.extend_from_slice(content));
        }
        self.emit(turn, event);
        if !contents.is_empty() {
            // So that damage to one frame costs one message.
            turn.tape.end_frame();
        }
        Ok(None)
    }

    fn keep_or_forget_fact(&mut self, turn: &mut Turn, fact: Fact, horizon: Horizon) -> Result<()> {
        // Size is no reason to forget an agent or an artifact early.
        let lapsed = turn.now.time - self.settings.retention;
        match fact {
            Fact::Agent(ref agent) if !agent.is_online && agent.since < lapsed => {
                self.drop_subscriptions(turn, &agent.namespace, &agent.name)?;
                self.retract(turn, fact.key());
            }
            Fact::Blob(blob)
                if blob.written < lapsed
                    && blob.guard.scope().is_none_or(|scope| self.scope(scope).is_none())
                    && !self.is_in_use(turn, Shared::Blob(blob.key), horizon)?
                    && !self.is_returned(turn, blob.key)? =>
            {
                self.forget_blob(turn, blob.key);
            }
            Fact::Returned(_, by) if self.entry(turn, by)?.is_none() => {
                self.retract(turn, fact.key());
            }
            // Compaction can keep a finished message for up to twice the retention.
            Fact::ClosedScope { key, at, .. }
                if at < lapsed - self.settings.retention.saturating_mul(2)
                    && self.lookups.group(key, Seq::MIN).next().is_none() =>
            {
                self.retract(turn, fact.key());
            }
            fact => self.emit(turn, Event::Noted(fact)),
        }
        Ok(())
    }

    /// Whether a live message uses it, or a finished one that history may still hold.
    fn is_in_use(&self, turn: &mut Turn, shared: Shared, horizon: Horizon) -> Result<bool> {
        let last_used = turn.tape.row(&RowKey::LastUsed(shared))?;
        Ok(self.lookups.is_pinned(shared)
            || matches!(last_used, Some(Row::LastUsed(time)) if time >= horizon.published))
    }

    /// Copies cannot outlast the payload that they share, so they go with it, or keep it.
    fn fate_of_message(
        &mut self,
        turn: &mut Turn,
        entry: Entry,
        horizon: Horizon,
    ) -> Result<Event> {
        if !self.may_go(turn, &entry, horizon)? {
            return Ok(Event::Stored(Box::new(entry)));
        }
        let copies = self.copies(turn, &entry)?;
        for copy in &copies {
            if !self.may_go(turn, copy, horizon)? {
                return Ok(Event::Stored(Box::new(entry)));
            }
        }
        copies.iter().try_for_each(|copy| self.forget_message(turn, copy))?;
        self.forgetting(turn, &entry)
    }

    fn may_go(&self, turn: &mut Turn, entry: &Entry, horizon: Horizon) -> Result<bool> {
        let has_expired = matches!(entry.phase, Phase::Ended { at, .. } if at < horizon.finished)
            && entry.is_finished();
        Ok(has_expired
            && !self.is_needed(turn, entry)?
            && !self.is_in_use(turn, Shared::Message(entry.id), horizon)?)
    }

    /// The copies that history holds of a message, and their copies in turn.
    fn copies(&self, turn: &mut Turn, entry: &Entry) -> Result<Vec<Entry>> {
        let (Some((first, last)), mut copies) = (entry.copies(), Vec::new()) else {
            return Ok(Vec::new());
        };
        for seq in (first.0..=last.0).map(Seq) {
            if let Some(copy) = self
                .entry(turn, seq)?
                .filter(|copy| copy.copy_of().and(copy.parent()) == Some(entry.seq))
            {
                copies.extend(self.copies(turn, &copy)?);
                copies.push(copy);
            }
        }
        Ok(copies)
    }

    /// Cancels it first if it is unfinished.
    fn forget_message(&mut self, turn: &mut Turn, entry: &Entry) -> Result<()> {
        if !entry.is_finished() {
            self.cancel_one(turn, entry.seq)?;
        }
        let event = self.forgetting(turn, entry)?;
        self.emit(turn, event);
        Ok(())
    }

    /// The event that forgets a finished message.
    fn forgetting(&mut self, turn: &mut Turn, entry: &Entry) -> Result<Event> {
        let shared = Shared::Message(entry.id);
        if turn.tape.row(&RowKey::LastUsed(shared))?.is_some() {
            self.emit(turn, Event::Unshared(shared));
        }
        let how = entry.ending().filter(|_| entry.is_finished()).unwrap_or(Ending::Cancelled);
        Ok(Event::Forgotten { seq: entry.seq, how, namespace: entry.route.namespace.clone() })
    }

    /// Whether it is a finished step of a live message, or in the call chain of one.
    fn is_needed(&self, turn: &mut Turn, entry: &Entry) -> Result<bool> {
        if entry.parent().is_some_and(|parent| self.ledger.get(parent).is_some()) {
            return Ok(true);
        }
        for (examined, relative) in self.lookups.family(entry.root(), entry.seq).enumerate() {
            if examined == RELATIVES_EXAMINED {
                return Ok(entry.parent().is_none()
                    || entry.attempts.iter().any(|attempt| !attempt.calls.is_empty()));
            }
            let mut ancestor = self.ledger[relative].parent();
            for _ in 1..self.settings.call_chain_length {
                let Some(younger) = ancestor.filter(|ancestor| *ancestor > entry.seq) else {
                    break;
                };
                ancestor = self.entry(turn, younger)?.and_then(|younger| younger.parent());
            }
            if ancestor == Some(entry.seq) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A whole state and the additions to it stay or go together.
    fn fate_of_snapshot(
        &self,
        turn: &mut Turn,
        conversation: Key,
        held: Snapshot,
        horizon: Horizon,
    ) -> Result<Event> {
        let (latest, base) = (self.latest_snapshot(turn, conversation)?.pin, held.pin.base);
        if latest.base == base
            || self.is_in_use(turn, Shared::Context(conversation, base), horizon)?
        {
            return Ok(Event::ContextWritten {
                conversation,
                snapshot: held,
                is_latest: latest == held.pin,
                is_copy: true,
            });
        }
        let mut versions: Vec<u64> = (base..=held.pin.version).collect();
        while let Some(next) =
            snapshot(turn, RowKey::Snapshot(conversation, base + versions.len() as u64))?
                .filter(|next| next.pin.base == base)
        {
            versions.push(next.pin.version);
        }
        Ok(Event::ContextForgotten { conversation, versions, is_whole: false })
    }

    /// Takes messages and a conversation out of history now. What is unfinished is cancelled first.
    pub(super) fn forget(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        ids: &[String],
        conversation_id: Option<&str>,
        keep: &[String],
    ) -> Result<Answer> {
        caller.require_admin()?;
        let kept: HashSet<Key> = keep.iter().filter_map(|version| Key::from_hex(version)).collect();
        let mut forgotten = 0;
        for id in ids {
            let Some(entry) = self.find(turn, caller.key(id))? else { continue };
            for doomed in self.copies(turn, &entry)?.iter().chain([&entry]) {
                self.forget_message(turn, doomed)?;
                self.records.forget(doomed.seq);
            }
            for shared in entry.uses() {
                // Another message that is unfinished still needs it.
                if let (Shared::Blob(blob), false) = (shared, self.lookups.is_pinned(shared))
                    && !kept.contains(&blob)
                {
                    self.forget_blob(turn, blob);
                }
            }
            forgotten += 1;
        }
        if let Some(conversation) = conversation_id.map(|id| caller.key(id)) {
            let versions = turn.tape.versions(conversation)?;
            self.emit(turn, Event::ContextForgotten { conversation, versions, is_whole: true });
            self.retract(turn, FactKey::ContextGuard(conversation));
        }
        // What an agent last said of itself may quote any of it.
        for id in self.agents.ids().collect::<Vec<_>>() {
            let agent = &mut self.agents[id];
            agent.state.take_if(|_| agent.namespace == caller.namespace);
        }
        Ok(Answer::Now(Reply::Number(forgotten)))
    }
}

//! What history keeps, and what it lets go.
//!
//! Compaction shows the broker each record in the oldest part of the log. What is still wanted is
//! written again at the head, whole; the rest is forgotten. Both are events like any other, so no
//! stale copy can land after a newer change.

use super::contexts::snapshot;
use super::{Answer, Broker, Turn};
use crate::message::{Caller, Key, Reply, Result, Seq, Time};
use crate::stored::{Ending, Entry, Event, Extent, Fact, FactKey, Phase, Row, RowKey, Snapshot};

/// A family with more live members than this keeps all its inner messages, unexamined.
const RELATIVES_EXAMINED: usize = 16;

/// A record that some state starts from, and where its content or frame body lies. If the state
/// now points elsewhere, the record is stale.
pub(crate) enum Origin {
    Message(Seq, u64),
    Snapshot(Key, u64, u64),
    Fact(FactKey, u64),
}

impl Origin {
    pub fn of(event: Event, body_address: u64) -> Option<Self> {
        match event {
            Event::Stored(entry) => Some(Self::Message(entry.seq, entry.envelope.address)),
            Event::ContextWritten { conversation, snapshot, .. } => {
                Some(Self::Snapshot(conversation, snapshot.pin.version, snapshot.content.address))
            }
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
            Origin::Fact(ref key, address) => {
                match self.ledger.noted(key).filter(|(_, noted)| *noted == address) {
                    Some((fact, _)) if has_lapsed(fact, horizon) => Event::Retracted(key.clone()),
                    Some((fact, _)) => Event::Noted(fact.clone()),
                    None => return Ok(None),
                }
            }
        };
        let extents: Vec<&mut Extent> = event.extents_mut().collect();
        let (bytes, is_copy) =
            (extents.iter().map(|extent| u64::from(extent.length)).sum(), !extents.is_empty());
        if bytes > room {
            return Ok(Some(bytes));
        }
        for extent in extents {
            let content = turn.tape.bytes(*extent)?.into_owned();
            *extent = turn.tape.attach(&mut |out| out.extend_from_slice(&content));
        }
        self.emit(turn, event);
        if is_copy {
            // So that damage to one frame costs one message.
            turn.tape.end_frame();
        }
        Ok(None)
    }

    fn fate_of_message(&self, turn: &mut Turn, entry: Entry, horizon: Horizon) -> Result<Event> {
        Ok(match entry.phase {
            Phase::Ended { how, at, .. }
                if entry.is_finished()
                    && at < horizon.finished
                    && !self.is_needed(turn, &entry)? =>
            {
                Event::Forgotten { seq: entry.seq, how }
            }
            _ => Event::Stored(Box::new(entry)),
        })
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
        let last_used = turn.tape.row(&RowKey::LastUsed(conversation, base))?;
        let is_recent = matches!(last_used, Some(Row::LastUsed(time)) if time >= horizon.published);
        if latest.base == base || is_recent || self.lookups.is_pinned(conversation, base) {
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
    ) -> Result<Answer> {
        caller.require_admin()?;
        let mut forgotten = 0;
        for id in ids {
            let Some(entry) = self.find(turn, caller.key(id))? else { continue };
            if !entry.is_finished() {
                self.cancel_one(turn, entry.seq)?;
            }
            let how = entry.ending().filter(|_| entry.is_finished()).unwrap_or(Ending::Cancelled);
            self.emit(turn, Event::Forgotten { seq: entry.seq, how });
            forgotten += 1;
        }
        if let Some(conversation) = conversation_id.map(|id| caller.key(id)) {
            let versions = turn.tape.versions(conversation)?;
            self.emit(turn, Event::ContextForgotten { conversation, versions, is_whole: true });
        }
        Ok(Answer::Now(Reply::Number(forgotten)))
    }
}

fn has_lapsed(fact: &Fact, horizon: Horizon) -> bool {
    match fact {
        Fact::Agent(agent) => agent.offline_since.is_some_and(|since| since < horizon.published),
        Fact::Cancelling { .. } => false,
    }
}

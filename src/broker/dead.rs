//! Dead letters: looking into them, running them again, and letting them go.

use super::{Answer, Broker, Turn};
use crate::message::{Caller, DeadLetter, Error, Fault, Reply, Result, Seq};
use crate::stored::{Ending, Entry, Event, Shared};

impl Broker {
    fn dead_named(&self, turn: &mut Turn, caller: &Caller, id: &str) -> Result<Entry> {
        let entry = self.named(turn, caller, id)?;
        match entry.ending() {
            Some(Ending::Dead) if entry.is_step() => Err(Error::Conflict(format!(
                "message {id:?} is a step, which runs again with its parent"
            ))),
            Some(Ending::Dead) => Ok(entry),
            _ => Err(Error::Conflict(format!("message {id:?} is {}, not dead", entry.state()))),
        }
    }

    pub(super) fn dead_letter(&self, turn: &mut Turn, caller: &Caller, id: &str) -> Result<Answer> {
        let entry = self.dead_named(turn, caller, id)?;
        // The letter matters more than a context that was erased.
        let may_read_context = entry
            .conversation()
            .is_none_or(|conversation| self.require_context_access(caller, conversation).is_ok());
        let context = match self.pinned_chain(turn, &entry) {
            Err(Error::NotFound(_)) => None,
            chain => chain?.filter(|_| may_read_context),
        };
        let whole = self.whole(turn, entry.clone())?;
        let mut chain = vec![entry];
        while chain.len() as u64 <= self.settings.call_chain_length {
            let Some(parent) = chain.last().and_then(Entry::parent) else { break };
            let Some(parent) =
                self.entry(turn, parent)?.filter(|parent| self.may_read(caller, parent))
            else {
                break;
            };
            chain.push(parent);
        }
        Ok(Answer::Read(Box::new(move |contents| {
            let report = whole.report(contents)?;
            let reference = report.message.context_ref.clone();
            Ok(Reply::DeadLetter(Box::new(DeadLetter {
                context: context
                    .zip(reference)
                    .map(|(chain, of)| chain.read(of.conversation_id, contents))
                    .transpose()?,
                call_chain: chain
                    .iter()
                    .rev()
                    .map(|entry| entry.call(contents))
                    .collect::<Result<_>>()?,
                agent_state: report
                    .attempts
                    .iter()
                    .rev()
                    .find_map(|attempt| attempt.agent_state.clone()),
                error: report.error.expect("a dead message has a fault"),
                attempts: report.attempts,
                message: report.message,
            })))
        })))
    }

    pub(super) fn redrive(&mut self, turn: &mut Turn, caller: &Caller, id: &str) -> Result<()> {
        let entry = self.dead_named(turn, caller, id)?;
        self.require_author(caller, &entry.route.guard)?;
        self.check_revivable(&entry)
            .map_err(|error| error.within(format_args!("message {id:?}")))?;
        self.revive(turn, entry.seq);
        Ok(())
    }

    /// Refuses one that could never run.
    pub(super) fn check_revivable(&self, entry: &Entry) -> Result<()> {
        if entry.route.guard.scope().is_some_and(|scope| self.scope(scope).is_none()) {
            return Err(Error::Conflict("its scope is closed; open that again first".into()));
        }
        let key = |entry: &Entry| entry.order().map(|(key, _)| key);
        let mut dependents =
            self.lookups.users(Shared::Message(entry.id)).map(|seq| &self.ledger[seq]);
        match dependents.any(|other| other.ending().is_none() && key(other).is_some() && key(other) == key(entry)) {
            true => Err(Error::Conflict("a message with its order key waits for it, and would be ahead of it; let that end first".into())),
            false => Ok(()),
        }
    }

    /// It goes to the back of its order key, since later messages may already be running.
    pub(super) fn revive(&mut self, turn: &mut Turn, seq: Seq) {
        self.lookups.dead.remove(&seq);
        self.emit(turn, Event::Redriven { seq, turn: self.ledger.totals().last_seq.next() });
        self.enlist(seq);
        self.schedule(turn, seq);
    }

    /// It ends as cancelled, so that its id stays taken for as long as history is kept.
    pub(super) fn discard(&mut self, turn: &mut Turn, caller: &Caller, id: &str) -> Result<()> {
        let Entry { seq, route, .. } = self.dead_named(turn, caller, id)?;
        self.require_author(caller, &route.guard)?;
        self.conclude(
            turn,
            seq,
            Ending::Cancelled,
            Err(Fault::new("discarded", "the dead letter was discarded")),
        )
    }
}

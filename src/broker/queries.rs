//! Looking things up. Nothing here changes state.

use super::{Answer, Broker, Turn, not_found};
use crate::message::{Caller, Key, Page, Reply, Result, Selection, Seq, Status};
use crate::stored::Entry;

/// A page ends at whichever of these comes first.
const PAGE_MESSAGES: usize = 256;
const PAGE_BYTES: u64 = 8 << 20;

impl Broker {
    /// A message, live or finished.
    pub(super) fn entry(&self, turn: &mut Turn, seq: Seq) -> Result<Option<Entry>> {
        self.ledger
            .get(seq)
            .map_or_else(|| turn.tape.finished(seq), |entry| Ok(Some(entry.clone())))
    }

    pub(super) fn find(&self, turn: &mut Turn, id: Key) -> Result<Option<Entry>> {
        self.ledger
            .by_id(id)
            .map_or_else(|| turn.tape.finished_by_id(id), |entry| Ok(Some(entry.clone())))
    }

    /// The message that a caller names.
    pub(super) fn named(&self, turn: &mut Turn, caller: &Caller, id: &str) -> Result<Entry> {
        self.find(turn, caller.key(id))?.ok_or_else(|| not_found(id))
    }

    pub(super) fn show(&self, turn: &mut Turn, caller: &Caller, id: &str) -> Result<Answer> {
        let entry = self.named(turn, caller, id)?;
        Ok(Answer::Read(Box::new(move |contents| {
            Ok(Reply::Report(Box::new(entry.report(contents)?)))
        })))
    }

    pub(super) fn list(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        select: Selection,
        after: Seq,
    ) -> Result<Answer> {
        let mut entries: Vec<Entry> = match select {
            Selection::Dead => {
                let dead = self.lookups.dead.range(after.next()..);
                dead.take(PAGE_MESSAGES).map(|seq| self.ledger[*seq].clone()).collect()
            }
            Selection::All => {
                let mut entries = turn.tape.finished_after(after, PAGE_MESSAGES)?;
                entries.extend(self.ledger.after(after).take(PAGE_MESSAGES).cloned());
                entries.sort_by_key(|entry| entry.seq);
                entries
            }
        };
        let mut bytes = 0;
        let fitting = entries.iter_mut().take(PAGE_MESSAGES).position(|entry| {
            bytes += entry.content_bytes();
            bytes >= PAGE_BYTES
        });
        let length = fitting.map_or(PAGE_MESSAGES, |last| last + 1);
        let next = entries.get(length - 1).map(|last| last.seq);
        entries.truncate(length);
        entries.retain(|entry| entry.route.namespace == caller.namespace);
        Ok(Answer::Read(Box::new(move |contents| {
            let reports =
                entries.iter().map(|entry| entry.report(contents)).collect::<Result<_>>()?;
            Ok(Reply::Page(Page { reports, next }))
        })))
    }

    pub(super) fn status(&self, turn: &Turn) -> Status {
        let unserved =
            self.router.pools().filter(|pool| pool.agents == 0 && !pool.ready.is_empty());
        let mut problems: Vec<String> = unserved
            .map(|pool| {
                format!("no agent is online for {}; {} waiting", pool.route.target, pool.unfinished)
            })
            .collect();
        problems.sort();
        problems.extend(self.agents.ids().filter_map(|id| {
            let agent = &self.agents[id];
            Some(format!("agent {} {}", agent.name, agent.breaker.describe(turn.now.time)?))
        }));
        let agents = self.agents.ids().map(|id| self.agent_status(id)).collect();
        Status { messages: self.ledger.counts(), agents, problems }
    }
}

//! Append, sync, and only then let anything leave: no reply, no delivery, no read of the new state.
//!
//! One group is written at a time. Under load a helper writes it, while the engine decides the next.

use std::time::Duration;

use super::Engine;
use super::crew::{Lane, Pending};
use crate::log::Synced;
use crate::message::{Error, Now, Result, Time};

/// A group takes no more once it is this large, so that its first caller is not kept waiting.
const GROUP_BYTES: u64 = 4 << 20;
const GROUP_ANSWERS: usize = 2048;
/// How long events that nobody waits for, such as ACKs, wait for a sync to share.
const LINGER: Duration = Duration::from_millis(1);
/// Past this the engine waits for the helper, so that a slow disk is a stall and costs no lease.
const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// The engine writes each group itself, which spares a few callers two changes of thread.
    Quiet,
    /// More commands are likely to come during the sync.
    Busy,
}

#[derive(Default)]
pub(super) struct Commits {
    /// When the oldest event that is in no group yet was recorded.
    unsealed_since: Option<Time>,
    writing: Option<Pending<Result<Synced>>>,
    /// When the last group was sealed, until a marker vouches for it.
    unmarked_since: Option<Time>,
}

impl Commits {
    pub fn note_events(&mut self, now: Time) {
        self.unsealed_since.get_or_insert(now);
    }

    pub fn owe_marker(&mut self, now: Time) {
        self.unmarked_since = Some(now);
    }

    pub fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    pub fn next_deadline(&self, marker_delay: Duration) -> Option<Time> {
        match (&self.writing, self.unsealed_since) {
            (Some(_), _) => self.unmarked_since.map(|sealed| sealed + PATIENCE),
            (None, Some(since)) => Some(since + LINGER),
            (None, None) => self.unmarked_since.map(|sealed| sealed + marker_delay),
        }
    }
}

impl Engine {
    pub(super) fn group_is_full(&self) -> bool {
        self.storage.log.unsealed_bytes() >= GROUP_BYTES
            || self.outbox.len() >= GROUP_ANSWERS
            || self.outbox.bytes() >= GROUP_BYTES
    }

    /// Moves commits on as far as is due. `must_commit` says that the group is to take no more.
    pub(super) fn tend_commits(&mut self, now: Now, pace: Pace, must_commit: bool) -> Result<()> {
        let is_due = |engine: &Self| {
            let deadline = engine.commits.next_deadline(engine.settings.marker_delay);
            deadline.is_some_and(|deadline| deadline <= now.time)
        };
        let must_commit = must_commit || self.group_is_full();
        self.finish_writing(must_commit || is_due(self))?;
        let has_lingered = self.commits.unsealed_since.is_some() && is_due(self);
        if !self.commits.is_writing() && (self.outbox.len() > 0 || must_commit || has_lingered) {
            self.write_group(now, pace)?;
        }
        self.outbox.release(&self.storage);
        if !self.commits.is_writing() && self.commits.unsealed_since.is_none() && is_due(self) {
            self.mark(now)?;
        }
        Ok(())
    }

    /// Returns once all that is recorded is on disk, and all that waited for it has left.
    pub(super) fn commit(&mut self, now: Now) -> Result<()> {
        self.finish_writing(true)?;
        self.write_group(now, Pace::Quiet)?;
        self.outbox.release(&self.storage);
        Ok(())
    }

    /// Vouches for the last group, so that damage to it cannot pass as a torn write.
    pub(super) fn mark(&mut self, now: Now) -> Result<()> {
        if self.commits.unmarked_since.take().is_some() {
            self.storage.log.mark();
            self.require_space(now)?;
            self.storage.log.commit()?;
        }
        Ok(())
    }

    fn write_group(&mut self, now: Now, pace: Pace) -> Result<()> {
        if pace == Pace::Quiet {
            // What is confirmed does not wait through another sync.
            self.outbox.release(&self.storage);
        }
        self.outbox.seal();
        if self.storage.log.unsealed_bytes() > 0 {
            self.note_clock(now);
            self.require_space(now)?;
            // Not `now`, or a long wait for the last group would use up the patience for this one.
            let sealed = self.now().time;
            (self.commits.unsealed_since, self.commits.unmarked_since) = (None, Some(sealed));
            if pace == Pace::Busy {
                let group = self.storage.log.seal();
                self.commits.writing = Some(self.storage.crew.run(Lane::Log, || group.write()));
                return Ok(());
            }
            self.storage.log.commit()?;
        }
        self.outbox.confirm();
        Ok(())
    }

    fn finish_writing(&mut self, must_wait: bool) -> Result<()> {
        let written = match must_wait {
            true => Pending::wait(&mut self.commits.writing, &*self.storage.crew),
            false => Pending::poll(&mut self.commits.writing),
        };
        if let Some(synced) = written.transpose()? {
            self.storage.log.confirm(synced);
            self.outbox.confirm();
        }
        Ok(())
    }

    fn require_space(&mut self, now: Now) -> Result<()> {
        let is_covered = self.space.covers_head(&self.storage.log, now.time)?;
        is_covered.then_some(()).ok_or(Error::DiskFull)
    }
}

//! Keeping empty segments ahead of the log's head, so that a full disk is met before a command is
//! decided and never while it is committed.

use std::sync::Arc;
use std::time::Duration;

use super::crew::{Crew, Lane, Pending};
use crate::log::{Address, Fill, Log};
use crate::message::{Command, Json, Message, Result, Settings, Time};

/// Covers an event and an envelope's names, however long.
pub(super) const RECORD_BYTES: usize = 4096;
const RETRY: Duration = Duration::from_secs(1);

/// Who may use how much of the prepared space. Each tier leaves a reserve for those below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    /// What makes room or ends work: cancelling, leaving and compaction.
    Relief = 0,
    /// Work in progress.
    Progress = 1,
    NewWork = 2,
}

/// The tier of a command that writes, and about how much it writes.
pub(super) fn needs(command: &mut Command) -> Option<(Tier, u64)> {
    let size = |json: &Option<Json>| json.as_ref().map_or(0, Json::size);
    let (tier, content) = match &*command {
        Command::Publish { lease: None, .. }
        | Command::Request { lease: None, .. }
        | Command::PublishAll { .. }
        | Command::Redrive { .. } => (Tier::NewWork, 0),
        Command::WriteContext(write) => (Tier::NewWork, write.change.json().size()),
        Command::Signal { payload, .. } => (Tier::Progress, payload.size()),
        Command::Publish { .. }
        | Command::Request { .. }
        | Command::Step { .. }
        | Command::WaitFor { .. }
        | Command::Register(_) => (Tier::Progress, 0),
        Command::PutPart { data } => (Tier::NewWork, data.0.len()),
        Command::PutArtifact { parts, .. } => (Tier::Progress, 16 * parts.len()),
        Command::OpenScope(scope) => {
            (Tier::Progress, size(&scope.default_answer) + 256 * scope.members.len())
        }
        Command::JoinScope { .. } | Command::Subscribe { .. } | Command::RestrictContext { .. } => {
            (Tier::Progress, 0)
        }
        Command::Control { .. }
        | Command::CloseScope { .. }
        | Command::LeaveScope { .. }
        | Command::Unsubscribe { .. }
        | Command::AddToken { .. }
        | Command::RevokeToken { .. }
        | Command::DeleteArtifact { .. } => (Tier::Relief, 0),
        Command::Ack { .. } | Command::Abandon { .. } | Command::Leave { .. } => {
            (Tier::Progress, 0)
        }
        Command::Extend { progress, .. } => (Tier::Progress, size(progress)),
        // The result may go out again as a reply.
        Command::Complete { result, context, .. } => (
            Tier::Progress,
            2 * result.size() + context.as_ref().map_or(0, |change| change.json().size()),
        ),
        Command::Fail { error, state, .. } => {
            (Tier::Progress, 3 * error.len().min(1 << 16) + size(state))
        }
        Command::Cancel { .. } | Command::CancelTrace { .. } | Command::Discard { .. } => {
            (Tier::Relief, 0)
        }
        Command::Forget { ids, .. } => (Tier::Relief, 128 * ids.len()),
        Command::Purge {} => (Tier::Relief, 0),
        _ => return None,
    };
    let sent: usize = command.outgoing().iter().map(Message::weight).sum();
    Some((tier, (RECORD_BYTES + content + sent) as u64))
}

pub(super) struct Space {
    crew: Arc<dyn Crew>,
    settings: Arc<Settings>,
    preparing: Option<Pending<Result<()>>>,
    /// While the disk is full, when to try again.
    next_try: Option<Time>,
    start: Address,
    /// As last seen, so that a command takes no lock to check it.
    writable_end: Address,
}

impl Space {
    pub fn new(crew: Arc<dyn Crew>, settings: Arc<Settings>, start: Address) -> Self {
        Self { crew, settings, preparing: None, next_try: None, start, writable_end: 0 }
    }

    pub fn next_try(&self) -> Option<Time> {
        self.next_try.filter(|_| self.preparing.is_none())
    }

    /// What `status` says of it.
    pub fn problem(&self, log: &Log, has_parked: bool) -> Option<String> {
        let effect = match self.next_try? {
            _ if has_parked || self.lacks(log, Tier::Progress, 0) > 0 => {
                "deliveries and lease clocks have stopped"
            }
            _ if self.lacks(log, Tier::NewWork, RECORD_BYTES as u64) > 0 => "new work is refused",
            _ => "new work will soon be refused",
        };
        Some(format!("the disk is full; {effect}"))
    }

    /// Whether `bytes` more fit in a tier, once all the space that can be had is prepared.
    pub fn ensure(&mut self, log: &Log, now: Time, tier: Tier, bytes: u64) -> Result<bool> {
        if self.lacks(log, tier, bytes) == 0 {
            return Ok(true);
        }
        loop {
            let prepared = Pending::wait(&mut self.preparing, &*self.crew);
            self.absorb(log, now, prepared)?;
            match self.lacks(log, tier, bytes) {
                0 => return Ok(true),
                _ if self.next_try.is_some_and(|next| now < next) => return Ok(false),
                lacking => self.prepare(log, lacking),
            }
        }
    }

    /// Whether all that is appended can be written. Only a wrong estimate leaves anything to do here.
    pub fn covers_head(&mut self, log: &Log, now: Time) -> Result<bool> {
        self.ensure(log, now, Tier::Relief, 0)
    }

    /// Starts on the next segment before any command has to wait for it.
    pub fn tend(&mut self, log: &Log, now: Time, has_parked: bool) -> Result<()> {
        let prepared = Pending::poll(&mut self.preparing);
        self.absorb(log, now, prepared)?;
        if self.lacks(log, Tier::NewWork, self.segment_bytes(log) / 2 + RECORD_BYTES as u64) == 0 {
            // A parked call needs more than this, and must go on being retried at intervals.
            self.next_try = self.next_try.filter(|_| has_parked);
        } else if self.preparing.is_none() && self.next_try.is_none_or(|next| next <= now) {
            self.prepare(log, 0);
        }
        Ok(())
    }

    pub fn room(&self, log: &Log) -> u64 {
        self.writable_end.saturating_sub(log.head())
    }

    /// Whether segments of `held_bytes` are far more than a log of `needed_bytes` calls for.
    pub fn is_wasteful(&self, held_bytes: u64, needed_bytes: u64) -> bool {
        held_bytes
            > 2 * needed_bytes
                + 8 * self.settings.reserve_bytes.max(self.segment_bytes_for(needed_bytes))
    }

    /// Gives back what was prepared for a larger log.
    pub fn shrink(&mut self, log: &Log, now: Time, needed_bytes: u64) -> Result<()> {
        let prepared = Pending::wait(&mut self.preparing, &*self.crew);
        self.absorb(log, now, prepared)?;
        let shrunk = log.segments().shrink_after(log.head(), self.segment_bytes_for(needed_bytes));
        self.absorb(log, now, Some(shrunk))
    }

    /// Tries at once, after segments were deleted.
    pub fn retry(&mut self, now: Time) {
        self.next_try = self.next_try.map(|_| now);
    }

    /// Says where the needed part of the log starts, which sets the size of new segments.
    pub fn set_start(&mut self, start: Address) {
        self.start = start;
    }

    fn lacks(&self, log: &Log, tier: Tier, bytes: u64) -> u64 {
        // Compaction may have to copy a whole segment before it can delete one.
        let reserve = self.settings.reserve_bytes.max(self.segment_bytes(log));
        (log.head() + bytes + tier as u64 * reserve).saturating_sub(self.writable_end)
    }

    fn segment_bytes(&self, log: &Log) -> u64 {
        self.segment_bytes_for(log.head().saturating_sub(self.start))
    }

    /// Segments grow with the log, so that a small bus stays small and a large one has few files.
    fn segment_bytes_for(&self, log_bytes: u64) -> u64 {
        (log_bytes / 16).clamp(self.settings.min_segment_bytes, self.settings.max_segment_bytes)
    }

    fn prepare(&mut self, log: &Log, lacking: u64) {
        let (segments, least) = (log.segments().clone(), self.settings.min_segment_bytes);
        let wanted = self.segment_bytes(log).max(lacking / 4).min(self.settings.max_segment_bytes);
        let is_large = log.usual_group_bytes() >= self.settings.large_group_bytes;
        let fill = if is_large { Fill::Reserved } else { Fill::Zeros };
        self.preparing =
            Some(self.crew.run(Lane::Segments, move || match segments.extend(wanted, fill) {
                Err(error) if error.is_out_of_space() && wanted > least => {
                    segments.extend(least, fill)
                }
                extended => extended,
            }));
    }

    fn absorb(&mut self, log: &Log, now: Time, prepared: Option<Result<()>>) -> Result<()> {
        self.writable_end = log.segments().writable_end();
        match prepared {
            Some(Err(error)) if error.is_out_of_space() => {
                if self.next_try.is_none() {
                    tracing::warn!(%error, "the disk is full");
                }
                self.next_try = Some(now + RETRY);
            }
            Some(Err(error)) => return Err(error),
            Some(Ok(())) => self.next_try = None,
            None => {}
        }
        Ok(())
    }
}

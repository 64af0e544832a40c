//! From a directory to the state that it holds: load the checkpoint, then apply the log's tail.

use std::sync::Arc;

use super::Machine;
use super::storage::{Storage, index_error};
use crate::broker::Ledger;
use crate::disk::Disk;
use crate::index::{self, Index, IndexError, Mark};
use crate::log::{self, Address, FIRST_ADDRESS, Frame, Recovery, Segments};
use crate::message::{Damage, Error, Result, Settings};
use crate::stored::Body;

/// Where a repair builds the new log.
pub(crate) const REPAIRING: &str = "repairing";
/// Starts the name of the folder in which a repair keeps the damaged original.
pub(crate) const DAMAGED_PREFIX: &str = "damaged-";

/// Lets a command that only reads refuse a directory without making a bus in it.
pub(crate) fn holds_a_bus(disk: &dyn Disk) -> Result<()> {
    let directory = disk.locate("");
    let names = disk
        .list("")
        .map_err(|error| Error::io(format_args!("list {}", directory.display()), error))?;
    let is_bus =
        names.iter().any(|name| [log::DIRECTORY, index::FILE, REPAIRING].contains(&name.as_str()));
    if is_bus { Ok(()) } else { Err(Error::NotFound(format!("a bus in {}", directory.display()))) }
}

pub(super) fn recover(machine: &Machine, settings: &Arc<Settings>) -> Result<(Storage, Ledger)> {
    if machine.disk.list("").is_ok_and(|names| names.iter().any(|name| name == REPAIRING)) {
        let problem = "a repair was cut short".into();
        return Err(Error::Corrupt(Damage {
            file: machine.disk.locate(REPAIRING),
            offset: 0,
            problem,
        }));
    }
    let (segments, damage) = Segments::survey(machine.disk.clone(), machine.seed)?;
    if let Some(damage) = damage.into_iter().next() {
        return Err(Error::Corrupt(damage));
    }
    let segments = Arc::new(segments);
    let loaded = match Replay::from_checkpoint(&segments, settings) {
        Ok(replay) => replay,
        Err(IndexError::Damaged { problem, .. }) => {
            tracing::warn!(problem, "the index is damaged; rebuilding it from the log");
            None
        }
        // Opening it may need space that a full disk lacks. The log alone is enough.
        Err(error) => match index_error(&segments, error) {
            error if error.is_out_of_space() => None,
            error => return Err(error),
        },
    };
    let mut replay = loaded.unwrap_or_else(|| Replay::from_nothing(&segments, settings));
    let recovery = replay.run(&segments, Address::MAX)?;
    let log = recovery.finish(settings.log_cache_bytes)?;
    if let Some(damage) =
        lost_start(&segments, replay.mark.map_or(FIRST_ADDRESS, |mark| mark.origin), &replay.ledger)
    {
        return Err(Error::Corrupt(damage));
    }
    let storage =
        Storage::new(log, replay.index, replay.mark, machine.crew.clone(), settings.clone());
    Ok((storage, replay.ledger))
}

/// Finds that the log was needed from before its first segment, or from before `origin`, the first
/// frame that could be read.
pub(crate) fn lost_start(segments: &Segments, origin: Address, ledger: &Ledger) -> Option<Damage> {
    match ledger.totals().log_start.max(FIRST_ADDRESS) {
        start if start < segments.span().start => {
            Some(segments.damage(start, "the first segment is missing"))
        }
        start if start < origin => {
            Some(segments.damage(start, "a record that was confirmed fails its checksum"))
        }
        _ => None,
    }
}

/// Whether a checkpoint is of this log, and the log still reaches back to it. One that is ahead of
/// the log fits: it is evidence of loss, which recovery then reports.
fn fits(mark: Mark, segments: &Segments) -> bool {
    segments.span().is_empty()
        || (mark.salt == segments.salt() && mark.frame >= segments.span().start)
}

/// Makes a new index of the log up to `end`, all of which is synced.
pub(crate) fn rebuild(
    segments: &Arc<Segments>,
    end: Address,
    settings: &Settings,
) -> Result<Index> {
    let mut replay = Replay::from_nothing(segments, settings);
    let stopped_at = replay.run(segments, end)?.position();
    if stopped_at < end {
        return Err(Error::Corrupt(
            segments.damage(stopped_at, "a record that was confirmed fails its checksum"),
        ));
    }
    replay.checkpoint();
    Ok(replay.index)
}

pub(crate) fn decode_frame(segments: &Segments, frame: &Frame) -> Result<Option<Body>> {
    if frame.body.is_empty() {
        return Ok(None);
    }
    let body = Body::decode(frame.body, frame.body_address());
    body.map(Some).ok_or_else(|| {
        Error::Corrupt(segments.damage(frame.address, "the record cannot be decoded"))
    })
}

/// State being brought up to date from the log.
pub(crate) struct Replay<'a> {
    pub index: Index,
    pub ledger: Ledger,
    /// The last frame that was applied.
    mark: Option<Mark>,
    settings: &'a Settings,
}

impl<'a> Replay<'a> {
    /// `None` if there is no index of this log.
    pub fn from_checkpoint(
        segments: &Segments,
        settings: &'a Settings,
    ) -> Result<Option<Self>, IndexError> {
        let loaded = Index::load(segments.disk().clone(), settings)?;
        let loaded =
            loaded.filter(|(index, _)| index.written().is_some_and(|mark| fits(mark, segments)));
        Ok(loaded.map(|(index, ledger)| Self { mark: index.written(), index, ledger, settings }))
    }

    pub fn from_nothing(segments: &Segments, settings: &'a Settings) -> Self {
        Self {
            index: Index::empty(segments.disk().clone(), settings),
            ledger: Ledger::default(),
            mark: None,
            settings,
        }
    }

    pub fn run<'s>(&mut self, segments: &'s Arc<Segments>, end: Address) -> Result<Recovery<'s>> {
        // The marked frame is read again, to prove that the log still holds it.
        let applied = self.mark.map_or(0, |mark| mark.end);
        let mut recovery = Recovery::new(segments, self.mark.map(|mark| mark.frame), applied)?;
        let mut checkpointed = recovery.position();
        let origin = self.mark.map_or(checkpointed, |mark| mark.origin);
        while recovery.position() < end {
            let Some(frame) = recovery.next_frame()? else { break };
            // Only at the start of a group is all that came before known to be on disk.
            if frame.synced == frame.address
                && frame.address - checkpointed >= self.settings.checkpoint_bytes
            {
                checkpointed = frame.address;
                self.checkpoint();
            }
            if let Some(body) = decode_frame(segments, &frame)?.filter(|_| frame.end > applied) {
                self.mark = Some(Mark {
                    salt: segments.salt(),
                    origin,
                    frame: frame.address,
                    end: frame.end,
                    time: body.time,
                });
                self.ledger.apply_all(body, &mut self.index);
            }
        }
        Ok(recovery)
    }

    /// Bounds memory during a long replay. What cannot be written stays in memory for later.
    pub fn checkpoint(&mut self) {
        self.mark.into_iter().for_each(|mark| self.index.freeze(&mut self.ledger, mark));
        match self.index.checkpoint().map(|checkpoint| checkpoint.write()) {
            Some(Ok(written)) => self.index.settle(written),
            Some(Err(error)) => tracing::warn!(%error, "the checkpoint is postponed"),
            None => {}
        }
    }
}

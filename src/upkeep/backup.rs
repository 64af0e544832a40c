use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::SETTINGS_FILE;
use crate::disk::{Disk, OsDisk, if_present};
use crate::engine::{Replay, lost_start};
use crate::log::{LogCopy, Recovery, Scanner, Segments, Stop};
use crate::message::{Error, Result, Settings};

/// What [`backup`] copied.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Backup {
    /// The bytes of log.
    pub bytes: u64,
}

/// Copies a bus, running or not, to a new directory that opens as it is.
///
/// The copy holds all that was confirmed when the call began, and is checked as it is made. To
/// whoever opens it, it looks like the bus after a crash.
pub fn backup(directory: impl AsRef<Path>, destination: impl AsRef<Path>) -> Result<Backup> {
    let (source, settings) = super::open(directory.as_ref())?;
    let destination = OsDisk::new(destination.as_ref())?.locate("");
    let failed = |error| Error::io(format_args!("write {}", destination.display()), error);
    if if_present(fs::read_dir(&destination))
        .map_err(failed)?
        .is_some_and(|mut names| names.next().is_some())
    {
        return Err(Error::Conflict(format!("{} is not empty", destination.display())));
    }
    // Under its own name it is either whole or absent.
    let draft = destination.with_added_extension(format!("partial-{}", std::process::id()));
    let attempt = || {
        let copy = OsDisk::new(&draft)?;
        copy.create_root()?;
        let copied = copy_log(&source, Arc::new(copy), &settings).and_then(|backup| {
            let finish = || {
                if if_present(fs::copy(source.locate(SETTINGS_FILE), draft.join(SETTINGS_FILE)))?
                    .is_some()
                {
                    fs::File::open(draft.join(SETTINGS_FILE))?.sync_all()?;
                }
                fs::File::open(&draft)?.sync_all()?;
                fs::rename(&draft, &destination)?;
                fs::File::open(destination.parent().unwrap_or(&destination))?.sync_all()
            };
            finish().map(|()| backup).map_err(failed)
        });
        copied.inspect_err(|_| drop(fs::remove_dir_all(&draft)))
    };
    super::beside_a_running_bus(attempt)
}

/// The log only grows at its head, so any run of intact frames from its start is a state that the
/// bus was in. That is why no lock is needed.
pub(crate) fn copy_log(
    source: &Arc<dyn Disk>,
    destination: Arc<dyn Disk>,
    settings: &Settings,
) -> Result<Backup> {
    let (segments, damage) = Segments::survey(source.clone(), 0)?;
    damage.into_iter().next().map_or(Ok(()), |damage| Err(Error::Corrupt(damage)))?;
    let segments = Arc::new(segments);
    let mut walk = Recovery::new(&segments, None, 0)?;
    let start = walk.position();
    let mut copy = LogCopy::create(destination, super::repair::new_salt(), start, settings)?;
    while let Some(frame) = walk.next_frame()? {
        copy.keep(&frame)?;
    }
    // A frame that is intact on a second look was only being written, after the backup began.
    let has_caught_up = walk.position() >= segments.writable_end();
    if let Stop::Corrupt(damage) = walk.examine()?
        && !has_caught_up
        && Scanner::new(&segments).frame(walk.position())?.is_none()
    {
        return Err(Error::Corrupt(damage));
    }
    let (copied, end) = copy.finish()?;
    let mut replay = Replay::from_nothing(&copied, settings);
    replay.run(&copied, end)?;
    replay.checkpoint();
    lost_start(&segments, start, &replay.ledger)
        .map_or(Ok(Backup { bytes: end - start }), |damage| Err(Error::Corrupt(damage)))
}

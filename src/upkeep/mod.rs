//! Checking, repairing and copying a bus directory. These calls block.

mod backup;
mod census;
mod repair;
mod verify;

use std::path::Path;
use std::sync::Arc;

pub use backup::{Backup, backup};
pub use repair::{LostMessage, Repair, repair};
pub use verify::{Verification, verify};
pub(crate) use {
    backup::copy_log,
    verify::{verify_disk, verify_running},
};

use crate::disk::{Disk, OsDisk, if_present};
use crate::engine::holds_a_bus;
use crate::message::{Error, Result, Settings};

const SETTINGS_FILE: &str = "tapebus.toml";

fn open(directory: &Path) -> Result<(Arc<dyn Disk>, Settings)> {
    let disk = OsDisk::new(directory)?;
    holds_a_bus(&disk)?;
    Ok((Arc::new(disk), read_settings(directory)?))
}

pub(crate) fn read_settings(directory: &Path) -> Result<Settings> {
    let path = directory.join(SETTINGS_FILE);
    let text = if_present(std::fs::read_to_string(&path))
        .map_err(|error| Error::io(format_args!("read {}", path.display()), error))?;
    Settings::from_toml(&text.unwrap_or_default()).map_err(|error| error.within(path.display()))
}

/// A running bus may delete a segment just as it is about to be read, so a failure gets a few more tries.
fn beside_a_running_bus<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    (1..5).fold(attempt(), |last, _| match last {
        Err(error) if error.is_storage_failure() && !error.is_out_of_space() => attempt(),
        settled => settled,
    })
}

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
pub(crate) use {backup::copy_log, verify::verify_disk};

use crate::bus::read_settings;
use crate::disk::{Disk, OsDisk};
use crate::engine::holds_a_bus;
use crate::message::{Result, Settings};

fn open(directory: &Path) -> Result<(Arc<dyn Disk>, Settings)> {
    let disk = OsDisk::new(directory)?;
    holds_a_bus(&disk)?;
    Ok((Arc::new(disk), read_settings(directory)?))
}

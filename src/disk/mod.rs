//! The one seam for all file access, so that a simulated power cut covers the log and the index.

mod blocks;
mod os;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use blocks::{BLOCK_BYTES, Blocks};
pub(crate) use os::OsDisk;

use crate::message::Result;

/// A bus directory. Paths are relative to it, and `""` is the directory itself.
///
/// Creating, renaming and removing are not durable until [`Disk::sync_directory`].
pub(crate) trait Disk: Send + Sync {
    /// Takes the directory for this process, until the guard is dropped.
    fn lock(&self) -> Result<Box<dyn Send + Sync>>;
    /// Makes an empty file, in place of any that is there.
    fn create(&self, path: &str) -> io::Result<Arc<dyn File>>;
    fn open(&self, path: &str) -> io::Result<Arc<dyn File>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, path: &str) -> io::Result<()>;
    /// Succeeds if the directory is already there.
    fn create_directory(&self, path: &str) -> io::Result<()>;
    /// The names in a directory, sorted. A missing directory has none.
    fn list(&self, directory: &str) -> io::Result<Vec<String>>;
    fn sync_directory(&self, directory: &str) -> io::Result<()>;
    /// The path as a user would type it.
    fn locate(&self, path: &str) -> PathBuf;
}

/// An open file. Writes are not durable until [`File::sync`].
pub(crate) trait File: Send + Sync {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// Writes [`Blocks`] that will not be read soon, past the page cache where it can.
    fn write_blocks_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }
    fn size(&self) -> io::Result<u64>;
    /// Growing claims the space at once, so that a later write does not meet a full disk. False if
    /// the file system cannot do that, and has left a hole.
    fn resize(&self, size: u64) -> io::Result<bool>;
    fn sync(&self) -> io::Result<()>;
}

/// Turns "not found" into `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

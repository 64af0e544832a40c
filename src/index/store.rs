use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use redb::{Database, TableDefinition};
use serde::de::DeserializeOwned;

use super::Result;
use super::pages::CheckedPages;
use crate::disk::{Disk, if_present};
use crate::stored::decode;

pub(crate) const FILE: &str = "index.redb";

// Only integers and byte slices, whose encodings no release of redb has changed.
pub(super) type Table = TableDefinition<'static, u64, &'static [u8]>;
/// One row: the checkpoint's header, under the index's format number.
pub(super) const HEADER: Table = TableDefinition::new("header");
/// Unfinished messages and dead letters, by `seq`.
pub(super) const LIVE: Table = TableDefinition::new("live");
/// Done and cancelled messages, by `seq`.
pub(super) const FINISHED: Table = TableDefinition::new("finished");
pub(super) const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");

#[derive(Debug, thiserror::Error)]
pub(crate) enum IndexError {
    /// The file must be rebuilt from the log.
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Io(#[from] io::Error),
}

macro_rules! from_redb {
    ($($name:ident),*) => {$(
        impl From<redb::$name> for IndexError {
            fn from(error: redb::$name) -> Self {
                match redb::Error::from(error) {
                    redb::Error::Io(error) if error.kind() != io::ErrorKind::InvalidData => Self::Io(error),
                    error @ redb::Error::PreviousIo => Self::Io(io::Error::other(error)),
                    error => Self::Damaged(error.to_string()),
                }
            }
        }
    )*};
}

from_redb!(CommitError, CursorError, DatabaseError, StorageError, TableError, TransactionError);

pub(super) fn decoded<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    decode(bytes).ok_or_else(|| IndexError::Damaged("a row cannot be decoded".into()))
}

/// The redb file. It is opened when first needed, and again after an I/O error, as redb requires.
pub(super) struct Store {
    disk: Arc<dyn Disk>,
    cache_bytes: u64,
    database: RwLock<Option<Database>>,
    /// Whether the file is ours to keep, as opposed to a leftover to be replaced.
    exists: AtomicBool,
    is_damaged: Arc<AtomicBool>,
}

impl Store {
    pub fn fresh(disk: Arc<dyn Disk>, cache_bytes: u64) -> Self {
        Self {
            disk,
            cache_bytes,
            database: RwLock::new(None),
            exists: false.into(),
            is_damaged: Arc::default(),
        }
    }

    pub fn existing(disk: Arc<dyn Disk>, cache_bytes: u64) -> Result<Option<Self>> {
        let file = if_present(disk.open(FILE))?;
        Ok(file.map(|_| Self { exists: true.into(), ..Self::fresh(disk, cache_bytes) }))
    }

    /// Runs `work`, which must be safe to repeat.
    pub fn with<T>(&self, work: impl Fn(&Database) -> Result<T>) -> Result<T> {
        let attempt = || self.database.read().as_ref().map(|database| self.judged(work(database)));
        match attempt() {
            None | Some(Err(IndexError::Io(_))) => self.judged(self.reopen())?,
            Some(settled) => return settled,
        }
        attempt().unwrap_or_else(|| Err(io::Error::other("the index was closed").into()))
    }

    pub fn close(&self) {
        self.database.write().take();
    }

    fn judged<T>(&self, result: Result<T>) -> Result<T> {
        match result {
            Err(IndexError::Io(error)) if self.is_damaged.load(Ordering::Relaxed) => {
                Err(IndexError::Damaged(error.to_string()))
            }
            other => other,
        }
    }

    fn reopen(&self) -> Result<()> {
        let mut database = self.database.write();
        database.take();
        let file = if self.exists.load(Ordering::Relaxed) {
            self.disk.open(FILE)?
        } else {
            // Emptying the old file instead could leave its pages among ours after a power cut.
            if_present(self.disk.remove(FILE))?;
            self.is_damaged.store(false, Ordering::Relaxed);
            self.disk.create(FILE)?
        };
        let pages = CheckedPages { file, is_damaged: self.is_damaged.clone() };
        *database = Some(
            Database::builder()
                .set_cache_size(self.cache_bytes as usize)
                .create_with_backend(pages)?,
        );
        if !self.exists.load(Ordering::Relaxed) {
            self.disk.sync_directory("")?;
            self.exists.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use redb::{Database, TableDefinition};
use serde::de::DeserializeOwned;

use super::Result;
use super::pages::{CheckedPages, Flaw};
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
/// Finished messages by [group](crate::stored::Entry::groups): its number, and then the `seq`.
pub(super) const GROUPS: TableDefinition<u128, ()> = TableDefinition::new("groups");
pub(super) const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");

#[derive(Debug, thiserror::Error)]
pub(crate) enum IndexError {
    /// The file must be rebuilt from the log.
    #[error("{problem}")]
    Damaged { offset: u64, problem: String },
    #[error("{0}")]
    Io(#[from] io::Error),
}

impl IndexError {
    pub fn damaged(problem: impl ToString) -> Self {
        Self::Damaged { offset: 0, problem: problem.to_string() }
    }
}

macro_rules! from_redb {
    ($($name:ident),*) => {$(
        impl From<redb::$name> for IndexError {
            fn from(error: redb::$name) -> Self {
                match redb::Error::from(error) {
                    redb::Error::Io(error) if error.kind() != io::ErrorKind::InvalidData => Self::Io(error),
                    error @ redb::Error::PreviousIo => Self::Io(io::Error::other(error)),
                    error => Self::damaged(error),
                }
            }
        }
    )*};
}

from_redb!(
    CommitError,
    CompactionError,
    CursorError,
    DatabaseError,
    StorageError,
    TableError,
    TransactionError
);

pub(super) fn decoded<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    decode(bytes).ok_or_else(|| IndexError::damaged("a row cannot be decoded"))
}

/// The redb file. It is opened when first needed, and again after an I/O error, as redb requires.
pub(super) struct Store {
    disk: Arc<dyn Disk>,
    cache_bytes: u64,
    database: RwLock<Option<Database>>,
    /// Whether the file is ours to keep, as opposed to a leftover to be replaced.
    exists: AtomicBool,
    flaw: Arc<Flaw>,
}

impl Store {
    pub fn fresh(disk: Arc<dyn Disk>, cache_bytes: u64) -> Self {
        Self {
            disk,
            cache_bytes,
            database: RwLock::new(None),
            exists: false.into(),
            flaw: Arc::default(),
        }
    }

    pub fn existing(disk: Arc<dyn Disk>, cache_bytes: u64) -> Result<Option<Self>> {
        let file = if_present(disk.open(FILE))?;
        Ok(file.map(|_| Self { exists: true.into(), ..Self::fresh(disk, cache_bytes) }))
    }

    /// Runs `work`, which must be safe to repeat.
    pub fn with<T>(&self, work: impl Fn(&Database) -> Result<T>) -> Result<T> {
        let first = self.database.read().as_ref().map(|database| self.judged(work(database)));
        match first {
            None | Some(Err(IndexError::Io(_))) => {}
            Some(settled) => return settled,
        }
        // Held throughout, so that another thread's failing write cannot spoil this second try.
        let mut database = self.database.write();
        database.take();
        self.judged(self.open().and_then(|opened| work(database.insert(opened))))
    }

    /// Gives free pages back to the file system. Look-ups wait meanwhile.
    pub fn shrink(&self) -> Result<()> {
        let shrunk = self
            .database
            .write()
            .as_mut()
            .map(|database| database.compact(redb::CompactionMode::Balanced));
        self.judged(shrunk.transpose().map(drop).map_err(Into::into))
    }

    pub fn file_bytes(&self) -> u64 {
        self.disk.open(FILE).and_then(|file| file.size()).unwrap_or(0)
    }

    pub fn close(&self) {
        self.database.write().take();
    }

    fn judged<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| match *self.flaw.lock() {
            Some((offset, problem)) => IndexError::Damaged { offset, problem: problem.into() },
            None => error,
        })
    }

    fn open(&self) -> Result<Database> {
        let file = if self.exists.load(Ordering::Relaxed) {
            self.disk.open(FILE)?
        } else {
            // Emptying the old file instead could leave its pages among ours after a power cut.
            if_present(self.disk.remove(FILE))?;
            self.flaw.lock().take();
            self.disk.create(FILE)?
        };
        let disk = self.disk.clone();
        let pages = CheckedPages {
            file,
            discard: Box::new(move || disk.remove(FILE)),
            flaw: self.flaw.clone(),
            unsynced_bytes: 0.into(),
        };
        let database = Database::builder()
            .set_cache_size(self.cache_bytes as usize)
            .create_with_backend(pages)?;
        if !self.exists.load(Ordering::Relaxed) {
            self.disk.sync_directory("")?;
            self.exists.store(true, Ordering::Relaxed);
        }
        Ok(database)
    }
}

#[cfg(test)]
mod tests {
    use redb::{ReadableDatabase, ReadableTable};

    use super::*;
    use crate::sim::{Mishap, SimDisk};

    const CACHE_BYTES: u64 = 1 << 20;

    fn write(store: &Store, keys: std::ops::Range<u64>, value: &[u8]) -> Result<()> {
        store.with(|database| {
            let mut writing = database.begin_write()?;
            writing.set_quick_repair(true);
            let mut table = writing.open_table(LIVE)?;
            keys.clone().try_for_each(|key| table.insert(key, value).map(drop))?;
            drop(table);
            Ok(writing.commit()?)
        })
    }

    #[test]
    fn what_is_written_after_any_failed_step_of_a_shrink_survives_a_power_cut() {
        let mut survivors = 0;
        for (step, seed) in (0..80).flat_map(|step| (0..3).map(move |seed| (step, seed))) {
            let disk = SimDisk::new(seed);
            let store = Store::fresh(Arc::new(disk.clone()), CACHE_BYTES);
            for value in [&[1; 3000][..], &[3; 900]] {
                write(&store, 0..60, value).unwrap();
            }
            disk.plan(step, Mishap::Error);
            let _ = store.shrink();
            disk.plan(u64::MAX, Mishap::Error);
            // Otherwise it has asked to be rebuilt.
            if write(&store, 60..61, &[3; 900]).is_ok() {
                disk.restart();
                disk.cut_power();
                let reopened = Store::existing(Arc::new(disk), CACHE_BYTES).unwrap().unwrap();
                let read = reopened.with(|database| {
                    let table = database.begin_read()?.open_table(LIVE)?;
                    (0..61)
                        .map(|key| Ok(table.get(key)?.unwrap().value().to_vec()))
                        .collect::<Result<Vec<_>>>()
                });
                assert!(read.unwrap() == [[3; 900]; 61], "step {step}, seed {seed}");
                survivors += 1;
            }
        }
        assert!(survivors > 100, "{survivors}");
    }
}

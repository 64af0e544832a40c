use std::borrow::Cow;
use std::io;
use std::sync::Arc;

use super::crew::{Crew, Lane, Pending};
use super::recover;
use crate::broker::{Archive, Ledger, Tape};
use crate::index::{self, Index, IndexError, Mark, Written};
use crate::log::{Log, Segments};
use crate::message::{Error, Key, Result, Seq, Settings, Time};
use crate::stored::{Body, Contents, Entry, Event, Extent, Row, RowKey};

/// Publishing waits for the index once this many checkpoints' worth of log is ahead of it.
const CHECKPOINTS_BEHIND: u64 = 3;

/// The log and the index together, as the broker sees them.
pub(super) struct Storage {
    pub log: Log,
    pub crew: Arc<dyn Crew>,
    index: Index,
    settings: Arc<Settings>,
    /// The newest frame that has events.
    mark: Option<Mark>,
    time: Time,
    checkpointing: Option<Pending<Result<Written, IndexError>>>,
}

impl Storage {
    pub fn new(
        log: Log,
        index: Index,
        mark: Option<Mark>,
        crew: Arc<dyn Crew>,
        settings: Arc<Settings>,
    ) -> Self {
        Self { log, crew, index, settings, mark, time: Time::default(), checkpointing: None }
    }

    pub fn last_time(&self) -> Time {
        self.mark.map_or(Time::default(), |mark| mark.time)
    }

    /// Sets the time of the next frame.
    pub fn set_time(&mut self, time: Time) {
        self.time = time;
    }

    /// Runs `read` on another thread. All that it reads must be synced.
    pub fn read_beside(&self, read: impl FnOnce(&dyn Contents) + Send + 'static) {
        let segments = self.log.segments().clone();
        self.crew.start(Lane::Reads, Box::new(move || read(&*segments)));
    }

    /// Starts a checkpoint once enough has happened since the last.
    pub fn tend_index(&mut self, ledger: &mut Ledger) -> Result<()> {
        let covered =
            self.index.newest_mark().map_or(self.log.segments().span().start, |mark| mark.end);
        let behind = self.log.synced().saturating_sub(covered) / self.settings.checkpoint_bytes;
        let written = match behind {
            CHECKPOINTS_BEHIND.. => Pending::wait(&mut self.checkpointing, &*self.crew),
            _ => Pending::poll(&mut self.checkpointing),
        };
        self.absorb(written)?;
        if behind > 0 && self.checkpointing.is_none() && self.log.unsynced_bytes() == 0 {
            self.start_checkpoint(ledger);
        }
        Ok(())
    }

    /// Brings the index up to the log's head, which must be synced, if the disk allows.
    pub fn checkpoint_now(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.finish_checkpoint()?;
        self.start_checkpoint(ledger);
        self.finish_checkpoint()
    }

    fn start_checkpoint(&mut self, ledger: &mut Ledger) {
        self.mark.into_iter().for_each(|mark| self.index.freeze(ledger, mark));
        self.checkpointing = self
            .index
            .checkpoint()
            .map(|checkpoint| self.crew.run(Lane::Index, || checkpoint.write()));
    }

    fn finish_checkpoint(&mut self) -> Result<()> {
        let written = Pending::wait(&mut self.checkpointing, &*self.crew);
        self.absorb(written)
    }

    fn absorb(&mut self, written: Option<Result<Written, IndexError>>) -> Result<()> {
        match written {
            None => {}
            Some(Ok(written)) => self.index.settle(written),
            Some(Err(IndexError::Io(error))) => {
                tracing::warn!(%error, "the checkpoint is postponed")
            }
            Some(Err(IndexError::Damaged(problem))) => self.rebuild_index(&problem)?,
        }
        Ok(())
    }

    fn rebuild_index(&mut self, problem: &str) -> Result<()> {
        tracing::warn!(problem, "the index is damaged; rebuilding it from the log");
        // Whatever a checkpoint under way wrote is still in memory, and goes into the new file.
        Pending::wait(&mut self.checkpointing, &*self.crew);
        self.index.close();
        let covered = self.index.written().map_or(0, |mark| mark.end);
        let rebuilt = recover::rebuild(self.log.segments(), covered, &self.settings)?;
        let old = std::mem::replace(&mut self.index, rebuilt);
        self.index.succeed(old);
        Ok(())
    }

    /// A look-up that meets damage is answered from a rebuilt index, and its caller never knows.
    fn look_up<T>(&mut self, look: impl Fn(&Index) -> Result<T, IndexError>) -> Result<T> {
        let found = match look(&self.index) {
            Err(IndexError::Damaged(problem)) => {
                self.rebuild_index(&problem)?;
                look(&self.index)
            }
            found => found,
        };
        found.map_err(|error| index_error(self.log.segments(), error))
    }

    /// The buffer to append to, and the address of the frame's body.
    fn open_frame(&mut self) -> (&mut Vec<u8>, u64) {
        if self.log.body_address().is_none() {
            Body::begin(self.log.body(), self.time);
        }
        let address = self.log.body_address().expect("a frame was just opened");
        (self.log.body(), address)
    }
}

pub(super) fn index_error(segments: &Segments, error: IndexError) -> Error {
    let cause = match error {
        IndexError::Io(cause) => cause,
        IndexError::Damaged(problem) => io::Error::new(io::ErrorKind::InvalidData, problem),
    };
    Error::io(format_args!("read {}", segments.disk().locate(index::FILE).display()), cause)
}

impl Tape for Storage {
    fn record(&mut self, event: &Event) -> u64 {
        let (out, address) = self.open_frame();
        Body::push_event(out, event);
        address
    }

    fn attach(&mut self, write: &mut dyn FnMut(&mut Vec<u8>)) -> Extent {
        let (_, address) = self.open_frame();
        let body_bytes = self.log.head() - address;
        Body::push_content(self.log.body(), body_bytes, write)
    }

    fn end_frame(&mut self) {
        if let Some(frame) = self.log.end_frame() {
            self.mark = Some(Mark {
                salt: self.log.segments().salt(),
                frame,
                end: self.log.head(),
                time: self.time,
            });
        }
    }

    fn finished(&mut self, seq: Seq) -> Result<Option<Entry>> {
        self.look_up(|index| index.finished(seq))
    }

    fn finished_by_id(&mut self, id: Key) -> Result<Option<Entry>> {
        self.look_up(|index| index.finished_by_id(id))
    }

    fn finished_after(&mut self, seq: Seq, limit: usize) -> Result<Vec<Entry>> {
        self.look_up(|index| index.finished_after(seq, limit))
    }

    fn row(&mut self, key: &RowKey) -> Result<Option<Row>> {
        self.look_up(|index| index.row(key))
    }
}

impl Archive for Storage {
    fn put_finished(&mut self, entry: &Entry) {
        self.index.put_finished(entry);
    }

    fn put_row(&mut self, key: RowKey, row: Option<Row>) {
        self.index.put_row(key, row);
    }
}

impl Contents for Storage {
    fn unchecked(&self, extent: Extent) -> Result<Cow<'_, [u8]>> {
        self.log.read(extent.address, extent.length as usize)
    }

    fn damaged(&self, extent: Extent) -> Error {
        self.log.segments().damaged(extent)
    }
}

impl Contents for Segments {
    fn unchecked(&self, extent: Extent) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; extent.length as usize];
        self.read(extent.address, &mut bytes)?;
        Ok(Cow::Owned(bytes))
    }

    fn damaged(&self, extent: Extent) -> Error {
        Error::Corrupt(self.damage(extent.address, "stored content fails its checksum"))
    }
}

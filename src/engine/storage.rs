use std::borrow::Cow;
use std::io;
use std::sync::Arc;

use super::crew::{Crew, Lane, Pending};
use super::recover;
use crate::broker::{Archive, Framed, Ledger, Tape, Walk};
use crate::index::{self, Index, IndexError, Mark, Written};
use crate::log::{Address, FIRST_ADDRESS, Log, Scanner, Segments};
use crate::message::{Error, Key, Result, Seq, Settings, Time};
use crate::stored::{Body, Contents, Entry, Event, Extent, Row, RowKey};

/// Publishing waits for the index once this many checkpoints' worth of log is ahead of it.
const CHECKPOINTS_BEHIND: u64 = 3;

/// One page of the feed covers this much log, so that the engine is not held up.
const FEED_BYTES: u64 = 128 << 10;
/// About eight times what a message takes there.
const INDEX_BYTES_PER_MESSAGE: u64 = 1024;

/// The log and the index together, as the broker sees them.
pub(super) struct Storage {
    pub log: Log,
    pub crew: Arc<dyn Crew>,
    /// What lies before this may be deleted at any moment.
    pub log_start: Address,
    index: Index,
    settings: Arc<Settings>,
    /// The newest frame that has events.
    mark: Option<Mark>,
    time: Time,
    checkpointing: Option<Pending<Result<Written, IndexError>>>,
    shrunk_from: u64,
}

impl Storage {
    pub fn new(
        log: Log,
        index: Index,
        mark: Option<Mark>,
        crew: Arc<dyn Crew>,
        settings: Arc<Settings>,
    ) -> Self {
        Self {
            log,
            crew,
            index,
            settings,
            mark,
            time: Time::default(),
            checkpointing: None,
            shrunk_from: 0,
            log_start: FIRST_ADDRESS,
        }
    }

    pub fn last_time(&self) -> Time {
        self.mark.map_or(Time::default(), |mark| mark.time)
    }

    /// Whether no marker follows the last events.
    pub fn ends_in_events(&self) -> bool {
        self.mark.is_some_and(|mark| mark.end == self.log.head())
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

    /// Whether the last checkpoint is over, and enough has happened since.
    pub fn is_checkpoint_due(&mut self) -> Result<bool> {
        let covered =
            self.index.newest_mark().map_or(self.log.segments().span().start, |mark| mark.end);
        let behind = self.log.synced().saturating_sub(covered) / self.settings.checkpoint_bytes;
        let written = match behind {
            CHECKPOINTS_BEHIND.. => Pending::wait(&mut self.checkpointing, &*self.crew),
            _ => Pending::poll(&mut self.checkpointing),
        };
        self.absorb(written)?;
        Ok(behind > 0 && self.checkpointing.is_none())
    }

    /// Brings the index up to the log's head, which must be synced, if the disk allows.
    pub fn checkpoint_now(&mut self, ledger: &mut Ledger) -> Result<()> {
        self.finish_checkpoint()?;
        self.start_checkpoint(ledger);
        self.finish_checkpoint()
    }

    /// Has the index cover the log up to `address`, if the disk allows. Otherwise opening would have
    /// to rebuild it, once the segments before there are gone.
    pub fn checkpoint_past(&mut self, address: Address, ledger: &mut Ledger) -> Result<()> {
        if self.index.written().is_some_and(|mark| mark.frame >= address) {
            Ok(())
        } else {
            self.checkpoint_now(ledger)
        }
    }

    /// Gives the index's free pages back, once nearly all of it is free.
    pub fn shrink_index(&mut self, ledger: &mut Ledger) -> Result<()> {
        let file_bytes = self.index.file_bytes();
        let messages = ledger.live_count()
            + ledger.finished().iter().map(|held| held.done + held.cancelled).sum::<u64>();
        // If it did not shrink last time, it holds other rows, and another try would only repeat that.
        if file_bytes > 4 * self.settings.min_segment_bytes + messages * INDEX_BYTES_PER_MESSAGE
            && file_bytes != self.shrunk_from
        {
            self.checkpoint_now(ledger)?;
            self.shrunk_from = self.index.file_bytes();
            self.checkpointing = Some(self.crew.run(Lane::Index, self.index.shrinking()));
        }
        Ok(())
    }

    /// The log's head must be synced.
    pub fn start_checkpoint(&mut self, ledger: &mut Ledger) {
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
            Some(Err(IndexError::Damaged { problem, .. })) => self.rebuild_index(&problem)?,
        }
        Ok(())
    }

    fn rebuild_index(&mut self, problem: &str) -> Result<()> {
        tracing::warn!(problem, "the index is damaged; rebuilding it from the log");
        // Whatever a checkpoint under way wrote is still in memory, and goes into the new file.
        Pending::wait(&mut self.checkpointing, &*self.crew);
        self.index.close();
        // Segments must not be deleted under the rebuild.
        self.crew.finish(Lane::Reads);
        let covered = self.index.written().map_or(0, |mark| mark.end);
        let rebuilt = recover::rebuild(self.log.segments(), covered, &self.settings)?;
        let old = std::mem::replace(&mut self.index, rebuilt);
        self.index.succeed(old);
        Ok(())
    }

    /// A look-up that meets damage is answered from a rebuilt index, and its caller never knows.
    fn look_up<T>(&mut self, look: impl Fn(&Index) -> Result<T, IndexError>) -> Result<T> {
        let found = match look(&self.index) {
            Err(IndexError::Damaged { problem, .. }) => {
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

pub(crate) fn index_error(segments: &Segments, error: IndexError) -> Error {
    let cause = match error {
        IndexError::Io(cause) => cause,
        IndexError::Damaged { problem, .. } => io::Error::new(io::ErrorKind::InvalidData, problem),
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
            let origin = self.mark.map_or(FIRST_ADDRESS, |mark| mark.origin);
            self.mark = Some(Mark {
                salt: self.log.segments().salt(),
                origin,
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

    fn finished_along(&mut self, walk: Walk, limit: usize) -> Result<Vec<Entry>> {
        self.look_up(|index| index.finished_along(walk, limit))
    }

    fn members(&mut self, group: u64, walk: Walk, limit: usize) -> Result<Vec<Seq>> {
        self.look_up(|index| index.members(group, walk, limit))
    }

    fn row(&mut self, key: &RowKey) -> Result<Option<Row>> {
        self.look_up(|index| index.row(key))
    }

    fn frames_after(&mut self, address: Option<Address>) -> Result<(Vec<Framed>, Address)> {
        let (segments, synced, mut frames) = (self.log.segments(), self.log.synced(), Vec::new());
        let start =
            address.map_or(synced, |address| if address == 0 { self.log_start } else { address });
        let (mut scanner, mut end) = (Scanner::new(segments), start);
        let expired =
            || Error::NotFound(format!("the cursor {start}, which may be older than history,"));
        if !(self.log_start..=synced).contains(&start) {
            return Err(expired());
        }
        while end < synced && end - start < FEED_BYTES {
            let Some(frame) = scanner.frame(end)? else { break };
            frames.extend(
                Body::decode(frame.body, frame.body_address())
                    .map(|body| (frame.address..frame.end, body)),
            );
            end = frame.end;
        }
        if end == start && start < synced { Err(expired()) } else { Ok((frames, end)) }
    }

    fn versions(&mut self, conversation: Key) -> Result<Vec<u64>> {
        self.look_up(|index| index.versions(conversation))
    }
}

impl Archive for Storage {
    fn put_finished(&mut self, entry: &Entry) {
        self.index.put_finished(entry);
    }

    fn forget_finished(&mut self, seq: Seq) {
        self.index.forget_finished(seq);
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

//! Bringing the file up to date, and reading the live state back from it.

use std::ops::Bound;
use std::sync::Arc;

use redb::{ReadTransaction, ReadableTable, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::ids::{self, Generation, IdMap};
use super::store::{FINISHED, GROUPS, HEADER, LIVE, ROWS, Store, Table, decoded};
use super::{Index, Layer, Result, member};
use crate::broker::Ledger;
use crate::log::Address;
use crate::message::{Key, Seq, Time};
use crate::stored::{Entry, Finished, Row, Totals, encode};

/// An index of another format is simply rebuilt, so this can change without a migration.
const FORMAT: u64 = 2;

/// The last frame that a checkpoint covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mark {
    /// Says which log the frame is in.
    pub salt: u64,
    /// The first frame that the state was built from. If the log was needed before that, some is lost.
    pub origin: Address,
    pub frame: Address,
    pub end: Address,
    pub time: Time,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Header {
    pub mark: Mark,
    totals: Totals,
    finished: Vec<Finished>,
}

impl Header {
    pub fn read(reading: &ReadTransaction) -> Result<Option<Self>> {
        let table = match reading.open_table(HEADER) {
            Err(redb::TableError::TableDoesNotExist(_)) => return Ok(None),
            table => table?,
        };
        table.get(FORMAT)?.map(|row| decoded(row.value())).transpose()
    }
}

pub(super) fn load_ledger(reading: &ReadTransaction, header: Header) -> Result<Ledger> {
    let mut facts = Vec::new();
    for row in reading.open_table(ROWS)?.iter()? {
        let Row::Fact(fact, address) = decoded(row?.1.value())? else { break };
        facts.push((fact, address));
    }
    let mut ledger = Ledger::from_checkpoint(header.totals, header.finished, facts);
    for row in reading.open_table(LIVE)?.iter()? {
        ledger.insert(decoded(row?.1.value())?);
    }
    Ok(ledger)
}

/// A layer that takes no more changes, with all else that its checkpoint writes.
#[derive(Clone)]
pub(super) struct Frozen {
    pub layer: Arc<Layer>,

    sealed: Option<Arc<IdMap>>,
    header: Header,
}

impl Frozen {
    pub fn sealed_id(&self, id: Key) -> Option<Seq> {
        self.sealed.as_ref()?.get(&id).copied()
    }

    pub fn unsealed(self) -> Self {
        Self { sealed: None, ..self }
    }

    /// It comes before the messages are written, since only a forgotten one's row knows its groups.
    fn write_groups(&self, writing: &WriteTransaction) -> Result<()> {
        let (layer, mut groups) = (&self.layer, writing.open_table(GROUPS)?);
        let finished = writing.open_table(FINISHED)?;
        for (seq, _) in politely(layer.finished.iter().filter(|(_, place)| place.is_none())) {
            let Some(row) = finished.get(seq.0)? else { continue };
            for group in decoded::<Entry>(row.value())?.groups() {
                groups.remove(member(group, seq))?;
            }
        }
        for member in &layer.groups {
            if matches!(layer.finished.get(Seq(*member as u64)), Some(Some(_))) {
                groups.insert(member, ())?;
            }
        }
        Ok(())
    }

    fn write(&self, writing: &WriteTransaction) -> Result<Option<Generation>> {
        let Self { layer, header, .. } = self;

        self.write_groups(writing)?;
        write_sorted(writing, FINISHED, layer.encoded(&layer.finished))?;
        write_sorted(writing, LIVE, layer.encoded(&layer.live))?;
        let mut rows = writing.open_table(ROWS)?;
        for (key, row) in &layer.rows {
            match row {
                Some(row) => rows.insert(&*encode(key), &*encode(row))?,
                None => rows.remove(&*encode(key))?,
            };
        }
        writing.open_table(HEADER)?.insert(FORMAT, &*encode(header))?;
        ids::remove_through(writing, header.totals.log_start)?;
        ids::write_journal(
            writing,
            header.mark.end,
            if self.sealed.is_some() { &[] } else { &layer.ids },
        )?;
        self.sealed.as_ref().map(|ids| Generation::write(writing, header.mark.end, ids)).transpose()
    }
}

/// Offers the core now and then. The scheduler may have queued the engine behind this thread.
fn politely<T>(items: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    items.into_iter().zip(1..).map(|(item, count): (T, u64)| {
        if count.is_multiple_of(512) {
            std::thread::yield_now();
        }
        item
    })
}

/// Nearly all rows come after the table's last, and a cursor appends those several times as fast.
fn write_sorted<'a>(
    writing: &WriteTransaction,
    table: Table,
    rows: impl Iterator<Item = (Seq, Option<&'a [u8]>)>,
) -> Result<()> {
    let mut table = writing.open_table(table)?;
    let last = table.last()?.map_or(0, |(key, _)| key.value());
    let mut rows = politely(rows).peekable();
    while let Some((seq, row)) = rows.next_if(|(seq, _)| seq.0 <= last) {
        match row {
            Some(row) => table.insert(seq.0, row)?,
            None => table.remove(seq.0)?,
        };
    }
    let mut end = table.upper_bound_mut(Bound::<u64>::Unbounded)?;
    for (seq, row) in rows {
        row.map_or(Ok(()), |row| end.insert_before(seq.0, row))?;
    }
    Ok(end.close()?)
}

/// The work of one checkpoint, for any thread to do.
pub(crate) struct Checkpoint {
    store: Arc<Store>,
    layers: Vec<Frozen>,
}

/// What a checkpoint wrote.
pub(crate) struct Written {
    layers: usize,
    generations: Vec<Generation>,
}

impl Checkpoint {
    pub fn write(self) -> Result<Written> {
        self.store.with(|database| {
            let mut writing = database.begin_write()?;
            // Without this, opening after a crash walks the whole file.
            writing.set_quick_repair(true);
            let mut generations = Vec::new();
            for frozen in &self.layers {
                generations.extend(frozen.write(&writing)?);
            }
            writing.commit()?;
            Ok(Written { layers: self.layers.len(), generations })
        })
    }
}

impl Index {
    /// Closes the open layer. All up to `mark` must be synced: the index never leads the log.
    pub fn freeze(&mut self, ledger: &mut Ledger, mark: Mark) {
        if self.newest_mark() == Some(mark) {
            return;
        }
        let header = Header { mark, totals: ledger.totals(), finished: ledger.finished() };
        self.ids.drop_through(header.totals.log_start);
        for (seq, entry) in ledger.take_changes() {
            let place = entry.map(|entry| self.open.encode(entry));
            self.open.live.insert(seq, place);
        }
        let layer = Arc::new(std::mem::take(&mut self.open));
        self.frozen.push(Frozen { layer, sealed: self.ids.seal_if_full().map(Arc::new), header });
    }

    /// The end of what is frozen or written.
    pub fn newest_mark(&self) -> Option<Mark> {
        self.frozen.last().map(|frozen| frozen.header.mark).or(self.written)
    }

    /// The work of writing all that is frozen, if anything is.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        (!self.frozen.is_empty())
            .then(|| Checkpoint { store: self.store.clone(), layers: self.frozen.clone() })
    }

    /// The work of giving the file's free pages back, for any thread to do.
    pub fn shrinking(&self) -> impl FnOnce() -> Result<Written> + Send + use<> {
        let store = self.store.clone();
        move || store.shrink().map(|()| Written { layers: 0, generations: Vec::new() })
    }

    /// Drops from memory what a checkpoint has written.
    pub fn settle(&mut self, written: Written) {
        self.ids.add(written.generations);
        if let Some(Frozen { header, .. }) = self.frozen.drain(..written.layers).next_back() {
            self.written = Some(header.mark);
            self.ids.drop_through(header.totals.log_start);
        }
    }
}

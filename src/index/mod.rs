//! The redb checkpoint, and look-ups in history. It holds nothing that the log cannot rebuild.
//!
//! Changes gather in memory, in layers. A checkpoint writes the frozen layers on another thread,
//! and only then are they dropped, so a look-up always sees all that was applied.

mod checkpoint;
mod ids;
mod pages;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};
use std::sync::Arc;

use redb::{ReadableDatabase, ReadableTable};

pub(crate) use checkpoint::{Mark, Written};
pub(crate) use store::{FILE, IndexError};

use self::checkpoint::{Frozen, Header};
use self::ids::Ids;
use self::store::{FINISHED, GROUPS, ROWS, Store, decoded};
use crate::broker::{Archive, Ledger, Walk};
use crate::disk::Disk;
use crate::message::{Key, Seq, SeqMap, Settings};
use crate::stored::{Entry, Row, RowKey, encode, encode_into};

type Result<T> = std::result::Result<T, IndexError>;

pub(crate) struct Index {
    store: Arc<Store>,
    /// How much of the log the file covers. With `None` there is nothing in it to read.
    written: Option<Mark>,
    /// Oldest first. There are several only while checkpoints fail.
    frozen: Vec<Frozen>,
    open: Layer,
    ids: Ids,
}

/// Changes that are not in the file yet. `None` is a removal.
#[derive(Default)]
struct Layer {
    finished: Places,
    /// Filled as the layer is frozen.
    live: Places,
    encoded: Vec<u8>,
    ids: Vec<(Key, Seq)>,
    groups: BTreeSet<u128>,
    rows: BTreeMap<RowKey, Option<Row>>,
}

/// Where in a layer's `encoded` each entry lies.
type Places = SeqMap<Option<Range<usize>>>;

impl Layer {
    fn encode(&mut self, entry: &Entry) -> Range<usize> {
        let start = self.encoded.len();
        encode_into(entry, &mut self.encoded);
        start..self.encoded.len()
    }

    fn encoded<'a>(&'a self, places: &'a Places) -> impl Iterator<Item = (Seq, Option<&'a [u8]>)> {
        places.iter().map(|(seq, place)| (seq, place.clone().map(|place| &self.encoded[place])))
    }

    fn entry(&self, place: &Option<Range<usize>>) -> Result<Option<Entry>> {
        place.clone().map(|place| decoded(&self.encoded[place])).transpose()
    }
}

fn member(group: u64, seq: Seq) -> u128 {
    u128::from(group) << 64 | u128::from(seq.0)
}

impl Index {
    /// An index that covers nothing yet. Its first checkpoint replaces whatever file is there.
    pub fn empty(disk: Arc<dyn Disk>, settings: &Settings) -> Self {
        Self {
            store: Arc::new(Store::fresh(disk, settings.index_cache_bytes)),
            written: None,
            frozen: Vec::new(),
            open: Layer::default(),
            ids: Ids::new(settings.ids_per_generation as usize),
        }
    }

    /// Opens the file, and loads the state that belongs in memory.
    pub fn load(disk: Arc<dyn Disk>, settings: &Settings) -> Result<Option<(Self, Ledger)>> {
        let Some(store) = Store::existing(disk.clone(), settings.index_cache_bytes)? else {
            return Ok(None);
        };
        let loaded = store.with(|database| {
            let reading = database.begin_read()?;
            let Some(header) = Header::read(&reading)? else { return Ok(None) };
            let ids = Ids::load(&reading, settings.ids_per_generation as usize)?;
            Ok(Some((header.mark, ids, checkpoint::load_ledger(&reading, header)?)))
        })?;
        Ok(loaded.map(|(mark, ids, ledger)| {
            (
                Self {
                    store: Arc::new(store),
                    written: Some(mark),
                    ids,
                    ..Self::empty(disk, settings)
                },
                ledger,
            )
        }))
    }

    pub fn written(&self) -> Option<Mark> {
        self.written
    }

    /// Lets go of the file, so that a rebuilt index can take its place.
    pub fn close(&self) {
        self.store.close();
    }

    /// Takes over what `old` holds in memory. This index must cover just what `old`'s file did.
    pub fn succeed(&mut self, old: Self) {
        for layer in old.frozen.iter().map(|frozen| &*frozen.layer).chain([&old.open]) {
            layer.ids.iter().for_each(|(id, seq)| self.ids.insert(*id, *seq));
        }
        self.frozen.extend(old.frozen.into_iter().map(Frozen::unsealed));
        self.open = old.open;
    }

    /// Newest first.
    fn layers(&self) -> impl DoubleEndedIterator<Item = &Layer> {
        [&self.open].into_iter().chain(self.frozen.iter().rev().map(|frozen| &*frozen.layer))
    }

    fn read<T: Default>(&self, read: impl Fn(&redb::ReadTransaction) -> Result<T>) -> Result<T> {
        match self.written {
            Some(_) => self.store.with(|database| read(&database.begin_read()?)),
            None => Ok(T::default()),
        }
    }

    pub fn finished(&self, seq: Seq) -> Result<Option<Entry>> {
        match self.layers().find_map(|layer| Some((layer, layer.finished.get(seq)?))) {
            Some((layer, place)) => layer.entry(place),
            None => self.read(|reading| {
                reading
                    .open_table(FINISHED)?
                    .get(seq.0)?
                    .map(|row| decoded(row.value()))
                    .transpose()
            }),
        }
    }

    /// The id tables only suggest; the entry itself says whether it has the id.
    pub fn finished_by_id(&self, id: Key) -> Result<Option<Entry>> {
        let mut candidates: Vec<Seq> = self.ids.recent(id).into_iter().collect();
        candidates.extend(self.frozen.iter().filter_map(|frozen| frozen.sealed_id(id)));
        for generation in self.ids.generations_with(id) {
            candidates.extend(self.read(|reading| generation.find(reading, id))?);
        }
        for seq in candidates {
            if let Some(entry) = self.finished(seq)?.filter(|entry| entry.id == id) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    /// The first finished messages of a walk.
    pub fn finished_along(&self, walk: Walk, limit: usize) -> Result<Vec<Entry>> {
        // Each source gives its first `limit` that no newer one overrides, so the first `limit` of
        // all are among them.
        let is_overridden = |seq: Seq, newer: usize| {
            self.layers().take(newer).any(|layer| layer.finished.get(seq).is_some())
        };
        let mut places = Vec::new();
        for (newer, layer) in self.layers().enumerate() {
            let held = walk.order(layer.finished.range(walk.range()));
            let held = held.filter(|(seq, place)| place.is_some() && !is_overridden(*seq, newer));
            places.extend(held.take(limit).map(|(seq, place)| (seq, layer, place)));
        }
        walk.keep_first(&mut places, limit, |(seq, ..)| *seq);
        // What lies beyond a full page from memory is not worth decoding.
        let is_wanted =
            |seq: Seq| places.get(limit - 1).is_none_or(|(last, ..)| walk.is_before(seq, *last));
        let mut entries = self.read(|reading| {
            let (table, mut entries) = (reading.open_table(FINISHED)?, Vec::<Entry>::new());
            for row in walk.order(table.range(walk.range().start().0..=walk.range().end().0)?) {
                let (seq, row) = row?;
                if entries.len() == limit || !is_wanted(Seq(seq.value())) {
                    break;
                } else if !is_overridden(Seq(seq.value()), usize::MAX) {
                    entries.push(decoded(row.value())?);
                }
            }
            Ok(entries)
        })?;
        let last = entries.get(limit - 1).map(|last| last.seq);
        for (_, layer, place) in
            places.iter().filter(|(seq, ..)| last.is_none_or(|last| walk.is_before(*seq, last)))
        {
            entries.extend(layer.entry(place)?);
        }
        walk.keep_first(&mut entries, limit, |entry| entry.seq);
        Ok(entries)
    }

    /// The first finished messages of a group along a walk. Some may have been forgotten since.
    pub fn members(&self, group: u64, walk: Walk, limit: usize) -> Result<Vec<Seq>> {
        let range = || member(group, *walk.range().start())..=member(group, *walk.range().end());
        let mut members: Vec<u128> = self.read(|reading| {
            let table = reading.open_table(GROUPS)?;
            walk.order(table.range(range())?).take(limit).map(|row| Ok(row?.0.value())).collect()
        })?;
        members.extend(
            self.layers().flat_map(|layer| walk.order(layer.groups.range(range())).take(limit)),
        );
        let mut members = members.into_iter().map(|member| Seq(member as u64)).collect();
        walk.keep_first(&mut members, limit, |seq| *seq);
        Ok(members)
    }

    pub fn versions(&self, conversation: Key) -> Result<Vec<u64>> {
        let (first, last) =
            (RowKey::Snapshot(conversation, 0), RowKey::Snapshot(conversation, u64::MAX));
        let rows = self.rows_between(Some((first, last)))?.into_keys();
        Ok(rows
            .filter_map(
                |key| if let RowKey::Snapshot(_, version) = key { Some(version) } else { None },
            )
            .collect())
    }

    /// The rows between two keys that differ only in their last number, or else all rows.
    pub fn rows_between(&self, bounds: Option<(RowKey, RowKey)>) -> Result<BTreeMap<RowKey, Row>> {
        // Numbers are not stored in order, but 0 and the largest still enclose all the others.
        let (from, to) = bounds
            .as_ref()
            .map_or((vec![], vec![u8::MAX]), |(from, to)| (encode(from), encode(to)));
        let mut rows = self.read(|reading| {
            let table = reading.open_table(ROWS)?;
            let decode = |(key, row): (redb::AccessGuard<&[u8]>, redb::AccessGuard<&[u8]>)| {
                Ok((decoded(key.value())?, decoded(row.value())?))
            };
            table.range(&*from..=&*to)?.map(|row| decode(row?)).collect::<Result<BTreeMap<_, _>>>()
        })?;
        let bounds = bounds.map_or((Bound::Unbounded, Bound::Unbounded), |(from, to)| {
            (Bound::Included(from), Bound::Included(to))
        });
        for (key, row) in self.layers().rev().flat_map(|layer| layer.rows.range(bounds.clone())) {
            match row {
                Some(row) => rows.insert(key.clone(), row.clone()),
                None => rows.remove(key),
            };
        }
        Ok(rows)
    }

    /// Reads the parts of the file that no other look-up would, to find damage in them.
    pub fn read_ids(&self) -> Result<()> {
        self.read(ids::read_all)
    }

    pub fn file_bytes(&self) -> u64 {
        self.store.file_bytes()
    }

    pub fn row(&self, key: &RowKey) -> Result<Option<Row>> {
        match self.layers().find_map(|layer| layer.rows.get(key)) {
            Some(row) => Ok(row.clone()),
            None => self.read(|reading| {
                reading
                    .open_table(ROWS)?
                    .get(&*encode(key))?
                    .map(|row| decoded(row.value()))
                    .transpose()
            }),
        }
    }
}

impl Archive for Index {
    fn put_finished(&mut self, entry: &Entry) {
        let place = self.open.encode(entry);
        self.open.finished.insert(entry.seq, Some(place));
        self.open.ids.push((entry.id, entry.seq));
        self.open.groups.extend(entry.groups().map(|group| member(group, entry.seq)));
        self.ids.insert(entry.id, entry.seq);
    }

    fn forget_finished(&mut self, seq: Seq) {
        self.open.finished.insert(seq, None);
    }

    fn put_row(&mut self, key: RowKey, row: Option<Row>) {
        self.open.rows.insert(key, row);
    }
}

//! From a finished message's id to its `seq`.
//!
//! Ids are random, so in one B-tree every insert would dirty a page of its own. Instead the newest
//! stay in memory, backed by a journal. Each full generation is sorted and written once, behind a
//! filter, and is dropped whole.

use foldhash::HashMap;
use redb::{ReadTransaction, ReadableTable, TableDefinition, WriteTransaction};

use super::Result;
use super::store::{IndexError, Table, decoded};
use crate::log::Address;
use crate::message::{Key, Seq};
use crate::stored::encode;

/// The ids of the open generation, a row for each checkpoint.
const JOURNAL: Table = TableDefinition::new("id_journal");
/// Each generation's filter, by the log address at which it was sealed.
const FILTERS: Table = TableDefinition::new("id_filters");
/// By generation in the high half and bucket in the low.
const BUCKETS: TableDefinition<u128, &[u8]> = TableDefinition::new("id_buckets");

/// With 16 bits of filter for each id, about one look-up in a thousand reads a bucket in vain.
const IDS_PER_BLOCK: usize = 16;
const BLOCKS_PER_BUCKET: usize = 8;
const BLOCK_BYTES: usize = 32;

type Bucket = Vec<([u8; 4], Seq)>;

pub(super) type IdMap = HashMap<Key, Seq>;

pub(super) struct Ids {
    recent: IdMap,
    generations: Vec<Generation>,
    generation_size: usize,
}

pub(crate) struct Generation {
    sealed_at: Address,
    /// A Bloom filter in blocks, so that a look-up touches one cache line.
    filter: Vec<u8>,
}

impl Ids {
    pub fn new(generation_size: usize) -> Self {
        Self { recent: IdMap::default(), generations: Vec::new(), generation_size }
    }

    pub fn load(reading: &ReadTransaction, generation_size: usize) -> Result<Self> {
        let mut ids = Self::new(generation_size);
        for row in reading.open_table(JOURNAL)?.iter()? {
            ids.recent.extend(decoded::<Vec<(Key, Seq)>>(row?.1.value())?);
        }
        for row in reading.open_table(FILTERS)?.iter()? {
            let (sealed_at, filter) = row?;
            ids.generations
                .push(Generation { sealed_at: sealed_at.value(), filter: filter.value().to_vec() });
        }
        Ok(ids)
    }

    pub fn insert(&mut self, id: Key, seq: Seq) {
        self.recent.insert(id, seq);
    }

    pub fn recent(&self, id: Key) -> Option<Seq> {
        self.recent.get(&id).copied()
    }

    pub fn generations_with(&self, id: Key) -> impl Iterator<Item = &Generation> {
        self.generations.iter().filter(move |generation| generation.may_hold(id))
    }

    /// Gives up the open generation if it is full.
    pub fn seal_if_full(&mut self) -> Option<IdMap> {
        let size = self.recent.len();
        (size >= self.generation_size).then(|| {
            std::mem::replace(
                &mut self.recent,
                IdMap::with_capacity_and_hasher(size, Default::default()),
            )
        })
    }

    pub fn add(&mut self, generations: Vec<Generation>) {
        self.generations.extend(generations);
    }

    /// Every message of a generation that was sealed before the log's start has since been
    /// forgotten, or written again and so put in a later one.
    pub fn drop_through(&mut self, log_start: Address) {
        self.generations.retain(|generation| generation.sealed_at > log_start);
    }
}

/// As [`Ids::drop_through`], in the file.
pub(super) fn remove_through(writing: &WriteTransaction, log_start: Address) -> Result<()> {
    writing.open_table(JOURNAL)?.retain_in(..=log_start, |_, _| false)?;
    writing.open_table(FILTERS)?.retain_in(..=log_start, |_, _| false)?;
    Ok(writing.open_table(BUCKETS)?.retain_in(..u128::from(log_start + 1) << 64, |_, _| false)?)
}

pub(super) fn read_all(reading: &ReadTransaction) -> Result<()> {
    reading
        .open_table(BUCKETS)?
        .iter()?
        .try_for_each(|row| decoded::<Bucket>(row?.1.value()).map(drop))
}

pub(super) fn write_journal(
    writing: &WriteTransaction,
    at: Address,
    ids: &[(Key, Seq)],
) -> Result<()> {
    let mut journal = writing.open_table(JOURNAL)?;
    if !ids.is_empty() {
        journal.insert(at, &*encode(&ids))?;
    }
    Ok(())
}

impl Generation {
    pub(super) fn write(
        writing: &WriteTransaction,
        sealed_at: Address,
        ids: &IdMap,
    ) -> Result<Self> {
        let mut generation =
            Self { sealed_at, filter: vec![0; ids.len().div_ceil(IDS_PER_BLOCK) * BLOCK_BYTES] };
        let mut buckets = vec![Vec::new(); ids.len().div_ceil(IDS_PER_BLOCK * BLOCKS_PER_BUCKET)];
        for (id, seq) in ids {
            let block = generation.block(*id);
            bits(*id)
                .for_each(|bit| generation.filter[block * BLOCK_BYTES + bit / 8] |= 1 << (bit % 8));
            buckets[block / BLOCKS_PER_BUCKET].push((tag(*id), *seq));
        }
        let mut table = writing.open_table(BUCKETS)?;
        // A commit that reported failure may have landed all the same.
        table
            .retain_in(generation.bucket_key(0)..generation.bucket_key(usize::MAX), |_, _| false)?;
        let mut end = table.upper_bound_mut(std::ops::Bound::Included(generation.bucket_key(0)))?;
        for (number, mut bucket) in buckets.into_iter().enumerate() {
            bucket.sort_unstable();
            end.insert_before(generation.bucket_key(number), &*encode(&bucket))?;
        }
        end.close()?;
        writing.open_table(FILTERS)?.insert(sealed_at, &*generation.filter)?;
        writing.open_table(JOURNAL)?.retain(|_, _| false)?;
        Ok(generation)
    }

    /// The messages that may have this id.
    pub(super) fn find(&self, reading: &ReadTransaction, id: Key) -> Result<Vec<Seq>> {
        let table = reading.open_table(BUCKETS)?;
        let row = table.get(self.bucket_key(self.block(id) / BLOCKS_PER_BUCKET))?;
        let row = row.ok_or_else(|| IndexError::damaged("a bucket of ids is missing"))?;
        let bucket: Bucket = decoded(row.value())?;
        Ok(bucket.into_iter().filter(|(held, _)| *held == tag(id)).map(|(_, seq)| seq).collect())
    }

    fn may_hold(&self, id: Key) -> bool {
        let block = &self.filter[self.block(id) * BLOCK_BYTES..][..BLOCK_BYTES];
        bits(id).fold(true, |all, bit| all & (block[bit / 8] & (1 << (bit % 8)) != 0))
    }

    fn block(&self, id: Key) -> usize {
        ((u128::from(id.halves().0) * (self.filter.len() / BLOCK_BYTES) as u128) >> 64) as usize
    }

    fn bucket_key(&self, number: usize) -> u128 {
        u128::from(self.sealed_at) << 64 | number as u128
    }
}

// A key is already a uniform hash. Its first bytes choose the block, the next four are its tag in
// the bucket, and each of the last eight chooses one of the block's 256 bits.
fn tag(id: Key) -> [u8; 4] {
    std::array::from_fn(|index| id.0[4 + index])
}

fn bits(id: Key) -> impl Iterator<Item = usize> {
    id.0.into_iter().skip(8).map(usize::from)
}

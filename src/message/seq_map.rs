use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use foldhash::HashMap;

use super::Seq;

const PAGE: u64 = 16;

/// An ordered map that finds a key in one step, by holding neighbours together in pages.
pub(crate) struct SeqMap<T> {
    pages: HashMap<u64, Box<[Option<T>; PAGE as usize]>>,
    order: BTreeSet<u64>,
    len: u64,
}

fn place(seq: Seq) -> (u64, usize) {
    (seq.0 / PAGE, (seq.0 % PAGE) as usize)
}

impl<T> SeqMap<T> {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn get(&self, seq: Seq) -> Option<&T> {
        let (page, slot) = place(seq);
        self.pages.get(&page)?[slot].as_ref()
    }

    pub fn get_mut(&mut self, seq: Seq) -> Option<&mut T> {
        let (page, slot) = place(seq);
        self.pages.get_mut(&page)?[slot].as_mut()
    }

    pub fn insert(&mut self, seq: Seq, value: T) {
        let (page, slot) = place(seq);
        let slots = self.pages.entry(page).or_insert_with(|| {
            self.order.insert(page);
            Box::default()
        });
        self.len += u64::from(slots[slot].replace(value).is_none());
    }

    pub fn remove(&mut self, seq: Seq) -> Option<T> {
        let (page, slot) = place(seq);
        let slots = self.pages.get_mut(&page)?;
        let value = slots[slot].take()?;
        if slots.iter().rev().all(Option::is_none) {
            self.pages.remove(&page);
            self.order.remove(&page);
        }
        self.len -= 1;
        Some(value)
    }

    pub fn range(&self, range: RangeInclusive<Seq>) -> impl DoubleEndedIterator<Item = (Seq, &T)> {
        let pages = self.order.range(place(*range.start()).0..=place(*range.end()).0);
        let held = pages.flat_map(|page| {
            let slots = self.pages[page].iter().enumerate();
            slots.filter_map(move |(slot, value)| {
                Some((Seq(page * PAGE + slot as u64), value.as_ref()?))
            })
        });
        held.filter(move |(seq, _)| range.contains(seq))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Seq, &T)> {
        self.range(Seq::MIN..=Seq::MAX)
    }
}

impl<T> Default for SeqMap<T> {
    fn default() -> Self {
        Self { pages: HashMap::default(), order: BTreeSet::new(), len: 0 }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_b_tree() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut map, mut model) = (SeqMap::default(), BTreeMap::new());
        for step in 0..20_000 {
            let mut any = || Seq([0, u64::MAX - 99][random.usize(..2)] + random.u64(..100));
            let (seq, other) = (any(), any());
            // It fills and empties by turns, so that pages come and go.
            if step / 2000 % 2 == 0 {
                map.insert(seq, step);
                model.insert(seq, step);
            } else {
                assert_eq!(map.remove(seq), model.remove(&seq));
            }
            assert_eq!((map.get(other), map.len()), (model.get(&other), model.len() as u64));
            let range = seq.min(other)..=seq.max(other);
            let expected = model.range(range.clone()).map(|(seq, value)| (*seq, value));
            assert!(map.range(range).rev().eq(expected.rev()));
        }
        assert_eq!((map.len(), map.pages.len(), map.order.len()), (0, 0, 0));
    }
}

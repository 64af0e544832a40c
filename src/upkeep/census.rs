//! Reads a whole log, past any damage, and works out the state that it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::broker::{Archive, Ledger};
use crate::engine::lost_start;
use crate::log::{Address, Frame, Recovery, Segments, Stop};
use crate::message::{Damage, Message, Name, Result, Seq, Time};
use crate::stored::{Body, Ending, Entry, Event, Phase, Row, RowKey, encode};

#[derive(Default)]
pub(super) struct Census {
    pub ledger: Ledger,
    pub history: History,
    pub damage: Vec<Damage>,
    pub records: u64,
    pub last_time: Time,
    /// Bytes of a write that was never confirmed, which opening sets aside.
    pub torn_bytes: u64,
    /// Whether the damage runs to the end of the log, so that there is no telling how much is gone.
    pub has_lost_its_end: bool,
    /// Messages whose record was in a damaged stretch, with their ids where those could be read.
    pub lost: BTreeMap<Seq, Option<String>>,
    /// Messages whose completion may have been in one.
    pub in_doubt: BTreeSet<Seq>,
    /// Messages that have events but no record. Trimming leaves these too, until a later record.
    unrecorded: BTreeSet<Seq>,
    /// The last `seq` before a damaged stretch, until the first after it is met.
    seq_before_damage: Option<Seq>,
}

/// What an index would hold, with each finished message as only a checksum.
#[derive(Default)]
pub(super) struct History {
    pub finished: BTreeMap<Seq, Summary>,
    /// Each name once, however many messages have it.
    namespaces: BTreeSet<Name>,
    pub rows: BTreeMap<RowKey, Row>,
}

pub(super) struct Summary {
    pub checksum: u32,
    pub is_done: bool,
    pub namespace: Name,
}

pub(super) fn checksum(entry: &Entry) -> u32 {
    crc32fast::hash(&encode(entry))
}

impl Archive for History {
    fn put_finished(&mut self, entry: &Entry) {
        let namespace =
            self.namespaces.get(&entry.route.namespace).unwrap_or(&entry.route.namespace).clone();
        self.namespaces.insert(namespace.clone());
        self.finished.insert(
            entry.seq,
            Summary {
                checksum: checksum(entry),
                is_done: entry.ending() == Some(Ending::Done),
                namespace,
            },
        );
    }

    fn forget_finished(&mut self, seq: Seq) {
        self.finished.remove(&seq);
    }

    fn put_row(&mut self, key: RowKey, row: Option<Row>) {
        match row {
            Some(row) => self.rows.insert(key, row),
            None => self.rows.remove(&key),
        };
    }
}

impl Census {
    /// `proven` is what the index vouches for. `keep` gets every intact frame before `end`.
    pub fn take(
        segments: &Arc<Segments>,
        proven: Address,
        end: Address,
        mut keep: impl FnMut(&Frame) -> Result<()>,
    ) -> Result<Self> {
        let (mut census, mut walk) = (Self::default(), Recovery::new(segments, None, proven)?);
        let origin = walk.position();
        loop {
            while walk.position() < end
                && let Some(frame) = walk.next_frame()?
            {
                match Body::decode(frame.body, frame.body_address()) {
                    Some(body) => census.apply(body),
                    None if frame.body.is_empty() => {}
                    None => {
                        census.note_damage(
                            segments.damage(frame.address, "the record cannot be decoded"),
                            true,
                        );
                        continue;
                    }
                }
                keep(&frame)?;
            }
            if walk.position() >= end {
                break;
            }
            match walk.examine()? {
                Stop::End => break,
                Stop::TornTail(torn) => {
                    census.torn_bytes = torn.end - torn.start;
                    break;
                }
                Stop::Corrupt(damage) => {
                    let frame_end = walk
                        .damaged_frame()?
                        .inspect(|frame| census.guess_at(frame))
                        .map(|frame| frame.end);
                    census.has_lost_its_end = !walk.skip_damage()?;
                    census.note_damage(damage, frame_end == Some(walk.position()));
                    if census.has_lost_its_end {
                        break;
                    }
                }
            }
        }
        // The trim that explains a running bus's start may come after `end`.
        census
            .damage
            .extend(lost_start(segments, origin, &census.ledger).filter(|_| end == Address::MAX));
        census.conclude();
        Ok(census)
    }

    pub fn messages(&self) -> u64 {
        self.ledger.live_count() + self.history.finished.len() as u64
    }

    fn apply(&mut self, body: Body) {
        (self.records, self.last_time) = (self.records + 1, body.time);
        for event in body.events {
            match (&event, event.subject()) {
                (Event::Stored(entry), _) => self.meet(entry.seq),
                (Event::Forgotten { seq, .. }, _) => self.meet(*seq),
                (_, Some(seq)) if self.ledger.get(seq).is_none() => {
                    self.unrecorded.insert(seq);
                }
                // It was still unfinished after the damage.
                (_, Some(seq)) => _ = self.in_doubt.remove(&seq),
                _ => {}
            }
            self.ledger.apply(event, body.time, body.address, &mut self.history);
        }
    }

    fn meet(&mut self, seq: Seq) {
        self.unrecorded.remove(&seq);
        self.lost.remove(&seq);
        if let Some(before) = self.seq_before_damage.take_if(|before| *before < seq) {
            // A repair leaves a wide gap in the numbers, which is no loss.
            for skipped in
                (before.0 + 1..seq.0).take_while(|_| seq.0 - before.0 < super::repair::SEQ_GAP)
            {
                self.lost.entry(Seq(skipped)).or_default();
            }
        }
    }

    /// A message is delivered and completed in two frames, so one frame can only have ended what
    /// was already with an agent.
    fn note_damage(&mut self, damage: Damage, is_one_frame: bool) {
        let could_end = |entry: &&Entry| {
            entry.phase == Phase::Leased || (!is_one_frame && entry.ending().is_none())
        };
        self.in_doubt.extend(self.ledger.after(Seq::MIN).filter(could_end).map(|entry| entry.seq));
        self.seq_before_damage = self
            .seq_before_damage
            .or(Some(self.ledger.totals().last_seq).filter(|_| self.records > 0));
        self.damage.push(damage);
    }

    /// Most damage is a few bits in a payload, which leaves the id readable. It is only reported,
    /// never stored.
    fn guess_at(&mut self, frame: &Frame) {
        for event in Body::decode(frame.body, 0).into_iter().flat_map(|body| body.events) {
            if let Event::Stored(entry) = event {
                let id =
                    frame.body.get(entry.envelope.address as usize..).and_then(Message::stored_id);
                let is_true =
                    |id: &&str| crate::message::Key::of(&[&entry.route.namespace, id]) == entry.id;
                self.lost.insert(entry.seq, id.filter(is_true).map(str::to_owned));
            }
        }
    }

    fn conclude(&mut self) {
        for seq in std::mem::take(&mut self.unrecorded) {
            self.lost.entry(seq).or_default();
        }
        self.lost.retain(|seq, _| {
            self.ledger.get(*seq).is_none() && !self.history.finished.contains_key(seq)
        });
        self.in_doubt.retain(|seq| self.ledger.get(*seq).is_some());
    }
}

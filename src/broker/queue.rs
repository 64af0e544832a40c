//! Where a message waits: for its time, for its turn among its order key, or for an agent.

use std::collections::{BTreeMap, BTreeSet};

use super::router::Place;
use super::timers::Timer;
use super::{Broker, Turn};
use crate::message::{Key, Seq};
use crate::stored::{Entry, Phase};

/// Ways to find live messages without scanning them.
#[derive(Default)]
pub(super) struct Lookups {
    /// Messages that have a parent, under their oldest ancestor.
    pub families: BTreeSet<(Seq, Seq)>,
    /// Messages whose trace is not their own id, under half of its key.
    pub traces: BTreeSet<(u64, Seq)>,
    /// Unfinished messages by order key and turn.
    pub orders: BTreeMap<(Key, Seq), Seq>,
    pub dead: BTreeSet<Seq>,
    /// Messages by the conversation and base version that they pin.
    pins: BTreeSet<(Key, u64, Seq)>,
}

impl Lookups {
    pub fn add(&mut self, entry: &Entry) {
        self.families.extend(family_key(entry));
        self.traces.extend(trace_key(entry));
        self.pins.extend(pin_key(entry));
    }

    pub fn remove(&mut self, entry: &Entry) {
        family_key(entry).map(|key| self.families.remove(&key));
        trace_key(entry).map(|key| self.traces.remove(&key));
        pin_key(entry).map(|key| self.pins.remove(&key));
    }

    pub fn is_pinned(&self, conversation: Key, base: u64) -> bool {
        self.pins
            .range((conversation, base, Seq::MIN)..=(conversation, base, Seq::MAX))
            .next()
            .is_some()
    }

    /// The live messages after `after` that descend from `root`.
    pub fn family(&self, root: Seq, after: Seq) -> impl Iterator<Item = Seq> {
        self.families.range((root, after.next())..=(root, Seq::MAX)).map(|(_, seq)| *seq)
    }

    fn first_in_order(&self, key: Key) -> Option<Seq> {
        self.orders.range((key, Seq::MIN)..=(key, Seq::MAX)).next().map(|(_, seq)| *seq)
    }
}

fn family_key(entry: &Entry) -> Option<(Seq, Seq)> {
    entry.parent().map(|_| (entry.root(), entry.seq))
}

fn pin_key(entry: &Entry) -> Option<(Key, u64, Seq)> {
    Some((entry.conversation()?, entry.pin()?.base, entry.seq))
}

fn trace_key(entry: &Entry) -> Option<(u64, Seq)> {
    (entry.trace() != entry.id).then(|| (entry.trace().halves().0, entry.seq))
}

impl Broker {
    /// Counts a message among the unfinished. [`Broker::schedule`] then puts it in line.
    pub(super) fn enlist(&mut self, seq: Seq) {
        let entry = &self.ledger[seq];
        self.router.update(&entry.route, |pool| pool.unfinished += 1);
        self.lookups.orders.extend(entry.order().map(|turn| (turn, seq)));
        if let Some(deadline) = entry.expires().filter(|_| entry.attempts.is_empty()) {
            self.timers.set(deadline, Timer::Expires(seq));
        }
    }

    /// Undoes [`Broker::enlist`], and lets the next message of the order key go.
    pub(super) fn delist(&mut self, turn: &mut Turn, seq: Seq) {
        let entry = &self.ledger[seq];
        let mut is_empty = false;
        self.router.update(&entry.route, |pool| {
            pool.unfinished -= 1;
            is_empty = pool.unfinished == 0;
        });
        if let Some((key, place)) = entry.order() {
            let was_first = self.lookups.first_in_order(key) == Some(seq);
            self.lookups.orders.remove(&(key, place));
            if let Some(next) = self.lookups.first_in_order(key).filter(|_| was_first) {
                self.schedule(turn, next);
            }
        }
        if is_empty {
            self.notify_drained(turn);
        }
    }

    /// Puts a waiting message wherever it has to wait next.
    pub(super) fn schedule(&mut self, turn: &Turn, seq: Seq) {
        let entry = &self.ledger[seq];
        if entry.phase == Phase::Leased {
            return;
        }
        if entry.due() > turn.now.time {
            self.timers.set(entry.due(), Timer::Due(seq));
        } else if entry.order().is_none_or(|(key, _)| self.lookups.first_in_order(key) == Some(seq))
        {
            let place = self.place(entry);
            self.router.update(&entry.route, |pool| _ = pool.ready.insert(place));
        }
    }

    /// Takes a message out of wherever it waits.
    pub(super) fn unschedule(&mut self, seq: Seq) {
        let entry = &self.ledger[seq];
        let place = self.place(entry);
        self.router.update(&entry.route, |pool| _ = pool.ready.remove(&place));
        self.timers.clear(entry.due(), Timer::Due(seq));
        entry
            .expires()
            .into_iter()
            .for_each(|deadline| self.timers.clear(deadline, Timer::Expires(seq)));
        self.isolations.values_mut().for_each(|isolation| isolation.forget(seq));
    }

    pub(super) fn place(&self, entry: &Entry) -> Place {
        let head_start = self.settings.priority_aging.saturating_mul(entry.priority.into());
        Place(entry.waiting_since() - head_start, entry.seq)
    }
}

//! Where a message waits: for its time, for other messages, for its turn in its order key, or for an agent.

use std::collections::{BTreeMap, BTreeSet};

use super::fanout::Spreading;
use super::router::Place;
use super::timers::Timer;
use super::{Broker, Turn, Walk};
use crate::message::{Key, Seq, Time};
use crate::stored::{Entry, Phase, Shared, Term};

/// Ways to find live messages without scanning them.
#[derive(Default)]
pub(super) struct Lookups {
    /// Messages that have a parent, under their oldest ancestor.
    families: BTreeSet<(Seq, Seq)>,
    /// Messages under half the key of their scope, and of their trace where that is not their own id.
    groups: BTreeSet<(u64, Seq)>,
    /// Unfinished messages by order key and turn.
    orders: BTreeMap<(Key, Seq), Seq>,
    /// Each message that is held by its `after`, under the first id there that has not ended.
    dependents: BTreeSet<(Key, Seq)>,
    pins: BTreeSet<(Shared, Seq)>,
    /// Steps that are not finished, under their parent.
    steps: BTreeSet<(Seq, Seq)>,
    pub dead: BTreeSet<Seq>,
}

/// The messages after `after` that a set holds under one key.
fn under<K: Ord + Copy>(set: &BTreeSet<(K, Seq)>, key: K, after: Seq) -> impl Iterator<Item = Seq> {
    set.range((key, after.next())..=(key, Seq::MAX)).map(|(_, seq)| *seq)
}

impl Lookups {
    pub fn add(&mut self, entry: &Entry) {
        self.families.extend(family_key(entry));
        self.steps.extend(step_key(entry));
        self.groups.extend(group_keys(entry));
        self.pins.extend(entry.uses().map(|shared| (shared, entry.seq)));
    }

    pub fn remove(&mut self, entry: &Entry) {
        family_key(entry).map(|key| self.families.remove(&key));
        step_key(entry).map(|key| self.steps.remove(&key));
        group_keys(entry).for_each(|key| _ = self.groups.remove(&key));
        entry.uses().for_each(|shared| _ = self.pins.remove(&(shared, entry.seq)));
    }

    pub fn is_pinned(&self, shared: Shared) -> bool {
        self.users(shared).next().is_some()
    }

    pub fn users(&self, shared: Shared) -> impl Iterator<Item = Seq> {
        under(&self.pins, shared, Seq::MIN)
    }

    /// The live messages after `after` that descend from `root`.
    pub fn family(&self, root: Seq, after: Seq) -> impl Iterator<Item = Seq> {
        under(&self.families, root, after)
    }

    /// The live messages after `after` that may be in this trace or scope.
    pub fn group(&self, key: Key, after: Seq) -> impl Iterator<Item = Seq> {
        under(&self.groups, key.group(), after)
    }

    /// The live messages that are in a family, or may be in a trace or a scope, with this number.
    pub fn members(&self, group: u64, walk: Walk, limit: usize) -> impl Iterator<Item = Seq> {
        let (first, last) = walk.range().into_inner();
        let family = walk
            .order(self.families.range((Seq(group), first)..=(Seq(group), last)))
            .map(|(_, seq)| *seq);
        let others =
            walk.order(self.groups.range((group, first)..=(group, last))).map(|(_, seq)| *seq);
        family.take(limit).chain(others.take(limit))
    }

    pub fn steps(&self, parent: Seq) -> impl Iterator<Item = Seq> {
        under(&self.steps, parent, Seq::MIN)
    }

    pub fn first_in_order(&self, key: Key) -> Option<Seq> {
        self.orders.range((key, Seq::MIN)..=(key, Seq::MAX)).next().map(|(_, seq)| *seq)
    }
}

fn family_key(entry: &Entry) -> Option<(Seq, Seq)> {
    entry.parent().map(|_| (entry.root(), entry.seq))
}

fn step_key(entry: &Entry) -> Option<(Seq, Seq)> {
    entry.parent().filter(|_| entry.is_step()).map(|parent| (parent, entry.seq))
}

fn group_keys(entry: &Entry) -> impl Iterator<Item = (u64, Seq)> {
    let trace = Some(entry.trace()).filter(|trace| *trace != entry.id);
    trace.into_iter().chain(entry.route.guard.scope()).map(|key| (key.group(), entry.seq))
}

impl Broker {
    /// Counts a message among the unfinished. [`Broker::schedule`] then puts it in line.
    pub(super) fn enlist(&mut self, seq: Seq) {
        let entry = &self.ledger[seq];
        self.router.enlist(&entry.route);
        self.backlog.add(entry.route.guard.author());
        self.lookups.orders.extend(entry.order().map(|turn| (turn, seq)));
        if let Some(deadline) = entry.expires().filter(|_| entry.attempts.is_empty()) {
            self.timers.set(deadline, Timer::Expires(seq));
        }
    }

    /// Undoes [`Broker::enlist`], and lets the next message of the order key go.
    pub(super) fn delist(&mut self, turn: &mut Turn, seq: Seq) {
        let entry = &self.ledger[seq];
        let is_last_of_lane = self.router.delist(&entry.route);
        self.backlog.remove(entry.route.guard.author());
        if let Some((key, place)) = entry.order() {
            let was_first = self.lookups.first_in_order(key) == Some(seq);
            self.lookups.orders.remove(&(key, place));
            if let Some(next) = self.lookups.first_in_order(key).filter(|_| was_first) {
                self.schedule(turn, next);
            }
        }
        if is_last_of_lane {
            self.notify_drained(turn);
        }
    }

    /// Puts a waiting message wherever it has to wait next.
    pub(super) fn schedule(&mut self, turn: &Turn, seq: Seq) {
        let entry = &self.ledger[seq];
        if matches!(entry.phase, Phase::Leased | Phase::Parked) {
            return;
        }
        if entry.due() > turn.now.time {
            self.timers.set(entry.due(), Timer::Due(seq));
        } else if let Some(dependency) = self.unended_dependency(entry) {
            self.lookups.dependents.insert((dependency.id, seq));
        } else if entry.route.target.kind.fans_out() {
            self.spreading.push_back(Spreading::of(seq));
        } else if entry.order().is_none_or(|(key, _)| self.lookups.first_in_order(key) == Some(seq))
        {
            self.router.set_ready(&entry.route, self.place(entry), true);
        }
    }

    /// Takes a message out of wherever it waits.
    pub(super) fn unschedule(&mut self, seq: Seq) {
        self.unstick(seq);
        let entry = &self.ledger[seq];
        self.router.set_ready(&entry.route, self.place(entry), false);
        self.timers.clear(entry.due(), Timer::Due(seq));
        entry
            .expires()
            .into_iter()
            .for_each(|deadline| self.timers.clear(deadline, Timer::Expires(seq)));
        entry.after().for_each(|id| _ = self.lookups.dependents.remove(&(id, seq)));
        self.isolations.values_mut().for_each(|isolation| isolation.forget(seq));
    }

    pub(super) fn unended_dependency(&self, entry: &Entry) -> Option<&Entry> {
        entry
            .after()
            .filter_map(|id| self.ledger.by_id(id))
            .find(|dependency| dependency.ending().is_none())
    }

    /// Lets those go on that were held until the message with this id ended.
    pub(super) fn wake_dependents(&mut self, turn: &Turn, id: Key) {
        for seq in under(&self.lookups.dependents, id, Seq::MIN).collect::<Vec<_>>() {
            self.lookups.dependents.remove(&(id, seq));
            self.schedule(turn, seq);
        }
    }

    /// Keeps the look-ups right across an event that changes what a message uses.
    pub(super) fn change_uses(&mut self, seq: Seq, change: impl FnOnce(&mut Self)) {
        self.lookups.remove(&self.ledger[seq]);
        change(self);
        self.lookups.add(&self.ledger[seq]);
    }

    pub(super) fn is_ready(&self, entry: &Entry) -> bool {
        entry.ending().is_none()
            && !entry.is_step()
            && self.router.of(&entry.route).0.ready.contains(&self.place(entry))
    }

    /// A retry takes its place as of when it fell due, so under load it is held back behind the backlog.
    pub(super) fn place(&self, entry: &Entry) -> Place {
        let head_start = self.settings.priority_aging.saturating_mul(entry.priority.into());
        Place(
            if entry.has(Term::IsControl) { Time::MIN } else { entry.due() - head_start },
            entry.seq,
        )
    }
}

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{Archive, Walk};
use crate::message::{Ack, AttemptOutcome, Counts, Key, Name, Seq, SeqMap, State, Time};
use crate::stored::{
    Attempt, Body, Ending, Entry, Event, Fact, FactKey, Finished, Phase, Route, Row, RowKey,
    Shared, Term, Totals,
};

/// An outage can cause thousands of deliveries. Past this many, free ones are forgotten first.
const ATTEMPTS_KEPT: usize = 100;

/// The durable state that is held in memory: unfinished messages, dead letters and facts.
///
/// Only [`Ledger::apply`] changes it, whether the bus is serving or recovering.
#[derive(Default)]
pub(crate) struct Ledger {
    live: SeqMap<Box<Entry>>,
    ids: HashMap<Key, Seq>,
    /// Each with the address of the frame body that noted it.
    facts: BTreeMap<FactKey, (Fact, u64)>,
    totals: Totals,
    /// By namespace.
    counts: BTreeMap<Name, Counts>,
    routes: HashSet<Arc<Route>>,
    /// The last checkpoint saw no later message, so those need no tracking.
    checkpointed: Seq,
    /// The earlier ones that have changed since.
    changed: BTreeSet<Seq>,
}

impl Ledger {
    pub fn from_checkpoint(
        totals: Totals,
        finished: Vec<Finished>,
        facts: Vec<(Fact, u64)>,
    ) -> Self {
        let facts = facts.into_iter().map(|noted| (noted.0.key(), noted)).collect();
        let mut ledger = Self { totals, facts, checkpointed: totals.last_seq, ..Self::default() };
        ledger.set_finished(finished);
        ledger
    }

    pub fn insert(&mut self, mut entry: Box<Entry>) {
        entry.route = self.share(entry.route);
        recount(&mut self.counts, &entry, None, counted_as(&entry));
        self.ids.insert(entry.id, entry.seq);
        self.live.insert(entry.seq, entry);
    }

    /// What the next checkpoint must write; `None` for a message that is no longer live.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (Seq, Option<&Entry>)> {
        let first_new = std::mem::replace(&mut self.checkpointed, self.totals.last_seq).next();
        let changed = std::mem::take(&mut self.changed).into_iter().map(|seq| (seq, self.get(seq)));
        changed
            .chain(self.live.range(first_new..=Seq::MAX).map(|(seq, entry)| (seq, Some(&**entry))))
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn counts(&self, namespace: &str) -> Counts {
        self.counts.get(namespace).copied().unwrap_or_default()
    }

    pub fn finished(&self) -> Vec<Finished> {
        let held = self.counts.iter().filter(|(_, counts)| counts.done + counts.cancelled > 0);
        held.map(|(namespace, counts)| Finished {
            namespace: namespace.clone(),
            done: counts.done,
            cancelled: counts.cancelled,
        })
        .collect()
    }

    /// How many messages are unfinished or dead.
    pub fn live_count(&self) -> u64 {
        self.live.len()
    }

    pub fn get(&self, seq: Seq) -> Option<&Entry> {
        self.live.get(seq).map(|entry| &**entry)
    }

    pub fn by_id(&self, id: Key) -> Option<&Entry> {
        self.get(*self.ids.get(&id)?)
    }

    pub fn after(&self, seq: Seq) -> impl Iterator<Item = &Entry> {
        self.along(Walk::After(seq))
    }

    pub fn along(&self, walk: Walk) -> impl Iterator<Item = &Entry> {
        walk.order(self.live.range(walk.range())).map(|(_, entry)| &**entry)
    }

    pub fn facts(&self) -> impl Iterator<Item = &Fact> {
        self.facts.values().map(|(fact, _)| fact)
    }

    /// The facts from `first` on, in the order of their keys.
    pub fn facts_from(&self, first: FactKey) -> impl Iterator<Item = &Fact> {
        self.facts.range(first..).map(|(_, (fact, _))| fact)
    }

    pub fn fact(&self, key: &FactKey) -> Option<&Fact> {
        self.noted(key).map(|(fact, _)| fact)
    }

    pub fn noted(&self, key: &FactKey) -> Option<&(Fact, u64)> {
        self.facts.get(key)
    }

    pub fn apply_all(&mut self, body: Body, archive: &mut dyn Archive) {
        body.events
            .into_iter()
            .for_each(|event| self.apply(event, body.time, body.address, archive));
    }

    /// An event about a message that is not here does nothing: the message's start has left the
    /// log, and a later record of its whole state follows if it is still wanted.
    pub fn apply(
        &mut self,
        event: Event,
        time: Time,
        body_address: u64,
        archive: &mut dyn Archive,
    ) {
        match event {
            Event::Stored(entry) => {
                self.totals.last_seq = self.totals.last_seq.max(entry.seq);
                if let Some(original) = entry.copy_of().and(entry.parent()) {
                    self.update(original, |original| {
                        let (first, last) = original.copies().unwrap_or((entry.seq, entry.seq));
                        original.set(Term::Copies {
                            first: first.min(entry.seq),
                            last: last.max(entry.seq),
                        });
                    });
                }
                self.remove(entry.seq);
                self.touch(entry.seq);
                if entry.is_finished() { retire(&entry, time, archive) } else { self.insert(entry) }
            }
            Event::Delivered { seq, agent, pin } => self.update(seq, |entry| {
                begin_attempt(entry, agent, time);
                pin.into_iter().for_each(|pin| entry.set(Term::Pinned(pin)));
            }),
            Event::Acked { seq, stage } => {
                self.update_attempt(seq, |attempt| acknowledge(attempt, stage, time))
            }
            Event::Progressed { seq, note } => {
                self.update_attempt(seq, |attempt| attempt.progress = Some(note))
            }
            Event::Extended { seq, until } => {
                self.update(seq, |entry| entry.set(Term::LeasedUntil(until)))
            }
            Event::Called { seq, child } => {
                self.update_attempt(seq, |attempt| attempt.calls.push(child))
            }
            Event::AttemptEnded { seq, outcome, failure } => self.update(seq, |entry| {
                if let Some(attempt) =
                    entry.attempts.last_mut().filter(|attempt| attempt.ended.is_none())
                {
                    attempt.failure = failure;
                    end_attempt(entry, outcome, time);
                }
            }),
            Event::Requeued { seq, due, alone } => self.update(seq, |entry| {
                entry.phase = due.map_or(Phase::Queued, |due| Phase::Retrying { due });
                if alone {
                    entry.set(Term::Alone);
                }
            }),
            Event::Parked { seq } => self.update(seq, |entry| entry.phase = Phase::Parked),
            Event::Ended { seq, how: Ending::Dead, outcome } => {
                self.update(seq, |entry| {
                    entry.phase = Phase::Ended { how: Ending::Dead, at: time, outcome }
                });
            }
            Event::Ended { seq, how, outcome } => {
                let Some(mut entry) = self.remove(seq) else { return };
                entry.phase = Phase::Ended { how, at: time, outcome };
                recount(&mut self.counts, &entry, None, counted_as(&entry));
                retire(&entry, time, archive);
            }
            Event::Redriven { seq, turn } => {
                self.totals.last_seq = self.totals.last_seq.max(turn);
                self.update(seq, |entry| {
                    (entry.phase, entry.spent) = (Phase::Queued, 0);
                    entry.unset(|term| {
                        matches!(term, Term::Expires(_) | Term::Alone | Term::OutageSince(_))
                    });
                    entry.set(Term::Redriven { at: time, turn });
                });
            }
            Event::ContextWritten { conversation, snapshot, is_latest, is_copy } => {
                if !is_copy {
                    archive.put_row(
                        RowKey::LastUsed(Shared::Context(conversation, snapshot.pin.base)),
                        Some(Row::LastUsed(time)),
                    );
                }
                archive.put_row(
                    RowKey::Snapshot(conversation, snapshot.pin.version),
                    Some(Row::Snapshot(snapshot)),
                );
                if is_latest {
                    archive.put_row(
                        RowKey::LatestSnapshot(conversation),
                        Some(Row::Snapshot(snapshot)),
                    );
                }
            }
            Event::Noted(fact) => {
                archive
                    .put_row(RowKey::Fact(fact.key()), Some(Row::Fact(fact.clone(), body_address)));
                self.facts.insert(fact.key(), (fact, body_address));
            }
            Event::Retracted(key) => {
                self.facts.remove(&key);
                archive.put_row(RowKey::Fact(key), None);
            }
            Event::ClockMoved { skew_micros } => self.totals.skew_micros = skew_micros,
            Event::Forgotten { seq, how, namespace } => {
                let count = ending_counter(self.counts.entry(namespace).or_default(), how);
                *count = count.saturating_sub(1);
                self.remove(seq);
                archive.forget_finished(seq);
            }
            Event::ContextForgotten { conversation, versions, is_whole } => {
                let keys = versions.into_iter().flat_map(|version| {
                    [
                        RowKey::Snapshot(conversation, version),
                        RowKey::LastUsed(Shared::Context(conversation, version)),
                    ]
                });
                keys.chain(is_whole.then_some(RowKey::LatestSnapshot(conversation)))
                    .for_each(|key| archive.put_row(key, None));
            }
            Event::Trimmed(totals, finished) => {
                self.totals = totals;
                self.set_finished(finished);
            }
            Event::Spread { seq, awaited } => self.update(seq, |entry| {
                entry.unset(|term| matches!(term, Term::After(_) | Term::Expires(_)));
                entry.terms = entry
                    .terms
                    .iter()
                    .copied()
                    .chain(awaited.into_iter().map(Term::After))
                    .chain([Term::Spread])
                    .collect();
            }),
            Event::ChunkStored { chunk, content } => {
                archive.put_row(RowKey::Chunk(chunk), Some(Row::Chunk(content)))
            }
            Event::ChunkForgotten(chunk) => archive.put_row(RowKey::Chunk(chunk), None),
            Event::Unshared(shared) => archive.put_row(RowKey::LastUsed(shared), None),
            Event::Purging { through } => self.totals.purge_through = through,
        }
    }

    fn set_finished(&mut self, finished: Vec<Finished>) {
        self.counts.values_mut().for_each(|counts| (counts.done, counts.cancelled) = (0, 0));
        self.counts.retain(|_, counts| *counts != Counts::default());
        for Finished { namespace, done, cancelled } in finished {
            let counts = self.counts.entry(namespace).or_default();
            (counts.done, counts.cancelled) = (done, cancelled);
        }
    }

    fn update(&mut self, seq: Seq, change: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.live.get_mut(seq) else { return };
        let before = counted_as(entry);
        change(entry);
        recount(&mut self.counts, entry, before, counted_as(entry));
        self.touch(seq);
    }

    fn update_attempt(&mut self, seq: Seq, change: impl FnOnce(&mut Attempt)) {
        self.update(seq, |entry| entry.attempts.last_mut().map_or((), change));
    }

    fn remove(&mut self, seq: Seq) -> Option<Box<Entry>> {
        let entry = self.live.remove(seq)?;
        recount(&mut self.counts, &entry, counted_as(&entry), None);
        self.ids.remove(&entry.id);
        self.touch(seq);
        Some(entry)
    }

    fn touch(&mut self, seq: Seq) {
        if seq <= self.checkpointed {
            self.changed.insert(seq);
        }
    }

    fn share(&mut self, route: Arc<Route>) -> Arc<Route> {
        if let Some(shared) = self.routes.get(&route) {
            return shared.clone();
        }
        if self.routes.len() == self.routes.capacity() {
            self.routes.retain(|route| Arc::strong_count(route) > 1);
            self.routes.reserve(self.routes.len());
        }
        self.routes.insert(route.clone());
        route
    }
}

impl std::ops::Index<Seq> for Ledger {
    type Output = Entry;

    fn index(&self, seq: Seq) -> &Entry {
        self.get(seq).expect("the broker refers only to live messages")
    }
}

fn retire(entry: &Entry, time: Time, archive: &mut dyn Archive) {
    archive.put_finished(entry);
    entry
        .uses()
        .for_each(|shared| archive.put_row(RowKey::LastUsed(shared), Some(Row::LastUsed(time))));
}

fn counted_as(entry: &Entry) -> Option<State> {
    entry.is_counted().then(|| entry.state())
}

fn recount(
    counts: &mut BTreeMap<Name, Counts>,
    entry: &Entry,
    from: Option<State>,
    to: Option<State>,
) {
    if from == to {
        return;
    }
    let counts = match counts.get_mut(&entry.route.namespace) {
        Some(counts) => counts,
        None => counts.entry(entry.route.namespace.clone()).or_default(),
    };
    from.into_iter().for_each(|state| *counts.of(state) = counts.of(state).strict_sub(1));
    to.into_iter().for_each(|state| *counts.of(state) += 1);
}

fn ending_counter(counts: &mut Counts, how: Ending) -> &mut u64 {
    match how {
        Ending::Done => &mut counts.done,
        Ending::Dead => &mut counts.dead,
        Ending::Cancelled => &mut counts.cancelled,
    }
}

fn begin_attempt(entry: &mut Entry, agent: Name, time: Time) {
    let delivery = entry.lease().delivery.saturating_add(1);
    if entry.attempts.len() >= ATTEMPTS_KEPT {
        let free = entry.attempts.iter().position(|attempt| !attempt.is_charged());
        let mut calls = entry.attempts.remove(free.unwrap_or(1)).calls;
        // What it did must still be known, or a retry could do that again in other words.
        let oldest = &mut entry.attempts[0].calls;
        calls.retain(|call| !oldest.contains(call));
        oldest.extend(calls);
    }
    if entry.leased_until().is_some() {
        entry.unset(|term| matches!(term, Term::LeasedUntil(_)));
    }
    entry.phase = Phase::Leased;
    entry.attempts.reserve_exact(1);
    entry.attempts.push(Attempt {
        delivery,
        agent,
        delivered: time,
        received: None,
        accepted: None,
        ended: None,
        failure: None,
        progress: None,
        calls: Vec::new(),
    });
}

/// A later ACK implies the earlier ones.
fn acknowledge(attempt: &mut Attempt, stage: Ack, time: Time) {
    attempt.received.get_or_insert(time);
    if stage == Ack::Accepted {
        attempt.accepted.get_or_insert(time);
    }
}

fn end_attempt(entry: &mut Entry, outcome: AttemptOutcome, time: Time) {
    let Some(attempt) = entry.attempts.last_mut() else { return };
    attempt.ended = Some((outcome, time));
    entry.spent = entry.spent.saturating_add(attempt.is_charged().into());
    match outcome {
        AttemptOutcome::Done => acknowledge(attempt, Ack::Accepted, time),
        AttemptOutcome::Failed => acknowledge(attempt, Ack::Received, time),
        AttemptOutcome::StaleContext => entry.unset(|term| matches!(term, Term::Pinned(_))),
        AttemptOutcome::Unavailable if entry.outage_since().is_none() => {
            entry.set(Term::OutageSince(time))
        }
        _ => {}
    }
}

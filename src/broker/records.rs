//! How agents have done since the bus opened. None of it is stored, or decides anything.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::Broker;
use super::problems::first_line;
use crate::message::{
    AttemptOutcome, Json, Key, Name, Seq, Stats, Tallies, Target, TargetKind, Usage,
};
use crate::stored::Term;

/// This many failures in a row are more than bad luck.
const STREAK: u32 = 3;
const MOST_STREAKS: usize = 1000;
const MOST_SENDERS: usize = 100_000;

#[derive(Default)]
pub(super) struct Records {
    by_namespace: HashMap<Name, Tallies>,
    /// Messages know their senders only by key.
    senders: HashMap<Key, Name>,
    streaks: BTreeMap<(Name, TargetKind, String), Streak>,
}

/// The failures at one target since its last success.
pub(super) struct Streak {
    pub length: u32,
    pub last: Seq,
    pub agent: Name,
    pub error: String,
}

impl Records {
    pub fn meet(&mut self, namespace: &Name, agent: &Name) {
        if self.senders.len() < MOST_SENDERS {
            self.senders.insert(Key::of(&[namespace, agent]), agent.clone());
        }
    }

    /// A streak quotes its last message's error, which must not outlast an erasure.
    pub fn forget(&mut self, seq: Seq) {
        self.streaks.retain(|_, streak| streak.last != seq);
    }

    pub fn stats(&self, namespace: &Name) -> Stats {
        self.by_namespace.get(namespace).unwrap_or(&Tallies::default()).stats()
    }

    pub fn usual(&self, namespace: &Name, agent: &str) -> Option<Duration> {
        self.by_namespace.get(namespace)?.usual(agent)
    }

    pub fn streaks(&self, namespace: &Name) -> impl Iterator<Item = (Target, &Streak)> {
        let own = self
            .streaks
            .iter()
            .filter(move |((of, ..), streak)| of == namespace && streak.length >= STREAK);
        own.map(|((_, kind, name), streak)| (Target::new(*kind, name), streak))
    }
}

impl Broker {
    /// Notes the attempt that has just ended.
    pub(super) fn observe_attempt(&mut self, seq: Seq, namespace: &Name, error: Option<&str>) {
        let (entry, records) = (&self.ledger[seq], &mut self.records);
        let Some((attempt, (outcome, ended))) =
            entry.attempts.last().and_then(|attempt| Some((attempt, attempt.ended?)))
        else {
            return;
        };
        let (target, is_own) = (&entry.route.target, entry.route.namespace == *namespace);
        // A reply has the guard of the message that it answers, and so its author.
        let sender = entry
            .route
            .guard
            .author()
            .filter(|_| is_own && !entry.has(Term::IsReply))
            .and_then(|author| records.senders.get(&author));
        let tallies = records.by_namespace.entry(namespace.clone()).or_default();
        tallies.observe(
            sender.map(|name| &**name),
            &attempt.agent,
            target,
            outcome,
            ended.since(attempt.delivered),
        );

        let key = || (namespace.clone(), target.kind, target.name.clone());
        if outcome == AttemptOutcome::Done && !records.streaks.is_empty() {
            records.streaks.remove(&key());
        } else if attempt.is_charged() && is_own {
            let length =
                records.streaks.remove(&key()).map_or(1, |streak| streak.length.saturating_add(1));
            if records.streaks.len() == MOST_STREAKS {
                records.streaks.pop_first();
            }
            let error = first_line(error.unwrap_or_default());
            records
                .streaks
                .insert(key(), Streak { length, last: seq, agent: attempt.agent.clone(), error });
        }
    }

    pub(super) fn observe_step(&mut self, step: Seq, result: &Json) {
        let Some(usage) = Usage::of(result) else { return };
        let handler = self.handler_of(step);
        let agent = &self.agents[self.leases[&handler].agent];
        let tallies = self.records.by_namespace.entry(agent.namespace.clone()).or_default();
        tallies.spend(&agent.name, &self.ledger[handler].route.target, usage);
    }
}

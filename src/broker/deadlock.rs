//! Finding a wait that can never end.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashSet};

use super::Broker;
use super::agents::AgentId;
use crate::message::Seq;
use crate::stored::Phase;

impl Broker {
    /// If the handler of `waiting`, which now waits on `awaited`, can never be answered: the ring of
    /// agents that wait on each other.
    ///
    /// It follows all that `awaited` depends on, and stops at the first thing that can still move,
    /// which is nearly always the first that it looks at. Whatever only time or an operator can
    /// move, such as a pause or an absent agent, counts as able to.
    pub(super) fn deadlock(&self, waiting: Seq, awaited: Seq) -> Option<Vec<String>> {
        let (mut reached_from, mut open) =
            (HashMap::from_iter([(awaited, awaited)]), vec![awaited]);
        let (mut examined, mut closing) = (HashSet::default(), None);
        while let Some(seq) = open.pop() {
            for next in self.blockers(seq, &mut examined)? {
                match reached_from.entry(next) {
                    Entry::Occupied(_) => closing = closing.or(Some(seq)),
                    Entry::Vacant(unreached) => {
                        unreached.insert(seq);
                        open.push(next);
                    }
                }
            }
        }
        let last =
            if reached_from.contains_key(&waiting) { waiting } else { closing.unwrap_or(awaited) };
        let path = std::iter::successors(Some(last), |seq| {
            Some(reached_from[seq]).filter(|earlier| earlier != seq)
        });
        let handlers = path.chain([waiting]).filter_map(|seq| self.leases.get(&seq));
        let mut cycle: Vec<String> =
            handlers.map(|lease| self.agents[lease.agent].name.to_string()).collect();
        cycle.reverse();
        Some(cycle)
    }

    /// The messages of which one must move before this one can. `None` if it can move by itself.
    pub(super) fn blockers(&self, seq: Seq, examined: &mut HashSet<AgentId>) -> Option<Vec<Seq>> {
        let entry = self.ledger.get(seq).filter(|entry| {
            entry.ending().is_none() && entry.phase != Phase::Parked && !entry.is_step()
        })?;
        if entry.phase == Phase::Leased {
            return Some(self.waits.awaited_by(entry.lease()))
                .filter(|awaited| !awaited.is_empty());
        }
        let ahead = entry
            .order()
            .and_then(|(key, _)| self.lookups.first_in_order(key))
            .filter(|first| *first != seq);
        if let Some(blocker) =
            ahead.or(self.unended_dependency(entry).map(|dependency| dependency.seq))
        {
            return Some(vec![blocker]);
        }
        self.takers(&entry.route).next()?;
        let mut holders = Vec::new();
        for id in self.takers(&entry.route).filter(|id| examined.insert(*id)) {
            let agent = &self.agents[id];
            if (agent.leases.len() as u32) < agent.capacity
                || !agent.leases.iter().all(|held| self.leases[held].is_waiting())
            {
                return None;
            }
            holders.extend(&agent.leases);
        }
        Some(holders)
    }
}

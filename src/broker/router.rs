use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::agents::AgentId;
use crate::message::{Seq, Time};
use crate::stored::Route;

/// Pairs ready messages with free agents, in time that hardly grows with the number of either.
#[derive(Default)]
pub(super) struct Router {
    ids: HashMap<Arc<Route>, PoolId>,
    pools: HashMap<PoolId, Pool>,
    last_id: u64,
    /// The pools that may have a pair, each under a place no later than its first message's.
    stirred: BTreeSet<(Place, PoolId)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PoolId(u64);

/// The messages for one target, and the agents that answer to it.
pub(super) struct Pool {
    pub route: Arc<Route>,
    pub ready: BTreeSet<Place>,
    pub free: BTreeSet<Slot>,
    pub agents: u64,
    pub unfinished: u64,
}

/// A message's place in line: when it began to wait, moved earlier for each level of priority.
/// So waiting raises a message above newer ones without ever being sorted again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place(pub Time, pub Seq);

const FRONT: Place = Place(Time::MIN, Seq::MIN);

/// An agent with room. The least loaded comes first, and among equals the one served longest ago.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot {
    pub load: u64,
    pub last_served: u64,
    pub agent: AgentId,
}

impl Router {
    pub fn id(&self, route: &Route) -> Option<PoolId> {
        self.ids.get(route).copied()
    }

    pub fn pool(&self, id: PoolId) -> &Pool {
        &self.pools[&id]
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.pools.values()
    }

    /// Changes a route's pool, which exists for as long as it has a message or an agent.
    pub fn update(&mut self, route: &Arc<Route>, change: impl FnOnce(&mut Pool)) -> PoolId {
        let id = self.id(route).unwrap_or_else(|| {
            self.last_id += 1;
            let id = PoolId(self.last_id);
            let pool = Pool {
                route: route.clone(),
                ready: BTreeSet::new(),
                free: BTreeSet::new(),
                agents: 0,
                unfinished: 0,
            };
            self.ids.insert(route.clone(), id);
            self.pools.insert(id, pool);
            id
        });
        self.update_by_id(id, change);
        id
    }

    pub fn update_by_id(&mut self, id: PoolId, change: impl FnOnce(&mut Pool)) {
        let pool = self.pools.get_mut(&id).expect("a pool outlives its agents and messages");
        change(pool);
        if !pool.ready.is_empty() && !pool.free.is_empty() {
            self.stirred.insert((FRONT, id));
        } else if pool.agents == 0 && pool.unfinished == 0 {
            self.ids.remove(&pool.route);
            self.pools.remove(&id);
        }
    }

    /// The pool whose first message is furthest ahead, of those that have a free agent.
    pub fn next_pool(&mut self) -> Option<&Pool> {
        while let Some((_, id)) = self.stirred.pop_first() {
            let Some(pool) = self.pools.get(&id).filter(|pool| !pool.free.is_empty()) else {
                continue;
            };
            let Some(&first) = pool.ready.first() else { continue };
            if self.stirred.first().is_none_or(|(other, _)| first <= *other) {
                return Some(pool);
            }
            self.stirred.insert((first, id));
        }
        None
    }
}

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::agents::AgentId;
use crate::message::{Key, Seq, Time};
use crate::stored::{Addressee, Route};

/// Keeps ready messages and free agents in order, so that pairing them takes time that hardly grows
/// with the number of either.
///
/// Each addressee has a *pool*. Its messages wait in *lanes*, one for each route, so that those that
/// no free agent may take are passed over together.
#[derive(Default)]
pub(super) struct Router {
    pool_ids: HashMap<Addressee, PoolId>,
    pools: HashMap<PoolId, Pool>,
    lanes: HashMap<LaneId, Lane>,
    last_id: u64,
    /// The pools that may have a pair, each under a place no later than that pair's.
    stirred: BTreeSet<(Place, PoolId)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct PoolId(u64);

/// The ledger gives equal routes one allocation, so its address names the route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LaneId(usize);

impl LaneId {
    fn of(route: &Arc<Route>) -> Self {
        Self(Arc::as_ptr(route).addr())
    }
}

pub(super) struct Pool {
    pub addressee: Addressee,
    /// The first message of each lane that has one ready.
    pub heads: BTreeMap<Place, LaneId>,
    lanes: HashSet<LaneId>,
    pub free: BTreeSet<Slot>,
    /// Each agent, and whether it only stands in.
    pub members: BTreeMap<AgentId, bool>,
    /// How many of them do not.
    pub regulars: u64,
    pub backlog: Backlog,
}

pub(super) struct Lane {
    pub route: Arc<Route>,
    pub pool: PoolId,
    pub ready: BTreeSet<Place>,
    pub unfinished: u64,
}

/// How many messages are unfinished, in all and for each sender.
#[derive(Default)]
pub(super) struct Backlog {
    pub total: u64,
    by_sender: HashMap<Option<Key>, u64>,
}

impl Backlog {
    pub fn of(&self, sender: Option<Key>) -> u64 {
        self.by_sender.get(&sender).copied().unwrap_or(0)
    }

    pub fn add(&mut self, sender: Option<Key>) {
        self.total += 1;
        *self.by_sender.entry(sender).or_default() += 1;
    }

    pub fn remove(&mut self, sender: Option<Key>) {
        self.total -= 1;
        match self.by_sender.get_mut(&sender) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.by_sender.remove(&sender),
        }
    }
}

/// A message's place in line: when it began to wait, moved earlier for each level of priority.
/// So waiting raises a message above newer ones without ever being sorted again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place(pub Time, pub Seq);

const FRONT: Place = Place(Time::MIN, Seq::MIN);

/// An agent with room. The least loaded comes first, and among equals the one served longest ago.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot {
    pub stands_in: bool,
    pub load: u64,
    pub last_served: u64,
    pub agent: AgentId,
}

impl Pool {
    /// Stand-ins serve only while no regular is online.
    pub fn admits(&self, agent: AgentId) -> bool {
        self.members.get(&agent).is_some_and(|stands_in| !stands_in || self.regulars == 0)
    }

    /// The agents that it admits.
    pub fn agents(&self) -> impl Iterator<Item = AgentId> {
        self.members
            .iter()
            .filter(|(_, stands_in)| !**stands_in || self.regulars == 0)
            .map(|(agent, _)| *agent)
    }

    /// Those of them that have room, the least loaded first.
    pub fn free_agents(&self) -> impl Iterator<Item = AgentId> {
        self.free
            .iter()
            .take_while(|slot| !slot.stands_in || self.regulars == 0)
            .map(|slot| slot.agent)
    }
}

impl Router {
    pub fn find(&self, addressee: &Addressee) -> Option<&Pool> {
        self.pool_ids.get(addressee).map(|id| &self.pools[id])
    }

    pub fn pool(&self, id: PoolId) -> Option<&Pool> {
        self.pools.get(&id)
    }

    pub fn lane(&self, id: LaneId) -> &Lane {
        &self.lanes[&id]
    }

    /// The lane and pool of an unfinished message.
    pub fn of(&self, route: &Arc<Route>) -> (&Lane, &Pool) {
        let lane = self.lane(LaneId::of(route));
        (lane, &self.pools[&lane.pool])
    }

    pub fn lanes_of(&self, pool: PoolId) -> impl Iterator<Item = &Lane> {
        self.pools[&pool].lanes.iter().map(|id| self.lane(*id))
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.pools.values()
    }

    pub fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.values()
    }

    /// A pool exists for as long as it has a message or an agent.
    pub fn open(&mut self, addressee: Addressee) -> PoolId {
        *self.pool_ids.entry(addressee).or_insert_with_key(|addressee| {
            self.last_id += 1;
            let pool = Pool {
                addressee: addressee.clone(),
                heads: BTreeMap::new(),
                lanes: HashSet::default(),
                free: BTreeSet::new(),
                members: BTreeMap::new(),
                regulars: 0,
                backlog: Backlog::default(),
            };
            self.pools.insert(PoolId(self.last_id), pool);
            PoolId(self.last_id)
        })
    }

    pub fn update(&mut self, id: PoolId, change: impl FnOnce(&mut Pool)) {
        let pool = self.pools.get_mut(&id).expect("a pool outlives its agents and messages");
        change(pool);
        if !pool.heads.is_empty() && !pool.free.is_empty() {
            self.stirred.insert((FRONT, id));
        } else if pool.members.is_empty() && pool.lanes.is_empty() {
            self.pool_ids.remove(&pool.addressee);
            self.pools.remove(&id);
        }
    }

    pub fn enlist(&mut self, route: &Arc<Route>) {
        let id = LaneId::of(route);
        if !self.lanes.contains_key(&id) {
            let pool = self.open(route.addressee());
            self.update(pool, |pool| _ = pool.lanes.insert(id));
            self.lanes.insert(
                id,
                Lane { route: route.clone(), pool, ready: BTreeSet::new(), unfinished: 0 },
            );
        }
        let (lane, pool) = self.both(id);
        lane.unfinished += 1;
        pool.backlog.add(route.guard.author());
    }

    /// True if it was the last of its lane.
    pub fn delist(&mut self, route: &Arc<Route>) -> bool {
        let id = LaneId::of(route);
        let (lane, pool) = self.both(id);
        lane.unfinished -= 1;
        pool.backlog.remove(route.guard.author());
        let (is_last, pool) = (lane.unfinished == 0, lane.pool);
        if is_last {
            self.lanes.remove(&id);
            self.update(pool, |pool| _ = pool.lanes.remove(&id));
        }
        is_last
    }

    pub fn set_ready(&mut self, route: &Arc<Route>, place: Place, is_ready: bool) {
        let id = LaneId::of(route);
        let (lane, _) = self.both(id);
        let before = lane.ready.first().copied();
        if is_ready {
            lane.ready.insert(place)
        } else {
            lane.ready.remove(&place)
        };
        let (after, pool) = (lane.ready.first().copied(), lane.pool);
        if before != after {
            self.update(pool, |pool| {
                before.map(|before| pool.heads.remove(&before));
                pool.heads.extend(after.map(|after| (after, id)));
            });
        }
    }

    fn both(&mut self, id: LaneId) -> (&mut Lane, &mut Pool) {
        let lane = self.lanes.get_mut(&id).expect("a lane outlives its messages");
        let pool = self.pools.get_mut(&lane.pool).expect("a pool outlives its lanes");
        (lane, pool)
    }

    /// Has every pool looked at again, after a change that no pool can see.
    pub fn stir_all(&mut self) {
        self.stirred.extend(self.pools.keys().map(|id| (FRONT, *id)));
    }

    pub fn take_stirred(&mut self) -> Option<PoolId> {
        self.stirred.pop_first().map(|(_, id)| id)
    }

    /// Whether a pool's pair at `place` is the furthest ahead of all. If not, it is kept for later.
    pub fn is_next(&mut self, place: Place, id: PoolId) -> bool {
        let is_next = self.stirred.first().is_none_or(|(other, _)| place <= *other);
        if !is_next {
            self.stirred.insert((place, id));
        }
        is_next
    }
}

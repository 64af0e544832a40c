//! Who is online, and how much each may be given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::isolation::Process;
use super::outage::Breaker;
use super::router::{PoolId, Slot};
use super::{Broker, Effect, Turn};
use crate::message::{
    AgentStatus, Caller, Error, Json, Lifecycle, Location, Name, Registration, Result, Seq,
    SessionId, Target, Time,
};
use crate::stored::{AgentRecord, Event, Fact, Route};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct AgentId(u64);

#[derive(Default)]
pub(super) struct Agents {
    by_id: HashMap<AgentId, Agent>,
    /// By namespace, then name.
    by_name: BTreeMap<(Name, Name), AgentId>,
    by_session: HashMap<SessionId, AgentId>,
    last_id: u64,
    /// Counts deliveries, to take turns among equally loaded agents.
    pub served: u64,
}

pub(super) struct Agent {
    pub namespace: Name,
    pub name: Name,
    pub registration: Registration,
    /// `None` until a remote agent reconnects after a restart.
    pub session: Option<SessionId>,
    pub process: Process,
    pub capacity: u32,
    pub leases: BTreeSet<Seq>,
    pub pools: Vec<PoolId>,
    /// What its pools list it as, while it has room.
    slot: Option<Slot>,
    pub last_served: u64,
    pub breaker: Breaker,
    pub state: Option<Json>,
}

impl Agent {
    pub fn has_room(&self) -> bool {
        self.session.is_some() && (self.leases.len() as u32) < self.breaker.limit(self.capacity)
    }

    fn record(&self, offline_since: Option<Time>) -> Event {
        let registration = Registration { leases: Vec::new(), ..self.registration.clone() };
        Event::Noted(Fact::Agent(AgentRecord {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            registration: Json::of(&registration).to_string(),
            is_remote: registration.location == Location::Remote,
            offline_since,
        }))
    }
}

impl Agents {
    pub fn named(&self, namespace: &Name, name: &Name) -> Option<AgentId> {
        self.by_name.get(&(namespace.clone(), name.clone())).copied()
    }

    /// In the order of their names.
    pub fn ids(&self) -> impl Iterator<Item = AgentId> {
        self.by_name.values().copied()
    }

    pub fn of_caller(&self, caller: &Caller) -> Result<AgentId> {
        let agent = caller.session.and_then(|session| self.by_session.get(&session));
        agent
            .copied()
            .ok_or_else(|| Error::Invalid("no agent is registered in this session".into()))
    }
}

impl std::ops::Index<AgentId> for Agents {
    type Output = Agent;

    fn index(&self, id: AgentId) -> &Agent {
        &self.by_id[&id]
    }
}

impl std::ops::IndexMut<AgentId> for Agents {
    fn index_mut(&mut self, id: AgentId) -> &mut Agent {
        self.by_id.get_mut(&id).expect("the broker refers only to agents that are online")
    }
}

impl Broker {
    /// Brings an agent online. Registering again in the same session changes what it offers.
    pub(super) fn register(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        registration: Registration,
    ) -> Result<()> {
        self.settings.check_registration(&registration)?;
        let name: Name = registration.agent_id.as_str().into();
        let Some(session) = caller.session.filter(|_| caller.agent.as_ref() == Some(&name)) else {
            return Err(Error::Forbidden(format!("agent_id: this session cannot act as {name:?}")));
        };
        let id = match self.agents.named(&caller.namespace, &name) {
            None => self.add_agent(caller.namespace.clone(), registration),
            Some(id) if self.agents[id].session == Some(session) => {
                self.change_offer(id, registration)
            }
            // A remote agent's old connection may be dead without the bus knowing yet.
            Some(id) if self.agents[id].registration.location == Location::Remote => {
                self.hang_up(turn, id);
                self.change_offer(id, registration);
                self.release_unlisted(turn, id);
                id
            }
            Some(_) => {
                return Err(Error::Conflict(format!("an agent named {name:?} is already online")));
            }
        };
        self.agents[id].session = Some(session);
        self.agents.by_session.insert(session, id);
        self.emit(turn, self.agents[id].record(None));
        self.refresh_slot(id);
        Ok(())
    }

    pub(super) fn add_agent(&mut self, namespace: Name, registration: Registration) -> AgentId {
        self.agents.last_id += 1;
        let id = AgentId(self.agents.last_id);
        let agent = Agent {
            namespace,
            name: registration.agent_id.as_str().into(),
            registration: Registration::default(),
            session: None,
            process: if registration.location == Location::Embedded {
                Process::Host
            } else {
                Process::Of(id)
            },
            capacity: 0,
            leases: BTreeSet::new(),
            pools: Vec::new(),
            slot: None,
            last_served: 0,
            breaker: Breaker::default(),
            state: None,
        };
        self.agents.by_name.insert((agent.namespace.clone(), agent.name.clone()), id);
        self.agents.by_id.insert(id, agent);
        self.change_offer(id, registration)
    }

    fn change_offer(&mut self, id: AgentId, registration: Registration) -> AgentId {
        self.leave_pools(id);
        let agent = &mut self.agents[id];
        let capabilities: BTreeSet<&String> = registration.capabilities.iter().collect();
        for target in
            capabilities.into_iter().map(Target::capability).chain([Target::agent(&*agent.name)])
        {
            let route = Arc::new(Route { namespace: agent.namespace.clone(), target });
            agent.pools.push(self.router.update(&route, |pool| pool.agents += 1));
        }
        agent.capacity = registration.max_concurrency.unwrap_or(self.settings.max_concurrency);
        agent.registration = registration;
        id
    }

    fn leave_pools(&mut self, id: AgentId) {
        let agent = &mut self.agents[id];
        let slot = agent.slot.take();
        for pool in agent.pools.drain(..) {
            self.router.update_by_id(pool, |pool| {
                pool.agents -= 1;
                slot.map(|slot| pool.free.remove(&slot));
            });
        }
    }

    /// Tells an agent's pools whether it has room. Call it after any change that bears on that.
    pub(super) fn refresh_slot(&mut self, id: AgentId) {
        let agent = &mut self.agents[id];
        let is_free = agent.has_room() && !self.isolations.contains_key(&agent.process);
        let load = ((agent.leases.len() as u64) << 32) / u64::from(agent.capacity);
        let slot = is_free.then_some(Slot { load, last_served: agent.last_served, agent: id });
        let before = std::mem::replace(&mut agent.slot, slot);
        if before != slot {
            for pool in &agent.pools {
                self.router.update_by_id(*pool, |pool| {
                    before.map(|before| pool.free.remove(&before));
                    pool.free.extend(slot);
                });
            }
        }
    }

    pub(super) fn heartbeat(&mut self, caller: &Caller, state: Option<Json>) -> Result<()> {
        let id = self.agents.of_caller(caller)?;
        if let Some(state) = state {
            self.settings.check_json("state", &state)?;
            self.agents[id].state = Some(state);
        }
        Ok(())
    }

    pub(super) fn leave(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        crash: Option<String>,
    ) -> Result<()> {
        let Ok(id) = self.agents.of_caller(caller) else { return Ok(()) };
        match crash {
            Some(cause) => self.lose_process(turn, &[id], &cause)?,
            None => self.dismiss(turn, id),
        }
        Ok(())
    }

    /// Takes an agent offline. Whatever it still holds goes back at no attempt's cost.
    pub(super) fn dismiss(&mut self, turn: &mut Turn, id: AgentId) {
        self.hang_up(turn, id);
        while let Some(&seq) = self.agents[id].leases.first() {
            self.release(turn, seq);
        }
        self.abandon_isolation(turn, id);
        self.abandon_drains(turn, id);
        self.reset_breaker(id);
        self.leave_pools(id);
        self.emit(turn, self.agents[id].record(Some(turn.now.time)));
        if let Some(agent) = self.agents.by_id.remove(&id) {
            self.agents.by_name.remove(&(agent.namespace, agent.name));
        }
    }

    pub(super) fn hang_up(&mut self, turn: &mut Turn, id: AgentId) {
        if let Some(session) = self.agents[id].session.take() {
            self.agents.by_session.remove(&session);
            turn.effects.push(Effect::HangUp(session));
            self.refresh_slot(id);
        }
    }

    pub(super) fn agent_status(&self, id: AgentId) -> AgentStatus {
        let agent = &self.agents[id];
        let lifecycle = match agent.session {
            None => Lifecycle::Offline,
            Some(_) if agent.leases.is_empty() => Lifecycle::Idle,
            Some(_) if agent.leases.iter().all(|seq| self.leases[seq].is_waiting()) => {
                Lifecycle::Waiting
            }
            Some(_) => Lifecycle::Running,
        };
        AgentStatus {
            agent_id: agent.name.to_string(),
            lifecycle,
            load: agent.leases.len() as u32,
            max_concurrency: agent.capacity,
            version: agent.registration.version.clone(),
            state: agent.state.clone(),
        }
    }
}

//! Who is online, and how much each may be given.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashMap;

use super::isolation::Process;
use super::outage::Breaker;
use super::router::{PoolId, Slot};
use super::{Broker, Effect, Push, Turn};
use crate::message::{
    AgentStatus, Caller, Error, Json, Key, Lifecycle, Location, Name, Registration, Result, Seq,
    SessionId, TargetKind, Time,
};
use crate::stored::{Addressee, AgentRecord, Event, Fact, FactKey, HoldMode};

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
    /// `None` while a remote agent is between connections.
    pub session: Option<SessionId>,
    pub process: Process,
    pub capacity: u32,
    pub leases: BTreeSet<Seq>,
    pub held_bytes: u64,
    /// A remote agent that stops reading leaves its deliveries in our memory, so those are bounded.
    most_bytes: u64,
    /// The token that it connected with.
    pub token: Option<Key>,
    /// Each with whether it only stands in there.
    pub pools: Vec<(PoolId, bool)>,
    /// What its pools list it as, while it is free.
    pub slot: Option<Slot>,
    pub last_served: u64,
    pub breaker: Breaker,
    pub resting_until: Option<Time>,
    /// In agent time, for a remote agent.
    pub last_heard: Option<Time>,
    pub state: Option<Json>,
    pub performance: Performance,
}

/// Moving averages over an agent's last attempts.
#[derive(Default)]
pub(super) struct Performance {
    latency_micros: f64,
    failure_rate: f64,
}

impl Performance {
    pub fn observe(&mut self, latency: Duration, has_failed: bool) {
        let weight = if self.latency_micros == 0.0 { 1.0 } else { 0.2 };
        self.latency_micros += weight * (latency.as_micros().max(1) as f64 - self.latency_micros);
        self.failure_rate += 0.2 * (f64::from(has_failed) - self.failure_rate);
    }

    /// About how long a success takes. An agent not yet measured looks fastest, and so gets measured.
    fn cost(&self) -> f64 {
        self.latency_micros.max(1.0) / (1.0 - self.failure_rate).max(0.01).powi(2)
    }
}

impl Agent {
    pub fn has_room(&self) -> bool {
        self.session.is_some()
            && self.resting_until.is_none()
            && self.held_bytes < self.most_bytes
            && (self.leases.len() as u32) < self.breaker.limit(self.capacity)
    }

    pub fn addressee(&self) -> Addressee {
        Addressee {
            namespace: self.namespace.clone(),
            kind: TargetKind::Agent,
            name: self.name.clone(),
        }
    }

    fn record(&self, is_online: bool, since: Time) -> Event {
        let registration = Registration {
            leases: Vec::new(),
            subscriptions: Vec::new(),
            ..self.registration.clone()
        };
        Event::Noted(Fact::Agent(AgentRecord {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            registration: Json::of(&registration).to_string(),
            is_remote: registration.location == Location::Remote,
            is_admin: registration.is_admin,
            is_online,
            since,
        }))
    }
}

impl AgentRecord {
    pub(super) fn registration(&self) -> Registration {
        let location = if self.is_remote { Location::Remote } else { Location::Embedded };
        let stored = serde_json::from_str(&self.registration).unwrap_or_default();
        Registration {
            agent_id: self.name.to_string(),
            location,
            is_admin: self.is_admin,
            ..stored
        }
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
        mut registration: Registration,
    ) -> Result<()> {
        self.settings.check_registration(&registration)?;
        registration
            .capabilities
            .iter_mut()
            .try_for_each(|name| self.settings.resolve_capability("capabilities", name))?;
        registration
            .subscriptions
            .iter()
            .try_for_each(|pattern| self.check_pattern(caller, pattern))?;
        self.check_claims(caller, &registration)?;
        registration.is_admin = caller.is_admin;
        let (name, subscriptions) =
            (Name::from(&*registration.agent_id), std::mem::take(&mut registration.subscriptions));
        let Some(session) = caller.session.filter(|_| caller.agent.as_ref() == Some(&name)) else {
            return Err(Error::Forbidden(format!("agent_id: this session cannot act as {name:?}")));
        };
        if self.is_terminated(&caller.namespace, &name) {
            return Err(Error::Forbidden(format!(
                "an admin has terminated agent {name:?}; resume it first"
            )));
        }
        let is_new_process = !std::mem::take(&mut registration.resumed)
            && registration.leases.is_empty()
            && self.agents.of_caller(caller).is_err();
        let id = match self.agents.named(&caller.namespace, &name) {
            None => self.add_agent(caller.namespace.clone(), registration),
            Some(id) if self.agents[id].session == Some(session) => {
                self.change_offer(id, registration)
            }
            // It was remote before the bus restarted, and has moved in.
            Some(id)
                if self.agents[id].registration.location == Location::Remote
                    && registration.location != Location::Remote
                    && self.agents[id].session.is_none() =>
            {
                self.dismiss(turn, id);
                self.add_agent(caller.namespace.clone(), registration)
            }
            // A remote agent's old connection may be dead without the bus knowing yet.
            Some(id)
                if self.agents[id].registration.location == Location::Remote
                    && registration.location == Location::Remote =>
            {
                turn.effects
                    .extend(self.agents[id].session.map(|old| Effect::Push(old, Push::Replaced)));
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
        self.agents[id].token = caller.token.as_ref().map(|token| token.hash);
        self.agents.by_session.insert(session, id);
        self.emit(turn, self.agents[id].record(true, turn.now.time));
        subscriptions.iter().try_for_each(|pattern| self.subscribe(turn, caller, pattern))?;
        // It was drained to be upgraded, and this is the upgrade.
        let addressee = self.agents[id].addressee();
        if is_new_process && self.holds.mode(&addressee) == Some(HoldMode::Draining) {
            self.lift(turn, &addressee);
        }
        self.hear_from(turn, id);
        self.refresh_slot(id);
        Ok(())
    }

    pub(super) fn is_terminated(&self, namespace: &Name, name: &Name) -> bool {
        self.holds.mode(&Addressee {
            namespace: namespace.clone(),
            kind: TargetKind::Agent,
            name: name.clone(),
        }) == Some(HoldMode::Terminated)
    }

    /// Looks at what an agent offers, or offered when it was last online.
    pub(super) fn registration_of<T>(
        &self,
        namespace: &Name,
        name: &Name,
        look: impl FnOnce(Option<&Registration>) -> T,
    ) -> T {
        let record = || {
            self.ledger.fact(&FactKey::Agent { namespace: namespace.clone(), name: name.clone() })
        };
        match self.agents.named(namespace, name) {
            Some(id) => look(Some(&self.agents[id].registration)),
            None => look(
                record()
                    .and_then(|fact| {
                        if let Fact::Agent(record) = fact {
                            Some(record.registration())
                        } else {
                            None
                        }
                    })
                    .as_ref(),
            ),
        }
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
            held_bytes: 0,
            most_bytes: 0,
            token: None,
            pools: Vec::new(),
            slot: None,
            last_served: 0,
            breaker: Breaker::default(),
            resting_until: None,
            last_heard: None,
            state: None,
            performance: Performance::default(),
        };
        self.records.meet(&agent.namespace, &agent.name);
        self.agents.by_name.insert((agent.namespace.clone(), agent.name.clone()), id);
        self.agents.by_id.insert(id, agent);
        self.change_offer(id, registration)
    }

    fn change_offer(&mut self, id: AgentId, registration: Registration) -> AgentId {
        self.leave_pools(id);
        let agent = &mut self.agents[id];
        let stands_in_for = self.settings.capabilities.iter().filter(|(_, entry)| {
            entry.stand_ins.iter().any(|name| registration.capabilities.contains(name))
        });
        // Where it both stands in and is a regular, the later entry wins.
        let mut offers: BTreeMap<(TargetKind, &str), bool> =
            stands_in_for.map(|(name, _)| ((TargetKind::Capability, &**name), true)).collect();
        offers.extend(
            registration.capabilities.iter().map(|name| ((TargetKind::Capability, &**name), false)),
        );
        offers.extend(registration.roles.iter().map(|name| ((TargetKind::Role, &**name), false)));
        offers.insert((TargetKind::Agent, &registration.agent_id), false);
        for ((kind, name), stands_in) in offers {
            let pool = self.router.open(Addressee {
                namespace: agent.namespace.clone(),
                kind,
                name: name.into(),
            });
            self.router.update(pool, |pool| {
                pool.members.insert(id, stands_in);
                pool.regulars += u64::from(!stands_in);
            });
            agent.pools.push((pool, stands_in));
        }
        agent.capacity = registration.max_concurrency.unwrap_or(self.settings.max_concurrency);
        agent.most_bytes = if registration.location == Location::Remote {
            self.settings.max_session_bytes / 2
        } else {
            u64::MAX
        };
        agent.registration = registration;
        id
    }

    fn leave_pools(&mut self, id: AgentId) {
        let agent = &mut self.agents[id];
        let slot = agent.slot.take();
        for (pool, stands_in) in agent.pools.drain(..) {
            self.router.update(pool, |pool| {
                pool.members.remove(&id);
                pool.regulars -= u64::from(!stands_in);
                slot.map(|slot| pool.free.remove(&Slot { stands_in, ..slot }));
            });
        }
        self.recall_sticky(id, usize::MAX);
    }

    /// Whether it has room, and no admin holds it.
    pub(super) fn is_willing(&self, id: AgentId) -> bool {
        let agent = &self.agents[id];
        agent.has_room()
            && (self.holds.is_empty() || self.holds.blocking(&agent.addressee()).is_none())
    }

    /// Tells an agent's pools whether it is free. Call it after any change that bears on that.
    pub(super) fn refresh_slot(&mut self, id: AgentId) {
        let is_free =
            self.is_willing(id) && !self.isolations.contains_key(&self.agents[id].process);
        let agent = &mut self.agents[id];
        let held = agent.leases.len() as u64;
        let load = match self.settings.weighted_routing {
            true => {
                ((held + 1) as f64 * agent.performance.cost() * 1024.0 / f64::from(agent.capacity))
                    as u64
            }
            false => (held << 32) / u64::from(agent.capacity),
        };
        let slot = is_free.then_some(Slot {
            stands_in: false,
            load,
            last_served: agent.last_served,
            agent: id,
        });
        let before = std::mem::replace(&mut agent.slot, slot);
        if before == slot {
            return;
        }
        for &(pool, stands_in) in &agent.pools {
            self.router.update(pool, |pool| {
                before.map(|before| pool.free.remove(&Slot { stands_in, ..before }));
                pool.free.extend(slot.map(|slot| Slot { stands_in, ..slot }));
            });
        }
        self.recall_sticky(id, is_free.into());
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

    /// The connection is gone, but the agent may be back for its leases before its heartbeats run out.
    pub(super) fn detach(&mut self, turn: &mut Turn, caller: &Caller) {
        self.agents.of_caller(caller).into_iter().for_each(|id| self.hang_up(turn, id));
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
        self.end_rest(id);
        self.stop_listening(id);
        self.leave_pools(id);
        self.emit(turn, self.agents[id].record(false, turn.now.time));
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

    pub(super) fn agent_status(&self, turn: &Turn, id: AgentId) -> AgentStatus {
        let agent = &self.agents[id];
        let lifecycle = match agent.session {
            None => Lifecycle::Offline,
            Some(_)
                if agent.resting_until.is_some()
                    || self.holds.mode(&agent.addressee()).is_some() =>
            {
                Lifecycle::Paused
            }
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
            missed_heartbeats: self.missed_heartbeats(turn, id),
        }
    }
}

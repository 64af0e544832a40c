//! Handing ready messages to agents.

use super::agents::AgentId;
use super::router::{Place, Pool};
use super::{Broker, Effect, Push, Turn};
use crate::message::{Result, Seq, TargetKind};
use crate::stored::{Entry, Event, Parcel, Term};

/// One step stops at whichever of these comes first.
const DELIVERIES_PER_STEP: usize = 256;
const BYTES_PER_STEP: u64 = 4 << 20;

impl Broker {
    pub(super) fn dispatch(&mut self, turn: &mut Turn) -> Result<bool> {
        let (mut deliveries, mut bytes) = (0, 0);
        while deliveries < DELIVERIES_PER_STEP && bytes < BYTES_PER_STEP {
            let Some((seq, agent)) = self.next_pair() else { break };
            deliveries += 1;
            bytes += u64::from(self.ledger[seq].envelope.length);
            match self.stick(turn, seq, agent) {
                Some(agent) if self.ledger[seq].has(Term::Alone) => self.isolate(seq, agent),
                Some(agent) => self.deliver(turn, seq, agent)?,
                None => {}
            }
        }
        if deliveries > 0 {
            self.parcels.rotate();
        }
        Ok(deliveries > 0)
    }

    /// The message furthest ahead of all that some free agent may take, and that agent.
    fn next_pair(&mut self) -> Option<(Seq, AgentId)> {
        loop {
            let id = self.router.take_stirred()?;
            let pair = self.router.pool(id).and_then(|pool| self.first_pair(pool));
            if let Some((place, agent)) = pair.filter(|(place, _)| self.router.is_next(*place, id))
            {
                return Some((place.1, agent));
            }
        }
    }

    fn first_pair(&self, pool: &Pool) -> Option<(Place, AgentId)> {
        pool.free_agents().next()?;
        let mut unheld = pool
            .heads
            .iter()
            .filter(|(_, lane)| self.holds_on(&self.router.lane(**lane).route).next().is_none());
        unheld.find_map(|(place, _)| Some((*place, self.choose(pool, &self.ledger[place.1])?)))
    }

    /// The least loaded free agent that may take a message.
    fn choose(&self, pool: &Pool, entry: &Entry) -> Option<AgentId> {
        let route = &entry.route;
        let may_receive = |id: &AgentId| self.may_receive(self.agents[*id].party(), route);
        let Some(scope) = route.guard.scope() else {
            return self.prefer_another(entry, pool.free_agents().filter(may_receive));
        };
        // A scope's members are few, where a pool's may be thousands.
        let members = self
            .members(scope)
            .filter_map(|name| self.agents.named(&pool.addressee.namespace, name));
        let mut members: Vec<AgentId> =
            members.filter(|id| pool.admits(*id) && may_receive(id)).collect();
        if members.is_empty()
            && route.target.kind == TargetKind::Role
            && self.scope(scope).is_some()
        {
            return pool
                .free_agents()
                .find(|id| self.may_receive_once_recruited(self.agents[*id].party(), route));
        }
        members.retain(|id| self.agents[*id].slot.is_some());
        members.sort_by_key(|id| self.agents[*id].slot);
        self.prefer_another(entry, members.into_iter())
    }

    /// A retry prefers an agent other than the one that had it last.
    fn prefer_another(
        &self,
        entry: &Entry,
        mut candidates: impl Iterator<Item = AgentId>,
    ) -> Option<AgentId> {
        let first = candidates.next()?;
        let had_it_last =
            entry.attempts.last().is_some_and(|attempt| attempt.agent == self.agents[first].name);
        Some(had_it_last.then(|| candidates.next()).flatten().unwrap_or(first))
    }

    pub(super) fn deliver(&mut self, turn: &mut Turn, seq: Seq, agent: AgentId) -> Result<()> {
        let entry = &self.ledger[seq];
        if self.unended_dependency(entry).is_some() {
            // Something in its `after` was redriven while it stood in line.
            self.unschedule(seq);
            self.schedule(turn, seq);
            return Ok(());
        }
        let pin = match entry.conversation().filter(|_| entry.pin().is_none()) {
            Some(conversation) => Some(self.latest_snapshot(turn, conversation)?.pin),
            None => None,
        };
        if let Some(scope) = entry.route.guard.scope() {
            if !self.count_trip(turn, seq, agent)? {
                return Ok(());
            }
            self.enrol(
                turn,
                scope,
                &self.agents[agent].namespace.clone(),
                self.agents[agent].name.clone(),
            );
        }
        self.unschedule(seq);
        self.spend_steps(seq, agent);
        self.emit(turn, Event::Delivered { seq, agent: self.agents[agent].name.clone(), pin });
        self.agents.served += 1;
        self.agents[agent].last_served = self.agents.served;

        let entry = &self.ledger[seq];
        if pin.is_some() {
            self.lookups.add(entry);
        }
        let parcel = match entry.copy_of().or(entry.after().next()) {
            None => entry.parcel(turn.tape, &mut self.parcels)?,
            Some(_) => {
                // Only a repair can have lost the original. The agent then gets what is left.
                let joined = self.joined(turn, entry.clone())?;
                Parcel::Open(Box::new(joined.map_or_else(
                    || entry.message(turn.tape),
                    |joined| joined.message(turn.tape),
                )?))
            }
        };
        let bytes = parcel.bytes();
        let push =
            Push::Deliver { lease: entry.lease(), attempt: entry.spent.saturating_add(1), parcel };
        turn.effects.extend(self.agents[agent].session.map(|session| Effect::Push(session, push)));
        self.grant(turn, seq, agent, bytes);
        Ok(())
    }
}

//! Handing ready messages to agents.

use super::agents::AgentId;
use super::{Broker, Effect, Push, Turn};
use crate::message::{Result, Seq};
use crate::stored::{Event, Term};

/// One step stops at whichever of these comes first.
const DELIVERIES_PER_STEP: usize = 256;
const BYTES_PER_STEP: u64 = 4 << 20;

impl Broker {
    pub(super) fn dispatch(&mut self, turn: &mut Turn) -> Result<bool> {
        let (mut deliveries, mut bytes) = (0, 0);
        while deliveries < DELIVERIES_PER_STEP && bytes < BYTES_PER_STEP {
            let Some((seq, agent)) = self.next_pair() else { break };
            let entry = &self.ledger[seq];
            deliveries += 1;
            bytes += u64::from(entry.envelope.length);
            if entry.has(Term::Alone) {
                self.isolate(seq, agent);
            } else {
                self.deliver(turn, seq, agent)?;
            }
        }
        Ok(deliveries > 0)
    }

    fn next_pair(&mut self) -> Option<(Seq, AgentId)> {
        let pool = self.router.next_pool()?;
        let seq = pool.ready.first()?.1;
        let last_agent = self.ledger[seq].attempts.last().map(|attempt| &attempt.agent);
        let mut free = pool.free.iter().map(|slot| slot.agent);
        let least_loaded = free.next()?;
        // A retry prefers another agent.
        let had_it_last = last_agent.is_some_and(|name| *name == self.agents[least_loaded].name);
        Some((seq, free.next().filter(|_| had_it_last).unwrap_or(least_loaded)))
    }

    pub(super) fn deliver(&mut self, turn: &mut Turn, seq: Seq, agent: AgentId) -> Result<()> {
        let entry = &self.ledger[seq];
        let pin = match entry.conversation().filter(|_| entry.pin().is_none()) {
            Some(conversation) => Some(self.latest_snapshot(turn, conversation)?.pin),
            None => None,
        };
        self.unschedule(seq);
        self.emit(turn, Event::Delivered { seq, agent: self.agents[agent].name.clone(), pin });
        self.agents.served += 1;
        self.agents[agent].last_served = self.agents.served;
        self.grant(turn, seq, agent);

        let entry = &self.ledger[seq];
        if pin.is_some() {
            self.lookups.add(entry);
        }
        let parcel = entry.parcel(turn.tape, &mut self.parcels)?;
        let push =
            Push::Deliver { lease: entry.lease(), attempt: entry.spent.saturating_add(1), parcel };
        turn.effects.extend(self.agents[agent].session.map(|session| Effect::Push(session, push)));
        Ok(())
    }
}

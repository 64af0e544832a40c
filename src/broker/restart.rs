//! Picking up where the last process left off, and leaving things tidy for the next.

use super::agents::AgentId;
use super::{Broker, Turn};
use crate::message::{Location, Name, Registration, Result, Seq};
use crate::stored::{Ending, Fact, Phase, Term};

impl Broker {
    /// Derives all working state from the ledger, and frees the leases that died with the last process.
    pub fn resume(&mut self, turn: &mut Turn) -> Result<()> {
        for fact in self.ledger.facts().cloned().collect::<Vec<_>>() {
            match fact {
                Fact::Agent(agent) if agent.is_online => {
                    let id = self.add_agent(agent.namespace.clone(), agent.registration());
                    self.hear_from(turn, id);
                }
                Fact::Subscription { namespace, agent, pattern } => {
                    self.topics.add(&namespace, &pattern, &agent)
                }
                Fact::Hold(addressee, mode) => self.holds.set(addressee, mode),
                Fact::Blob(blob) => {
                    blob.chunks.into_iter().for_each(|chunk| self.chunks.hold(chunk))
                }
                Fact::Cancelling { what, since } => self.begin_sweep(what, since, None),
                _ => {}
            }
        }
        let (mut unfinished, mut steps) = (Vec::new(), Vec::new());
        for entry in self.ledger.after(Seq::MIN) {
            self.lookups.add(entry);
            if entry.is_step() {
                steps.push(entry.seq);
            } else if entry.ending() == Some(Ending::Dead) {
                self.lookups.dead.insert(entry.seq);
            } else {
                unfinished.push(entry.seq);
            }
        }
        // Every order key must know all its messages before the first of them is let go.
        unfinished.iter().for_each(|seq| self.enlist(*seq));
        for seq in unfinished {
            let entry = &self.ledger[seq];
            match entry.attempts.last().filter(|_| entry.phase == Phase::Leased) {
                Some(attempt) => self.restore_lease(turn, seq, attempt.agent.clone()),
                None => self.schedule(turn, seq),
            }
        }
        steps.into_iter().try_for_each(|seq| self.resume_step(turn, seq))?;
        self.lose_process(turn, &self.local_agents(), "the process that held the bus died")
    }

    fn restore_lease(&mut self, turn: &Turn, seq: Seq, holder: Name) {
        let namespace = Name::from(self.ledger[seq].route.destination());
        let agent = self.agents.named(&namespace, &holder);
        // Only a repair can have lost the holder's registration.
        let agent = agent.unwrap_or_else(|| self.add_agent(namespace, Registration::new(&*holder)));
        self.grant(turn, seq, agent, 0);
        let extended = self.ledger[seq].leased_until().map(|until| until.since(turn.now.time));
        self.adjust_clock(turn, seq, |left, waits| (left.max(extended.unwrap_or_default()), waits));
        if self.ledger[seq].has(Term::Alone) {
            self.isolate_process_of(agent);
        }
    }

    /// Sends again what a reconnected agent does not list, since it never saw it.
    pub(super) fn release_unlisted(&mut self, turn: &mut Turn, agent: AgentId) {
        let mut listed = std::mem::take(&mut self.agents[agent].registration.leases);
        listed.sort();
        let held = self.agents[agent].leases.iter().copied();
        let unlisted: Vec<Seq> =
            held.filter(|seq| listed.binary_search(&self.ledger[*seq].lease()).is_err()).collect();
        unlisted.into_iter().for_each(|seq| self.release(turn, seq));
    }

    /// Takes the agents that end with this process offline, at no attempt's cost.
    pub fn shut_down(&mut self, turn: &mut Turn) {
        self.local_agents().into_iter().for_each(|agent| self.dismiss(turn, agent));
    }

    fn local_agents(&self) -> Vec<AgentId> {
        self.agents
            .ids()
            .filter(|id| self.agents[*id].registration.location != Location::Remote)
            .collect()
    }
}

//! Finding out which message kills its process, without blaming its neighbours.
//!
//! A crash makes a message dead only if it ran alone. Otherwise it gets one more attempt, for which
//! its process is cleared of all but its ancestors and descendants.

use super::agents::AgentId;
use super::{Broker, Turn};
use crate::message::{AttemptOutcome, Fault, Result, Seq};
use crate::stored::{Ending, Term};

/// What a crash takes down at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Process {
    /// The one that holds the bus, with all its embedded agents.
    Host,
    Of(AgentId),
}

/// A process that takes no ordinary work, for as long as a message needs it alone.
#[derive(Default)]
pub(super) struct Isolation {
    line: Vec<(Seq, AgentId)>,
}

impl Isolation {
    pub fn forget(&mut self, seq: Seq) {
        self.line.retain(|(waiting, _)| *waiting != seq);
    }
}

impl Broker {
    /// Charges an attempt to all that these agents held when their process died.
    pub(super) fn lose_process(
        &mut self,
        turn: &mut Turn,
        agents: &[AgentId],
        cause: &str,
    ) -> Result<()> {
        agents.iter().for_each(|agent| self.hang_up(turn, *agent));
        let running = self.running_in(agents);
        let verdicts: Vec<(Seq, bool, bool)> = running
            .iter()
            .map(|&seq| {
                let is_last = !self.has_retry_left(seq);
                let is_related = |other: &Seq| {
                    self.descends_from(seq, *other) || self.descends_from(*other, seq)
                };
                (
                    seq,
                    is_last,
                    is_last
                        && (self.ledger[seq].has(Term::Alone) || running.iter().all(is_related)),
                )
            })
            .collect();
        for (seq, is_last, is_guilty) in verdicts {
            self.end_attempt(turn, seq, AttemptOutcome::Crashed, Some(cause));
            self.announce_failure(turn, seq, &Fault::new("crashed", cause))?;
            if is_guilty {
                self.conclude(turn, seq, Ending::Dead, Err(Fault::new("crashed", cause)))?;
                continue;
            }
            // One crash says little about a message, so only a second makes it wait.
            let attempts = self.ledger[seq].attempts.iter();
            let crashes = attempts
                .filter(|attempt| attempt.outcome() == Some(AttemptOutcome::Crashed))
                .count();
            let due = (crashes > 1).then(|| turn.now.time + self.backoff(crashes as u32 - 1));
            self.requeue(turn, seq, due, is_last);
        }
        agents.iter().for_each(|agent| self.dismiss(turn, *agent));
        Ok(())
    }

    /// Sets a message aside for an agent, whose process now drains.
    pub(super) fn isolate(&mut self, seq: Seq, agent: AgentId) {
        self.unschedule(seq);
        self.isolate_process_of(agent).line.push((seq, agent));
    }

    pub(super) fn isolate_process_of(&mut self, agent: AgentId) -> &mut Isolation {
        let process = self.agents[agent].process;
        self.isolations.entry(process).or_default();
        self.agents_in(process).into_iter().for_each(|agent| self.refresh_slot(agent));
        self.isolations.entry(process).or_default()
    }

    /// Puts back what was set aside for an agent that is leaving.
    pub(super) fn abandon_isolation(&mut self, turn: &Turn, agent: AgentId) {
        let process = self.agents[agent].process;
        let Some(isolation) = self.isolations.get_mut(&process) else { return };
        let waiting: Vec<_> =
            isolation.line.extract_if(.., |(_, chosen)| *chosen == agent).collect();
        waiting.into_iter().for_each(|(seq, _)| self.schedule(turn, seq));
        if process != Process::Host {
            self.isolations.remove(&process);
        }
    }

    pub(super) fn dispatch_isolated(&mut self, turn: &mut Turn) -> Result<bool> {
        for process in self.isolations.keys().copied().collect::<Vec<_>>() {
            // Nothing may keep a whole process idle while an admin, or its own agent, holds it back.
            let is_held = |(seq, agent): &&(Seq, AgentId)| {
                let (route, holder) = (&self.ledger[*seq].route, &self.agents[*agent]);
                self.holds_on(route).next().is_some()
                    || self.holds.blocking(&holder.addressee()).is_some()
                    || holder.resting_until.is_some()
                    || self.takers(route).all(|taker| taker != *agent)
            };
            if let Some(&(seq, _)) = self.isolations[&process].line.iter().find(is_held) {
                self.unschedule(seq);
                self.schedule(turn, seq);
                return Ok(true);
            }
            let agents = self.agents_in(process);
            let running = self.running_in(&agents);
            let line = &self.isolations[&process].line;
            let is_clear_for = |seq| {
                let is_harmless = |other: &Seq| {
                    self.leases[other].is_waiting() && !self.ledger[*other].has(Term::Alone)
                };
                running.iter().all(|other| self.descends_from(seq, *other) || is_harmless(other))
            };
            if let Some((seq, agent)) = self.ready_descendant(&running, &agents) {
                if self.ledger[seq].has(Term::Alone) {
                    self.isolate(seq, agent)
                } else {
                    self.deliver(turn, seq, agent)?
                }
            } else if let Some(&(seq, agent)) =
                line.iter().find(|(seq, agent)| self.is_willing(*agent) && is_clear_for(*seq))
            {
                self.deliver(turn, seq, agent)?;
            } else if line.is_empty()
                && !running.iter().any(|seq| self.ledger[*seq].has(Term::Alone))
            {
                self.isolations.remove(&process);
                agents.into_iter().for_each(|agent| self.refresh_slot(agent));
            } else {
                continue;
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// What is running may be waiting for its own calls, so those must still get through.
    fn ready_descendant(&self, running: &[Seq], agents: &[AgentId]) -> Option<(Seq, AgentId)> {
        running.iter().find_map(|&ancestor| {
            let family = self.lookups.family(self.ledger[ancestor].root(), ancestor);
            family.filter(|seq| self.descends_from(*seq, ancestor)).find_map(|seq| {
                let entry = Some(&self.ledger[seq]).filter(|entry| {
                    self.is_ready(entry) && self.holds_on(&entry.route).next().is_none()
                })?;
                let fits = |id: &&AgentId| {
                    self.is_willing(**id) && self.takers(&entry.route).any(|taker| taker == **id)
                };
                Some((seq, *agents.iter().find(fits)?))
            })
        })
    }

    /// Whether `seq` is `ancestor`, or descends from it through messages that are all still live.
    fn descends_from(&self, seq: Seq, ancestor: Seq) -> bool {
        let line = std::iter::successors(Some(seq), |seq| self.ledger.get(*seq)?.parent());
        line.take_while(|seq| *seq >= ancestor).any(|seq| seq == ancestor)
    }

    fn agents_in(&self, process: Process) -> Vec<AgentId> {
        match process {
            Process::Of(agent) => vec![agent],
            Process::Host => {
                self.agents.ids().filter(|id| self.agents[*id].process == process).collect()
            }
        }
    }

    fn running_in(&self, agents: &[AgentId]) -> Vec<Seq> {
        agents.iter().flat_map(|agent| &self.agents[*agent].leases).copied().collect()
    }
}

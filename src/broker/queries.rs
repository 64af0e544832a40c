//! Looking things up. Nothing here changes state.

use super::{Answer, Broker, Turn};
use crate::message::{AgentProfile, Caller, Error, Key, Lifecycle, Reply, Result, Seq};
use crate::stored::{Entry, Fact, FactKey, Joined, Term};

impl Broker {
    /// A message, live or finished.
    pub(super) fn entry(&self, turn: &mut Turn, seq: Seq) -> Result<Option<Entry>> {
        self.ledger
            .get(seq)
            .map_or_else(|| turn.tape.finished(seq), |entry| Ok(Some(entry.clone())))
    }

    pub(super) fn find(&self, turn: &mut Turn, id: Key) -> Result<Option<Entry>> {
        self.ledger
            .by_id(id)
            .map_or_else(|| turn.tape.finished_by_id(id), |entry| Ok(Some(entry.clone())))
    }

    /// Adds the entries that hold the rest of a message. `None` for a copy whose original is gone.
    pub(super) fn joined(&self, turn: &mut Turn, entry: Entry) -> Result<Option<Joined>> {
        let original = match entry.copy_of().map(|id| self.find(turn, id)).transpose()? {
            Some(None) => return Ok(None),
            original => original.flatten(),
        };
        let awaited = if entry.has(Term::Spread) { None } else { self.awaited(turn, &entry)? };
        Ok(Some(Joined {
            waiting_for: self.awaited_signals(&entry),
            entry,
            original,
            awaited: awaited.unwrap_or_default(),
            results_bytes: self.settings.max_completion_bytes,
        }))
    }

    /// The messages that an entry waits for, if all have ended.
    pub(super) fn awaited(
        &self,
        turn: &mut Turn,
        entry: &Entry,
    ) -> Result<Option<Vec<Option<Entry>>>> {
        let all_ended = self.unended_dependency(entry).is_none();
        all_ended.then(|| entry.after().map(|id| self.find(turn, id)).collect()).transpose()
    }

    pub(super) fn whole(&self, turn: &mut Turn, entry: Entry) -> Result<Joined> {
        self.joined(turn, entry)?
            .ok_or_else(|| Error::NotFound("the message that it is a copy of".into()))
    }

    pub(super) fn show(&self, turn: &mut Turn, caller: &Caller, id: &str) -> Result<Answer> {
        let entry = self.named(turn, caller, id)?;
        let joined = self.whole(turn, entry)?;
        Ok(Answer::Read(Box::new(move |contents| {
            Ok(Reply::Report(Box::new(joined.report(contents)?)))
        })))
    }

    /// The agents of the caller's namespace that history knows, or those with one capability or role.
    pub(super) fn discover(
        &self,
        turn: &Turn,
        caller: &Caller,
        offering: Option<&String>,
    ) -> Reply {
        let (namespace, offering) = (
            &caller.namespace,
            offering.map(|name| [self.settings.canonical(name).unwrap_or(name).clone()]),
        );
        let known = self
            .ledger
            .facts_from(FactKey::Agent { namespace: namespace.clone(), name: "".into() })
            .map_while(|fact| match fact {
                Fact::Agent(agent) if agent.namespace == *namespace => Some(agent),
                _ => None,
            });
        let profiles = known.filter_map(|agent| {
            let mut registration =
                self.registration_of(namespace, &agent.name, |registration| registration.cloned())?;
            registration.subscriptions = self
                .subscriptions(namespace, &agent.name)
                .iter()
                .map(|pattern| pattern.to_string())
                .collect();
            let lifecycle = match self.agents.named(namespace, &agent.name) {
                Some(id) => self.agent_status(turn, id).lifecycle,
                None if self.is_terminated(namespace, &agent.name) => Lifecycle::Terminated,
                None => Lifecycle::Offline,
            };
            offering
                .as_ref()
                .is_none_or(|offering| registration.holds_any(offering))
                .then_some(AgentProfile { registration, lifecycle })
        });
        Reply::Agents(profiles.collect())
    }
}

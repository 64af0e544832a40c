//! Looking things up. Nothing here changes state.

use std::collections::BTreeMap;

use super::{Answer, Broker, Turn};
use crate::message::{
    AgentProfile, Caller, Error, Key, Lifecycle, Page, Reply, Result, Selection, Seq, Status,
};
use crate::stored::{Entry, Fact, FactKey, HoldMode, Joined, Term};

/// A page ends at whichever of these comes first.
const PAGE_MESSAGES: usize = 256;
const PAGE_BYTES: u64 = 8 << 20;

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

    /// Pages are cut before they are filtered, so how they fall tells of all traffic. Only admins list.
    pub(super) fn list(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        select: Selection,
        after: Seq,
    ) -> Result<Answer> {
        caller.require_admin()?;
        let mut entries: Vec<Entry> = match select {
            Selection::Dead => {
                let dead = self.lookups.dead.range(after.next()..);
                dead.take(PAGE_MESSAGES).map(|seq| self.ledger[*seq].clone()).collect()
            }
            Selection::All => {
                let mut entries = turn.tape.finished_after(after, PAGE_MESSAGES)?;
                entries.extend(self.ledger.after(after).take(PAGE_MESSAGES).cloned());
                entries.sort_by_key(|entry| entry.seq);
                entries
            }
        };
        entries.truncate(PAGE_MESSAGES);
        let next = entries.get(PAGE_MESSAGES - 1).map(|last| last.seq);
        self.page(turn, caller, entries, next)
    }

    /// What has been sent in a scope, for its members.
    pub(super) fn scope_messages(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        scope_id: &str,
        after: Seq,
    ) -> Result<Answer> {
        let scope = self.require_member(caller, scope_id)?.key;
        let mut members = turn.tape.members(scope.group(), after, PAGE_MESSAGES)?;
        members.extend(self.lookups.group(scope, after).take(PAGE_MESSAGES));
        members.sort();
        members.truncate(PAGE_MESSAGES);
        let (next, mut entries) = (members.get(PAGE_MESSAGES - 1).copied(), Vec::new());
        for seq in members {
            entries.extend(
                self.entry(turn, seq)?.filter(|entry| entry.route.guard.scope() == Some(scope)),
            );
        }
        self.page(turn, caller, entries, next)
    }

    /// As many of these as the caller may read and a page holds.
    fn page(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        entries: Vec<Entry>,
        mut next: Option<Seq>,
    ) -> Result<Answer> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for entry in entries.into_iter().filter(|entry| self.may_read(caller, entry)) {
            let Some(mut joined) = self.joined(turn, entry)? else { continue };
            let seq = joined.entry.seq;
            bytes += joined.content_bytes();
            page.push(joined);
            if bytes >= PAGE_BYTES {
                next = Some(seq);
                break;
            }
        }
        Ok(Answer::Read(Box::new(move |contents| {
            let reports =
                page.iter().map(|joined| joined.report(contents)).collect::<Result<_>>()?;
            Ok(Reply::Page(Page { reports, next }))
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

    pub(super) fn status(&self, turn: &Turn, caller: &Caller) -> Result<Status> {
        caller.require_admin()?;
        let namespace = &caller.namespace;
        let agents = || self.agents.ids().filter(|id| self.agents[*id].namespace == *namespace);
        let outages = agents().filter_map(|id| {
            Some(format!(
                "agent {} {}",
                self.agents[id].name,
                self.agents[id].breaker.describe(turn.now.time)?
            ))
        });
        let holds =
            self.holds.all().filter(|(addressee, _)| addressee.namespace == *namespace).map(
                |(addressee, mode)| {
                    let state = match mode {
                        HoldMode::Paused => "paused",
                        HoldMode::Draining => "held by a drain",
                        HoldMode::Terminated => "terminated",
                    };
                    format!("{} {} is {state}", addressee.kind, addressee.name)
                },
            );
        let dropped = self
            .topics
            .dropped
            .iter()
            .filter(|(of, _)| of == namespace)
            .map(|(_, words)| words.clone());
        let mut problems: Vec<String> =
            self.unserved(caller).chain(outages).chain(holds).chain(dropped).collect();
        problems.sort();
        Ok(Status {
            messages: self.ledger.counts(namespace),
            agents: agents().map(|id| self.agent_status(turn, id)).collect(),
            refused_controls: self.holds.refused.get(namespace).copied().unwrap_or(0),
            problems,
        })
    }

    /// Says which messages wait because no agent fits.
    fn unserved(&self, caller: &Caller) -> impl Iterator<Item = String> {
        let mut waiting: BTreeMap<String, u64> = BTreeMap::new();
        for lane in self
            .router
            .lanes()
            .filter(|lane| lane.route.namespace == caller.namespace && !lane.ready.is_empty())
        {
            let (route, pool) = (&lane.route, self.router.of(&lane.route).1);
            if pool.agents().any(|id| self.could_take(id, route)) {
                continue;
            }
            let scope = self
                .scopes_around(route.guard.scope())
                .next()
                .map_or(String::new(), |scope| format!(" in scope {}", scope.id));
            let lack = if pool.members.is_empty() {
                "no agent is online"
            } else {
                "no agent that is online is eligible"
            };
            *waiting.entry(format!("{lack} for {}{scope}", route.target)).or_default() +=
                lane.unfinished;
        }
        waiting.into_iter().map(|(what, count)| format!("{what}; {count} waiting"))
    }
}

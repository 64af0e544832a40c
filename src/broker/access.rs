//! Who may read what, and who may be given what. Every way to a message, a context or an artifact
//! passes through here.

use std::sync::Arc;

use super::agents::{Agent, AgentId};
use super::{Broker, Turn};
use crate::message::{Caller, Error, Key, Name, Registration, Result, Target, TargetKind};
use crate::stored::{Entry, Guard, Route, Rule, ScopeRecord};

/// Someone who wants something that is guarded.
#[derive(Clone, Copy)]
pub(super) struct Party<'a> {
    pub namespace: &'a str,
    pub name: &'a Name,
    pub registration: Option<&'a Registration>,
    pub is_admin: bool,
}

impl Agent {
    pub fn party(&self) -> Party<'_> {
        Party {
            namespace: &self.namespace,
            name: &self.name,
            registration: Some(&self.registration),
            is_admin: self.registration.is_admin,
        }
    }
}

impl Party<'_> {
    fn is_author(&self, guard: &Guard) -> bool {
        guard.author().is_some_and(|author| author == Key::of(&[self.namespace, self.name]))
    }

    fn holds_any(&self, names: &[String]) -> bool {
        self.registration.is_some_and(|registration| registration.holds_any(names))
    }
}

impl Broker {
    /// Whether the caller may read what this guards, in its own namespace.
    pub(super) fn may_open(&self, caller: &Caller, guard: &Guard) -> bool {
        let Some(name) = caller.agent.as_ref().filter(|_| !caller.is_admin) else {
            return caller.is_admin;
        };
        let registration =
            self.agents.named(&caller.namespace, name).map(|id| &self.agents[id].registration);
        let party = Party { namespace: &caller.namespace, name, registration, is_admin: false };
        // A token says what its holder is, whether or not it has registered.
        let granted = caller
            .token
            .as_ref()
            .map(|token| &token.grant)
            .filter(|grant| grant.agent_id.is_some());
        let holds_any = |names: &Vec<String>| match granted {
            Some(grant) => {
                grant.capabilities.iter().chain(&grant.roles).any(|held| names.contains(held))
            }
            None => party.holds_any(names),
        };
        party.is_author(guard)
            || guard.0.iter().all(|rule| match rule {
                Rule::Author(_) => true,
                Rule::Scope(scope) => self.is_member(*scope, name),
                Rule::Access(names) | Rule::Private(names) => holds_any(names),
                Rule::Admin => false,
            })
    }

    pub(super) fn may_read(&self, caller: &Caller, entry: &Entry) -> bool {
        let has_handled = || {
            let is_here = entry.route.target.namespace.is_none();
            is_here
                && entry
                    .attempts
                    .iter()
                    .any(|attempt| Some(&attempt.agent) == caller.agent.as_ref())
        };
        entry.route.namespace == caller.namespace
            && (self.may_open(caller, &entry.route.guard) || has_handled())
    }

    /// The message that a caller names. One that it may not read looks just like one that is not there.
    pub(super) fn named(&self, turn: &mut Turn, caller: &Caller, id: &str) -> Result<Entry> {
        self.visible(turn, caller, id)?.ok_or_else(|| Error::NotFound(format!("message {id:?}")))
    }

    pub(super) fn visible(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        id: &str,
    ) -> Result<Option<Entry>> {
        Ok(self.find(turn, caller.key(id))?.filter(|entry| self.may_read(caller, entry)))
    }

    /// Whether a message on this route may be given to this agent.
    pub(super) fn may_receive(&self, party: Party, route: &Route) -> bool {
        self.may_receive_once_recruited(party, route)
            && route.guard.scope().is_none_or(|scope| self.is_member(scope, party.name))
    }

    /// Whether a message on this route could ever go to this agent, as a member or as a recruit.
    pub(super) fn could_take(&self, agent: AgentId, route: &Route) -> bool {
        let (party, is_role) = (self.agents[agent].party(), route.target.kind == TargetKind::Role);
        if is_role {
            self.may_receive_once_recruited(party, route)
        } else {
            self.may_receive(party, route)
        }
    }

    /// The agents that an unfinished message could go to. Recruits count only where no member fits.
    pub(super) fn takers(&self, route: &Arc<Route>) -> impl Iterator<Item = AgentId> {
        let (pool, is_member) = (self.router.of(route).1, |id: AgentId| {
            self.may_receive(self.agents[id].party(), route)
        });
        let has_member = pool.agents().any(is_member);
        pool.agents()
            .filter(move |id| if has_member { is_member(*id) } else { self.could_take(*id, route) })
    }

    pub(super) fn may_receive_once_recruited(&self, party: Party, route: &Route) -> bool {
        let has_label = |(name, value)| {
            party
                .registration
                .is_some_and(|registration| registration.labels.get(name) == Some(value))
        };
        route.target.labels.iter().all(has_label)
            && route.guard.0.iter().all(|rule| match rule {
                Rule::Access(names) => party.holds_any(names) || party.is_author(&route.guard),
                Rule::Admin => party.is_admin,
                Rule::Author(_) | Rule::Scope(_) | Rule::Private(_) => true,
            })
    }

    pub(super) fn require_context_access(&self, caller: &Caller, conversation: Key) -> Result<()> {
        match self.context_guard(conversation) {
            Some(guard) if !self.may_open(caller, guard) => Err(Error::Forbidden(
                "the conversation's access list does not include this agent".into(),
            )),
            _ => Ok(()),
        }
    }

    /// Admins, and whoever sent or wrote the thing.
    pub(super) fn require_author(&self, caller: &Caller, guard: &Guard) -> Result<()> {
        let is_author =
            caller.agent.as_ref().is_some_and(|agent| guard.author() == Some(caller.key(agent)));
        if is_author || caller.is_admin {
            Ok(())
        } else {
            Err(Error::Forbidden("only its sender or an admin may do this".into()))
        }
    }

    /// Admins, a message's sender, and the owners of the scopes that it is in.
    pub(super) fn require_say_over(&self, caller: &Caller, entry: &Entry) -> Result<()> {
        let owns_scope = |scope: &ScopeRecord| scope.owner.is_some() && scope.owner == caller.agent;
        match self.scopes_around(entry.route.guard.scope()).any(owns_scope) {
            true => Ok(()),
            false => self.require_author(caller, &entry.route.guard),
        }
    }

    pub(super) fn require_bridge(&self, caller: &Caller, target: &Target) -> Result<()> {
        let Some(to) = &target.namespace else { return Ok(()) };
        let mut bridges = self
            .settings
            .bridges
            .iter()
            .filter(|bridge| bridge.from == *caller.namespace && bridge.to == *to);
        match bridges
            .any(|bridge| bridge.target.kind == target.kind && bridge.target.name == target.name)
        {
            true => Ok(()),
            false => Err(Error::Forbidden(format!(
                "no bridge leads from {} to {target}",
                caller.namespace
            ))),
        }
    }

    /// The guard for something that the caller writes.
    pub(super) fn guard(
        &self,
        caller: &Caller,
        author: Option<&str>,
        scope: Option<Key>,
        access_scope: &[String],
    ) -> Guard {
        let canonical = |name: &String| self.settings.canonical(name).unwrap_or(name).clone();
        let access = (!access_scope.is_empty())
            .then(|| Rule::Access(access_scope.iter().map(canonical).collect()));
        Guard(
            [author.map(|author| Rule::Author(caller.key(author))), scope.map(Rule::Scope), access]
                .into_iter()
                .flatten()
                .collect(),
        )
    }
}

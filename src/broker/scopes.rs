//! Scopes: who is in them, and what goes when they close.

use super::agents::AgentId;
use super::{Answer, Broker, Ticket, Turn};
use crate::message::{Caller, Error, Fault, Json, Key, Name, Reply, Result, Scope, Seq};
use crate::stored::{Addressee, Belonging, Cancellation, Ending, Fact, FactKey, ScopeRecord, Term};

/// Each delivery in a scope may have to look at all the scopes around it.
const DEEPEST_NESTING: usize = 100;

impl Broker {
    pub(super) fn scope(&self, key: Key) -> Option<&ScopeRecord> {
        match self.ledger.fact(&FactKey::Scope(key)) {
            Some(Fact::Scope(scope)) => Some(scope),
            _ => None,
        }
    }

    /// A scope, and then each that it is nested in.
    pub(super) fn scopes_around(&self, key: Option<Key>) -> impl Iterator<Item = &ScopeRecord> {
        std::iter::successors(key.and_then(|key| self.scope(key)), |scope| {
            self.scope(scope.parent?)
        })
    }

    pub(super) fn is_member(&self, scope: Key, agent: &Name) -> bool {
        self.ledger.fact(&FactKey::InScope(scope, Belonging::Member(agent.clone()))).is_some()
    }

    fn belongings(&self, scope: Key) -> impl Iterator<Item = &Belonging> {
        self.ledger.facts_from(FactKey::InScope(scope, Belonging::Member("".into()))).map_while(
            move |fact| match fact {
                Fact::InScope(of, belonging) if *of == scope => Some(belonging),
                _ => None,
            },
        )
    }

    pub(super) fn members(&self, scope: Key) -> impl Iterator<Item = &Name> {
        self.belongings(scope).map_while(|belonging| {
            if let Belonging::Member(name) = belonging { Some(name) } else { None }
        })
    }

    /// To an outsider, a scope that is not open and one that it is not in look the same.
    pub(super) fn require_member(&self, caller: &Caller, scope_id: &str) -> Result<&ScopeRecord> {
        let scope = self.scope(caller.key(scope_id));
        match caller.agent.as_ref().filter(|_| !caller.is_admin) {
            None => scope.ok_or_else(|| Error::NotFound(format!("an open scope {scope_id:?}"))),
            Some(agent) => {
                scope.filter(|scope| self.is_member(scope.key, agent)).ok_or_else(|| {
                    Error::Forbidden(format!(
                        "{agent:?} is not a member of an open scope {scope_id:?}"
                    ))
                })
            }
        }
    }

    fn require_owner(&self, caller: &Caller, scope_id: &str) -> Result<Key> {
        match self.require_member(caller, scope_id)? {
            scope if caller.is_admin || scope.owner == caller.agent => Ok(scope.key),
            _ => Err(Error::Forbidden(format!(
                "only the owner of scope {scope_id:?}, or an admin, may do this"
            ))),
        }
    }

    /// Opening the same scope again succeeds, so that a retried handler can.
    pub(super) fn open_scope(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        scope: &Scope,
    ) -> Result<()> {
        self.settings.check_name("scope_id", &scope.scope_id)?;
        self.settings.check_names("members", &scope.members)?;
        scope.owner.iter().try_for_each(|owner| self.settings.check_name("owner", owner))?;
        scope
            .default_answer
            .iter()
            .try_for_each(|answer| self.settings.check_json("default_answer", answer))?;
        let owner = scope.owner.as_deref().map(Name::from).or(caller.agent.clone());
        if owner != caller.agent {
            caller.require_admin().map_err(|error| error.within("owner"))?;
        }
        let parent = scope
            .parent_id
            .as_ref()
            .map(|parent| self.require_member(caller, parent).map(|parent| parent.key))
            .transpose()?;
        if self.scopes_around(parent).count() >= DEEPEST_NESTING {
            return Err(Error::Invalid(format!(
                "parent_id: scopes nest at most {DEEPEST_NESTING} deep"
            )));
        }
        let key = caller.key(&scope.scope_id);
        let record = ScopeRecord {
            key,
            namespace: caller.namespace.clone(),
            id: scope.scope_id.clone(),
            parent,
            owner: owner.clone(),
            max_round_trips: scope.max_round_trips,
            default_answer: scope.default_answer.as_ref().map(Json::to_string),
        };
        let was_anothers = matches!(self.ledger.fact(&FactKey::ClosedScope(key)), Some(Fact::ClosedScope { owner: last, .. }) if *last != owner);
        if self.scope(key).is_some_and(|open| *open != record) || (was_anothers && !caller.is_admin)
        {
            return Err(Error::Conflict(format!(
                "scope_id: {:?} is the name of another scope",
                scope.scope_id
            )));
        }
        self.retract(turn, FactKey::ClosedScope(key));
        self.note(turn, Fact::Scope(record));
        parent
            .into_iter()
            .for_each(|parent| self.note(turn, Fact::InScope(parent, Belonging::Subscope(key))));
        for member in scope.members.iter().map(|member| Name::from(&**member)).chain(owner) {
            self.enrol(turn, key, &caller.namespace, member);
        }
        Ok(())
    }

    /// An owner or admin adds anyone. A member of the scope around it may add itself.
    pub(super) fn join_scope(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        scope_id: &str,
        agent: Option<&str>,
    ) -> Result<()> {
        let (key, agent) = (caller.key(scope_id), self.subject(caller, agent)?);
        let is_near =
            self.scopes_around(Some(key)).take(2).any(|scope| self.is_member(scope.key, &agent));
        if !(is_near && caller.agent.as_ref() == Some(&agent)) {
            self.require_owner(caller, scope_id)?;
        }
        self.enrol(turn, key, &caller.namespace, agent);
        Ok(())
    }

    pub(super) fn leave_scope(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        scope_id: &str,
        agent: Option<&str>,
    ) -> Result<()> {
        let (key, agent) = (caller.key(scope_id), self.subject(caller, agent)?);
        if caller.agent.as_ref() != Some(&agent) {
            self.require_owner(caller, scope_id)?;
        }
        if self.scope(key).is_some_and(|scope| scope.owner.as_ref() == Some(&agent)) {
            return Err(Error::Conflict("a scope's owner cannot leave it, only close it".into()));
        }
        self.retract(turn, FactKey::InScope(key, Belonging::Member(agent)));
        // Its role may now have to be recruited.
        self.router.stir_all();
        Ok(())
    }

    fn subject(&self, caller: &Caller, agent: Option<&str>) -> Result<Name> {
        let agent = agent.map(Name::from).or(caller.agent.clone()).unwrap_or_default();
        self.settings.check_name("agent_id", &agent).map(|()| agent)
    }

    pub(super) fn enrol(&mut self, turn: &mut Turn, scope: Key, namespace: &Name, agent: Name) {
        for pool in
            self.agents.named(namespace, &agent).map_or(&[][..], |id| &self.agents[id].pools)
        {
            self.router.update(pool.0, |_| {});
        }
        self.note(turn, Fact::InScope(scope, Belonging::Member(agent)));
    }

    /// Answers with how many messages it cancelled in the scope itself, once those within are done too.
    pub(super) fn close_scope(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        ticket: Ticket,
        scope_id: &str,
    ) -> Result<Answer> {
        let key = self.require_owner(caller, scope_id)?;
        self.dissolve(turn, key, Some(ticket));
        Ok(Answer::Later)
    }

    fn dissolve(&mut self, turn: &mut Turn, key: Key, ticket: Option<Ticket>) {
        let Some(scope) = self.scope(key).cloned() else { return };
        for belonging in self.belongings(key).cloned().collect::<Vec<_>>() {
            match belonging {
                Belonging::Subscope(inner) => self.dissolve(turn, inner, None),
                Belonging::Artifact(name) => self.free_artifact_name(turn, name, Some(key)),
                Belonging::Member(_) => {}
            }
            self.retract(turn, FactKey::InScope(key, belonging));
        }
        let trips =
            self.ledger.facts_from(FactKey::Trips { scope: key, from: Key::MIN, to: "".into() });
        let trips =
            trips.take_while(|fact| matches!(fact, Fact::Trips { scope, .. } if *scope == key));
        let in_parent =
            scope.parent.map(|parent| FactKey::InScope(parent, Belonging::Subscope(key)));
        for fact in
            trips.map(Fact::key).chain(in_parent).chain([FactKey::Scope(key)]).collect::<Vec<_>>()
        {
            self.retract(turn, fact);
        }
        self.note(turn, Fact::ClosedScope { key, owner: scope.owner.clone(), at: turn.now.time });
        self.lift(turn, &scope.addressee());
        self.start_cancelling(turn, Cancellation::Scope(key), ticket);
    }

    /// Those that the caller is in, or for an admin all.
    pub(super) fn list_scopes(&self, caller: &Caller) -> Reply {
        let all = self
            .ledger
            .facts_from(FactKey::Scope(Key::MIN))
            .map_while(|fact| if let Fact::Scope(scope) = fact { Some(scope) } else { None });
        let visible = all.filter(|scope| {
            scope.namespace == caller.namespace && self.require_member(caller, &scope.id).is_ok()
        });
        let mut scopes: Vec<Scope> = visible
            .map(|scope| Scope {
                scope_id: scope.id.clone(),
                parent_id: self.scopes_around(scope.parent).next().map(|parent| parent.id.clone()),
                owner: scope.owner.as_deref().map(Into::into),
                members: self.members(scope.key).map(|name| name.to_string()).collect(),
                max_round_trips: scope.max_round_trips,
                default_answer: scope.default_answer.as_deref().map(Json::from_stored),
            })
            .collect();
        scopes.sort_by(|a, b| a.scope_id.cmp(&b.scope_id));
        Reply::Scopes(scopes)
    }

    /// Counts a message that is about to be delivered against its scope's cap. Past the cap it is
    /// ended instead, and this returns false.
    pub(super) fn count_trip(&mut self, turn: &mut Turn, seq: Seq, agent: AgentId) -> Result<bool> {
        let entry = &self.ledger[seq];
        let scope = entry.route.guard.scope().and_then(|scope| self.scope(scope));
        let is_first_trip =
            entry.attempts.is_empty() && !entry.has(Term::IsReply) && !entry.is_redriven();
        let (Some(scope @ ScopeRecord { max_round_trips: Some(cap), .. }), Some(from), true) =
            (scope, entry.route.guard.author(), is_first_trip)
        else {
            return Ok(true);
        };
        let to = self.agents[agent].name.clone();
        let count =
            match self.ledger.fact(&FactKey::Trips { scope: scope.key, from, to: to.clone() }) {
                Some(Fact::Trips { count, .. }) => *count,
                _ => 0,
            };
        if count < *cap {
            self.note(turn, Fact::Trips { scope: scope.key, from, to, count: count + 1 });
            return Ok(true);
        }
        let fault = Fault::new(
            "too_many_round_trips",
            format!("{to} has had its {cap} messages from this sender in the scope"),
        );
        match scope.default_answer.as_deref().map(Json::from_stored) {
            Some(answer) => self.conclude(turn, seq, Ending::Done, Ok(&answer))?,
            None => self.conclude(turn, seq, Ending::Dead, Err(fault))?,
        }
        Ok(false)
    }
}

impl ScopeRecord {
    pub(super) fn addressee(&self) -> Addressee {
        Addressee {
            namespace: self.namespace.clone(),
            kind: crate::message::TargetKind::Scope,
            name: self.id.as_str().into(),
        }
    }
}

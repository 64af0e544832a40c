//! An admin's hold on an agent, a capability, a role or a scope.

use foldhash::HashMap;
use serde_json::json;

use super::agents::AgentId;
use super::{Answer, Broker, Effect, Ticket, Turn};
use crate::message::{Caller, Control, Error, Name, Reply, Result, Seq, Target, TargetKind, topic};
use crate::stored::{Addressee, Cancellation, Fact, FactKey, HoldMode, Route};

#[derive(Default)]
pub(super) struct Holds {
    by_addressee: HashMap<Addressee, Hold>,
    /// Callers of `Drain`, and the attempts that each still waits for.
    drains: Vec<(Ticket, Addressee)>,
    /// Control signals from agents that are no admins, by namespace.
    pub refused: HashMap<Name, u64>,
}

struct Hold {
    mode: HoldMode,
    /// Deliveries that `Step` has allowed and that have not happened yet.
    steps: u64,
}

impl Holds {
    pub fn set(&mut self, addressee: Addressee, mode: HoldMode) {
        self.by_addressee.insert(addressee, Hold { mode, steps: 0 });
    }

    pub fn mode(&self, addressee: &Addressee) -> Option<HoldMode> {
        self.by_addressee.get(addressee).map(|hold| hold.mode)
    }

    /// What keeps the next delivery back, if anything does.
    pub fn blocking(&self, addressee: &Addressee) -> Option<HoldMode> {
        self.by_addressee.get(addressee).filter(|hold| hold.steps == 0).map(|hold| hold.mode)
    }

    pub fn is_empty(&self) -> bool {
        self.by_addressee.is_empty()
    }

    pub fn is_draining_any(&self) -> bool {
        self.by_addressee.values().any(|hold| hold.mode == HoldMode::Draining)
    }

    pub fn all(&self) -> impl Iterator<Item = (&Addressee, HoldMode)> {
        self.by_addressee.iter().map(|(addressee, hold)| (addressee, hold.mode))
    }
}

impl Broker {
    pub(super) fn require_control(&mut self, caller: &Caller) -> Result<()> {
        caller
            .require_admin()
            .inspect_err(|_| *self.holds.refused.entry(caller.namespace.clone()).or_default() += 1)
    }

    pub(super) fn control(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        ticket: Ticket,
        action: Control,
        target: &mut Target,
    ) -> Result<Answer> {
        self.require_control(caller)?;
        self.settings.check_target("target", target)?;
        self.settings.resolve_target("target", target)?;
        if matches!(target.kind, TargetKind::Topic | TargetKind::List)
            || *target != Target::new(target.kind, &target.name)
        {
            return Err(Error::Invalid(format!(
                "target: expected a plain agent, capability, role or scope, found {target}"
            )));
        }
        if target.kind == TargetKind::Scope {
            self.require_member(caller, &target.name)?;
        }
        let addressee = Addressee {
            namespace: caller.namespace.clone(),
            kind: target.kind,
            name: target.name.as_str().into(),
        };
        let agent = self
            .agents
            .named(&addressee.namespace, &addressee.name)
            .filter(|_| target.kind == TargetKind::Agent);
        let what =
            json!({"event": "control", "action": action, "target": target, "source": caller.agent});
        self.notify_admins(turn, &caller.namespace, topic::CONTROL, what, None)?;

        let mut answer = Answer::Now(Reply::Done);
        match (action, target.kind) {
            (Control::Resume, _) => self.lift(turn, &addressee),
            (Control::Pause, _) => self.hold(turn, &addressee, HoldMode::Paused),
            (Control::Step, _) => {
                let allowed = self.holds.by_addressee.get(&addressee).map_or(0, |hold| hold.steps);
                self.hold(turn, &addressee, HoldMode::Paused);
                self.holds
                    .by_addressee
                    .entry(addressee)
                    .and_modify(|hold| hold.steps = allowed + 1);
                self.router.stir_all();
            }
            (Control::Drain, _) => {
                self.hold(turn, &addressee, HoldMode::Draining);
                self.holds.drains.push((ticket, addressee));
                self.notify_held_drains(turn);
                answer = Answer::Later;
            }
            (Control::Terminate, TargetKind::Scope) => {
                answer = self.close_scope(turn, caller, ticket, &target.name)?
            }
            (Control::Terminate, TargetKind::Agent) => {
                self.hold(turn, &addressee, HoldMode::Terminated);
                agent.into_iter().for_each(|agent| self.dismiss(turn, agent));
                return Ok(answer);
            }
            (Control::Terminate, _) => {
                self.hold(turn, &addressee, HoldMode::Terminated);
                self.start_cancelling(
                    turn,
                    Cancellation::Addressee { key: addressee.key(), only_copies: false },
                    Some(ticket),
                );
                answer = Answer::Later;
            }
        }
        agent.into_iter().for_each(|agent| self.refresh_slot(agent));
        Ok(answer)
    }

    fn hold(&mut self, turn: &mut Turn, addressee: &Addressee, mode: HoldMode) {
        self.holds.set(addressee.clone(), mode);
        self.note(turn, Fact::Hold(addressee.clone(), mode));
    }

    pub(super) fn lift(&mut self, turn: &mut Turn, addressee: &Addressee) {
        if self.holds.by_addressee.remove(addressee).is_some() {
            self.retract(turn, FactKey::Hold(addressee.clone()));
            self.router.stir_all();
        }
        let called_off = self.holds.drains.extract_if(.., |(_, draining)| draining == addressee);
        let refusal =
            || Err(Error::Conflict("it was resumed or closed before it had drained".into()));
        turn.effects.extend(called_off.map(|(ticket, _)| Effect::Reply(ticket, refusal())));
    }

    pub(super) fn require_not_terminated(&self, caller: &Caller, target: &Target) -> Result<()> {
        if self.holds.is_empty()
            || !matches!(target.kind, TargetKind::Capability | TargetKind::Role)
        {
            return Ok(());
        }
        let namespace =
            target.namespace.as_deref().map_or_else(|| caller.namespace.clone(), Name::from);
        match self.holds.mode(&Addressee {
            namespace,
            kind: target.kind,
            name: target.name.as_str().into(),
        }) {
            Some(HoldMode::Terminated) => {
                Err(Error::Forbidden(format!("an admin has terminated {target}")))
            }
            _ => Ok(()),
        }
    }

    /// All that a hold could be on, for a message on this route: its addressee and its scopes.
    pub(super) fn holdable(&self, route: &Route) -> impl Iterator<Item = Addressee> {
        self.scopes_around(route.guard.scope())
            .map(|scope| scope.addressee())
            .chain([route.addressee()])
    }

    /// The holds that keep messages on this route back.
    pub(super) fn holds_on(&self, route: &Route) -> impl Iterator<Item = HoldMode> {
        let holdable = (!self.holds.is_empty()).then(|| self.holdable(route));
        holdable.into_iter().flatten().filter_map(|addressee| self.holds.blocking(&addressee))
    }

    /// Uses up the single steps that let a delivery through.
    pub(super) fn spend_steps(&mut self, seq: Seq, agent: AgentId) {
        if self.holds.is_empty() {
            return;
        }
        let mut passed: Vec<Addressee> = self
            .holdable(&self.ledger[seq].route)
            .chain([self.agents[agent].addressee()])
            .collect();
        passed.dedup();
        for addressee in passed {
            self.holds
                .by_addressee
                .entry(addressee)
                .and_modify(|hold| hold.steps = hold.steps.saturating_sub(1));
        }
    }

    pub(super) fn notify_held_drains(&mut self, turn: &mut Turn) {
        let mut drains = std::mem::take(&mut self.holds.drains);
        let is_running = |draining: &Addressee| {
            self.leases.iter().any(|(seq, lease)| {
                self.agents[lease.agent].addressee() == *draining
                    || self.holdable(&self.ledger[*seq].route).any(|held| held == *draining)
            })
        };
        let over = drains.extract_if(.., |(_, draining)| !is_running(draining));
        turn.effects.extend(over.map(|(ticket, _)| Effect::Reply(ticket, Ok(Reply::Done))));
        self.holds.drains = drains;
    }

    /// A drain would never end if it held back what running handlers are waiting for. This comes
    /// after ordinary dispatch, so it gets only what no agent outside the drain could take.
    pub(super) fn dispatch_through_drains(&mut self, turn: &mut Turn) -> Result<bool> {
        if !self.holds.is_draining_any() {
            return Ok(false);
        }
        let is_drain = |mode| mode == HoldMode::Draining;
        let pair = self.waits.awaited_by_handlers().find_map(|(handler, awaited)| {
            let line = std::iter::successors(self.ledger.get(awaited), |entry| {
                self.unended_dependency(entry)
            });
            let entry = line.last().filter(|entry| {
                self.is_ready(entry) && self.holds_on(&entry.route).all(is_drain)
            })?;
            let is_route_held = self.holds_on(&entry.route).next().is_some();
            let can_take = |id: &AgentId| {
                let (agent, hold) =
                    (&self.agents[*id], self.holds.blocking(&self.agents[*id].addressee()));
                // A draining agent takes only what its own handlers wait for.
                let passes = hold.map_or(is_route_held, |hold| {
                    is_drain(hold) && self.leases[&handler].agent == *id
                });
                passes && agent.has_room() && !self.isolations.contains_key(&agent.process)
            };
            let mut takers = self.takers(&entry.route).filter(can_take);
            Some((entry.seq, takers.next()?))
        });
        pair.map_or(Ok(false), |(seq, agent)| self.deliver(turn, seq, agent).map(|()| true))
    }
}

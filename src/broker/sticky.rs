//! A conversation sticks to the agent that last served it, whose caches are warm.
//!
//! This is a preference and no promise, so it is not logged: after a restart each conversation finds
//! its agent anew.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::agents::AgentId;
use super::router::{Place, PoolId};
use super::timers::Timer;
use super::{Broker, Turn};
use crate::message::{Key, Seq, TargetKind, Time};
use crate::stored::Entry;

/// Between this many conversations and twice as many are remembered.
const CONVERSATIONS_KEPT: usize = 100_000;

#[derive(Default)]
pub(super) struct Sticky {
    newer: HashMap<(Key, PoolId), AgentId>,
    older: HashMap<(Key, PoolId), AgentId>,
    /// Messages that wait for their agent. They are out of their lanes, so they block no other.
    waiting: BTreeSet<(AgentId, Place)>,
    waits_for: HashMap<Seq, AgentId>,
}

impl Broker {
    fn stickiness(&self, entry: &Entry) -> Option<(Key, PoolId)> {
        let conversation =
            entry.conversation().filter(|_| entry.route.target.kind != TargetKind::Agent)?;
        Some((conversation, self.router.of(&entry.route).0.pool))
    }

    pub(super) fn remember_server(&mut self, seq: Seq, agent: AgentId) {
        let Some(key) = self.stickiness(&self.ledger[seq]) else { return };
        if self.sticky.newer.len() == CONVERSATIONS_KEPT {
            self.sticky.older = std::mem::take(&mut self.sticky.newer);
        }
        self.sticky.newer.insert(key, agent);
    }

    /// The agent to deliver to in place of `chosen`. `None` if the message has been set to wait for it.
    pub(super) fn stick(&mut self, turn: &Turn, seq: Seq, chosen: AgentId) -> Option<AgentId> {
        let entry = &self.ledger[seq];
        // A retry prefers another agent instead.
        let key = self.stickiness(entry).filter(|_| entry.spent == 0);
        let usual = key
            .and_then(|key| self.sticky.newer.get(&key).or(self.sticky.older.get(&key)))
            .copied();
        let is_usable = |id: &AgentId| {
            self.router.of(&entry.route).1.admits(*id)
                && self.may_receive(self.agents[*id].party(), &entry.route)
        };
        let Some(usual) = usual.filter(is_usable) else { return Some(chosen) };
        let (place, until) = (self.place(entry), self.patience_ends(entry));
        if self.agents[usual].slot.is_some() {
            return Some(usual);
        } else if until <= turn.now.time {
            return Some(chosen);
        }
        self.router.set_ready(&entry.route, place, false);
        self.sticky.waiting.insert((usual, place));
        self.sticky.waits_for.insert(seq, usual);
        self.timers.set(until, Timer::Unstick(seq));
        None
    }

    fn patience_ends(&self, entry: &Entry) -> Time {
        entry.due() + self.settings.sticky_wait
    }

    /// Stops a message waiting for its agent. True if it was.
    pub(super) fn unstick(&mut self, seq: Seq) -> bool {
        let Some(agent) = self.sticky.waits_for.remove(&seq) else { return false };
        let entry = &self.ledger[seq];
        self.sticky.waiting.remove(&(agent, self.place(entry)));
        self.timers.clear(self.patience_ends(entry), Timer::Unstick(seq));
        true
    }

    pub(super) fn return_to_lane(&mut self, seq: Seq) {
        if self.unstick(seq) {
            let entry = &self.ledger[seq];
            self.router.set_ready(&entry.route, self.place(entry), true);
        }
    }

    /// Puts back in line the first `count` messages that wait for an agent.
    pub(super) fn recall_sticky(&mut self, agent: AgentId, count: usize) {
        let waiting = self
            .sticky
            .waiting
            .range((agent, Place(Time::MIN, Seq::MIN))..)
            .take_while(|(of, _)| *of == agent);
        waiting
            .take(count)
            .map(|(_, place)| place.1)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|seq| self.return_to_lane(seq));
    }
}

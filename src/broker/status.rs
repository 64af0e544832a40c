//! The bus at a glance.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::agents::AgentId;
use super::router::{Lane, PoolId};
use super::{Broker, Turn};
use crate::message::{Caller, Name, Queue, Result, Running, Status, Target};
use crate::stored::{Addressee, Entry, HoldMode};

const QUEUES_SHOWN: usize = 100;
const RUNNING_SHOWN: usize = 50;

impl Broker {
    pub(super) fn status(&self, turn: &mut Turn, caller: &Caller) -> Result<Status> {
        caller.require_admin()?;
        let namespace = &caller.namespace;
        let agents: Vec<AgentId> =
            self.agents.ids().filter(|id| self.agents[*id].namespace == *namespace).collect();
        let lanes: Vec<&Lane> =
            self.router.lanes().filter(|lane| lane.route.namespace == *namespace).collect();
        // What an agent does for another namespace shows as its load alone.
        let leased =
            agents.iter().flat_map(|id| &self.agents[*id].leases).map(|seq| &self.ledger[*seq]);
        let mut leased: Vec<&Entry> =
            leased.filter(|entry| entry.route.namespace == *namespace).collect();
        leased.sort_by_key(|entry| {
            (entry.attempts.last().map(|attempt| attempt.delivered), entry.seq)
        });

        let (problems, examples) = self.problems(turn, namespace, &agents, &lanes, &leased)?;
        Ok(Status {
            messages: self.ledger.counts(namespace),
            agents: agents.iter().map(|id| self.agent_status(turn, *id)).collect(),
            queues: self.queues(turn, &lanes),
            running: leased
                .into_iter()
                .take(RUNNING_SHOWN)
                .map(|entry| self.running(turn, entry))
                .collect::<Result<_>>()?,
            held: self
                .holds_in(namespace)
                .map(|(held, _)| Target::new(held.kind, &*held.name))
                .collect(),
            refused_controls: self.holds.refused.get(namespace).copied().unwrap_or(0),
            problems,
            examples,
        })
    }

    fn queues(&self, turn: &Turn, lanes: &[&Lane]) -> Vec<Queue> {
        let mut by_pool: HashMap<PoolId, Queue> = HashMap::default();
        for lane in lanes {
            let (target, pool) = (&lane.route.target, self.router.of(&lane.route).1);
            let queue = by_pool.entry(lane.pool).or_insert_with(|| Queue {
                target: Target { labels: BTreeMap::new(), ..target.clone() },
                waiting: 0,
                unfinished: 0,
                waited_seconds: 0.0,
                agents: pool.members.len() as u64,
            });
            let waited =
                lane.ready.first().map(|first| turn.now.time.since(self.ledger[first.1].due()));
            queue.waiting += lane.ready.len() as u64;
            queue.unfinished += lane.unfinished;
            queue.waited_seconds =
                queue.waited_seconds.max(waited.unwrap_or_default().as_secs_f64());
        }
        let mut queues: Vec<Queue> = by_pool.into_values().collect();
        queues.sort_by(|one, other| {
            (other.waiting, &one.target.name, one.target.kind).cmp(&(
                one.waiting,
                &other.target.name,
                other.target.kind,
            ))
        });
        queues.truncate(QUEUES_SHOWN);
        queues
    }

    fn running(&self, turn: &Turn, entry: &Entry) -> Result<Running> {
        let attempt = entry.attempts.last().expect("it is leased");
        let awaited = self.waits.awaited_by(entry.lease()).into_iter().map(|seq| {
            match self.leases.get(&seq) {
                Some(lease) if self.ledger[seq].route.target.namespace.is_none() => {
                    Target::agent(&*self.agents[lease.agent].name)
                }
                _ => self.ledger[seq].route.target.clone(),
            }
        });
        let mut waiting_on: Vec<Target> = awaited.collect();
        waiting_on.sort_by(|one, other| one.name.cmp(&other.name));
        waiting_on.dedup();
        Ok(Running {
            id: entry.id_text(turn.tape)?,
            agent: attempt.agent.to_string(),
            target: entry.route.target.clone(),
            last_ack: attempt.last_ack(),
            seconds: turn.now.time.since(attempt.delivered).as_secs_f64(),
            waiting_on,
        })
    }

    pub(super) fn holds_in(
        &self,
        namespace: &Name,
    ) -> impl Iterator<Item = (&Addressee, HoldMode)> {
        self.holds.all().filter(move |(addressee, _)| addressee.namespace == *namespace)
    }
}

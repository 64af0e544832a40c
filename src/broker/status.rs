//! The bus at a glance, and what is wrong with it in words.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::agents::AgentId;
use super::router::{Lane, PoolId};
use super::{Broker, Turn};
use crate::message::{Caller, Name, Queue, Result, Running, Seq, Status, Target, TargetKind};
use crate::stored::{Addressee, Entry, Fact, FactKey, HoldMode, Phase, Route};

const QUEUES_SHOWN: usize = 100;
const RUNNING_SHOWN: usize = 50;
/// Of each kind.
const PROBLEMS_SHOWN: usize = 10;
const DEAD_EXAMINED: usize = 1000;
/// However quick an agent usually is, a shorter silence is not worth a word.
const LEAST_QUIET: Duration = Duration::from_secs(3);
const LIKENESS: f64 = 0.85;

/// A problem, and a message that shows it.
type Problem = (String, Option<Seq>);

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

pub(super) fn first_line(error: &str) -> String {
    error.lines().next().unwrap_or_default().chars().take(200).collect()
}

fn held(kind: TargetKind, name: &str, mode: HoldMode) -> String {
    let state = match mode {
        HoldMode::Paused => "paused",
        HoldMode::Draining => "held by a drain",
        HoldMode::Terminated => "terminated",
    };
    format!("{kind} {name} is {state}")
}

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

        let quiet = leased
            .iter()
            .filter_map(|entry| Some((self.quiet(turn, entry)?, Some(entry.seq))))
            .take(PROBLEMS_SHOWN)
            .collect();
        let mut found = [
            self.stuck(&lanes),
            quiet,
            self.failing(namespace),
            self.dead_by_target(turn, namespace)?,
        ]
        .concat();
        found.extend(
            self.standing_problems(turn, namespace, &agents).into_iter().map(|words| (words, None)),
        );
        let (mut problems, mut examples) = (Vec::new(), BTreeMap::new());
        for (words, example) in found {
            if let Some(entry) = example.map(|seq| self.entry(turn, seq)).transpose()?.flatten() {
                examples.insert(words.clone(), entry.id_text(turn.tape)?);
            }
            problems.push(words);
        }
        problems.dedup();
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

    /// Why an unfinished message is not getting on, if it is not.
    pub(super) fn holdup(&self, turn: &Turn, entry: &Entry) -> Option<String> {
        match entry.phase {
            _ if entry.is_step() => None,
            Phase::Leased => self.quiet(turn, entry),
            Phase::Queued | Phase::Retrying { .. } if self.is_ready(entry) => Some(
                self.obstacle(&entry.route)
                    .unwrap_or_else(|| "every agent that could take it is full".into()),
            ),
            Phase::Queued if entry.due() > turn.now.time => {
                Some("its deliver_at has not come".into())
            }
            Phase::Queued if entry.route.target.kind.fans_out() => None,
            Phase::Queued if self.unended_dependency(entry).is_some() => {
                Some("a message in its `after` has not ended".into())
            }
            Phase::Queued if entry.order().is_some() => {
                Some("a message with its order key is ahead of it".into())
            }
            _ => None,
        }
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

    /// The messages that are ready and that nothing will take as things stand, most first.
    fn stuck(&self, lanes: &[&Lane]) -> Vec<Problem> {
        let mut lanes: Vec<&&Lane> = lanes.iter().filter(|lane| !lane.ready.is_empty()).collect();
        lanes.sort_by_key(|lane| (Reverse(lane.ready.len()), lane.ready.first()));
        let mut waiting: BTreeMap<String, (u64, Seq)> = BTreeMap::new();
        for lane in lanes.into_iter().take(QUEUES_SHOWN) {
            let Some((obstacle, first)) = self.obstacle(&lane.route).zip(lane.ready.first()) else {
                continue;
            };
            let scope = self
                .scopes_around(lane.route.guard.scope())
                .next()
                .map_or(String::new(), |scope| format!(" in scope {}", scope.id));
            waiting
                .entry(format!("for {}{scope}; {obstacle}", lane.route.target))
                .or_insert((0, first.1))
                .0 += lane.ready.len() as u64;
        }
        let mut waiting: Vec<_> = waiting.into_iter().collect();
        waiting.sort_by_key(|(_, (count, _))| Reverse(*count));
        let worded = |(why, (count, first))| {
            (format!("{} {why}", counted(count, "message waits", "messages wait")), Some(first))
        };
        waiting.into_iter().take(PROBLEMS_SHOWN).map(worded).collect()
    }

    /// What keeps every agent from the messages on a route, other than being busy.
    fn obstacle(&self, route: &std::sync::Arc<Route>) -> Option<String> {
        if let Some((addressee, mode)) =
            self.holdable(route).find_map(|it| Some((it.clone(), self.holds.blocking(&it)?)))
        {
            return Some(held(addressee.kind, &addressee.name, mode));
        }
        let pool = self.router.of(route).1;
        let mut reasons = pool.agents().filter(|id| self.could_take(*id, route)).map(|id| {
            let agent = &self.agents[id];
            let hold = self
                .holds
                .blocking(&agent.addressee())
                .map(|mode| held(TargetKind::Agent, &agent.name, mode));
            let rest = || {
                agent.resting_until.map(|_| format!("agent {} has asked for a pause", agent.name))
            };
            hold.or_else(rest).or_else(|| {
                agent
                    .session
                    .is_none()
                    .then(|| format!("agent {} has lost its connection", agent.name))
            })
        });
        match reasons.next() {
            // Another namespace's agents are not this one's to know.
            Some(first) => first.filter(|_| reasons.all(|reason| reason.is_some())).map(|first| {
                if route.target.namespace.is_some() {
                    "no agent there takes work".into()
                } else {
                    first
                }
            }),
            None if !pool.members.is_empty() => Some("no agent that is online is eligible".into()),
            None if route.target.namespace.is_some() => Some("no agent there has it".into()),
            None => Some(self.absence(&route.namespace, &route.target)),
        }
    }

    /// Says who had a target that nobody has now, or what may have been meant.
    fn absence(&self, namespace: &Name, target: &Target) -> String {
        let offers = |registration: &crate::Registration| match target.kind {
            TargetKind::Agent => vec![registration.agent_id.clone()],
            TargetKind::Role => registration.roles.clone(),
            _ => registration.capabilities.clone(),
        };
        let known = self
            .ledger
            .facts_from(FactKey::Agent { namespace: namespace.clone(), name: "".into() });
        let known = known.map_while(|fact| {
            if let Fact::Agent(agent) = fact {
                Some(agent).filter(|agent| agent.namespace == *namespace)
            } else {
                None
            }
        });
        let mut offline =
            known.filter(|agent| !agent.is_online && agent.registration.contains(&target.name));
        if let Some(agent) =
            offline.find(|agent| offers(&agent.registration()).contains(&target.name))
        {
            return format!("agent {} is offline", agent.name);
        }
        let online = self
            .router
            .pools()
            .filter(|pool| pool.addressee.namespace == *namespace && !pool.members.is_empty());
        let likeness =
            |name: &str| strsim::jaro_winkler(&name.to_lowercase(), &target.name.to_lowercase());
        let near = online
            .map(|pool| {
                (
                    likeness(&pool.addressee.name),
                    pool.addressee.kind == target.kind,
                    &pool.addressee,
                )
            })
            .filter(|(likeness, ..)| *likeness >= LIKENESS);
        let nearest = near.max_by(|one, other| {
            one.0.total_cmp(&other.0).then((one.1, other.2).cmp(&(other.1, one.2)))
        });
        let lack = if target.kind == TargetKind::Agent {
            "there is no such agent"
        } else {
            "no agent has it"
        };
        nearest.map_or(lack.into(), |(.., near)| {
            format!("{lack}; {} {} is online", near.kind, near.name)
        })
    }

    /// A handler that waits on a request is not the one that is stuck.
    fn quiet(&self, turn: &Turn, entry: &Entry) -> Option<String> {
        let lease = self
            .leases
            .get(&entry.seq)
            .filter(|lease| !lease.is_waiting() && entry.route.target.namespace.is_none())?;
        let (agent, quiet) = (&self.agents[lease.agent], turn.now.time.since(lease.last_active));
        let mut limit = self.settings.quiet_warning.min(lease.ttl / 2);
        if (LEAST_QUIET..limit).contains(&quiet) {
            limit =
                self.records.usual(&agent.namespace, &agent.name).map_or(limit, |usual| 10 * usual);
        }
        (quiet >= limit).then(|| {
            let step = self
                .running_steps(entry.seq)
                .next()
                .map(|step| format!(", in step {}", self.ledger[step].route.target.name));
            let (seconds, step) = (quiet.as_secs(), step.unwrap_or_default());
            format!(
                "agent {} may be hung: no progress on {} for {seconds} s{step}; last ACK {}",
                agent.name,
                entry.route.target,
                entry.state()
            )
        })
    }

    fn failing(&self, namespace: &Name) -> Vec<Problem> {
        let streaks = self.records.streaks(namespace).take(PROBLEMS_SHOWN);
        streaks
            .map(|(target, streak)| {
                (
                    format!(
                        "the last {} attempts at {target} failed; agent {} said: {}",
                        streak.length, streak.agent, streak.error
                    ),
                    Some(streak.last),
                )
            })
            .collect()
    }

    fn dead_by_target(&self, turn: &Turn, namespace: &Name) -> Result<Vec<Problem>> {
        let dead = self.lookups.dead.iter().rev().map(|seq| &self.ledger[*seq]);

        let most = DEAD_EXAMINED.min(self.ledger.counts(namespace).dead as usize);
        let dead: Vec<&Entry> =
            dead.filter(|entry| entry.route.namespace == *namespace).take(most).collect();
        let (mut by_target, more) = (
            BTreeMap::<_, (u64, &Entry)>::new(),
            if dead.len() == DEAD_EXAMINED { "at least " } else { "" },
        );
        for entry in dead {
            by_target
                .entry((&entry.route.target.name, entry.route.target.kind))
                .or_insert((0, entry))
                .0 += 1;
        }
        let worded = |(count, latest): (u64, &Entry)| {
            let error = latest
                .outcome(turn.tape)?
                .and_then(Result::err)
                .map(|fault| first_line(&fault.message))
                .unwrap_or_default();
            Ok((
                format!(
                    "{more}{} for {}; the latest: {error}",
                    counted(count, "dead letter", "dead letters"),
                    latest.route.target
                ),
                Some(latest.seq),
            ))
        };
        by_target.into_values().take(PROBLEMS_SHOWN).map(worded).collect()
    }

    fn holds_in(&self, namespace: &Name) -> impl Iterator<Item = (&Addressee, HoldMode)> {
        self.holds.all().filter(move |(addressee, _)| addressee.namespace == *namespace)
    }

    /// Those that no one message shows.
    fn standing_problems(&self, turn: &Turn, namespace: &Name, agents: &[AgentId]) -> Vec<String> {
        let outages = agents.iter().filter_map(|id| {
            Some(format!(
                "agent {} {}",
                self.agents[*id].name,
                self.agents[*id].breaker.describe(turn.now.time)?
            ))
        });
        let silent = agents
            .iter()
            .map(|id| (&self.agents[*id].name, self.missed_heartbeats(turn, *id)))
            .filter(|(_, missed)| *missed > 1);
        let silent = silent
            .take(PROBLEMS_SHOWN)
            .map(|(name, missed)| format!("agent {name} has missed {missed} heartbeats"));
        let holds = self
            .holds_in(namespace)
            .map(|(addressee, mode)| held(addressee.kind, &addressee.name, mode));
        let dropped = self
            .topics
            .dropped
            .iter()
            .filter(|(of, _)| of == namespace)
            .map(|(_, words)| words.clone());
        let mut problems: Vec<String> = outages.chain(silent).chain(holds).chain(dropped).collect();
        problems.sort();
        problems
    }
}

//! What is wrong with the bus, or with one message, in words.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::agents::AgentId;
use super::router::Lane;
use super::{Broker, Turn};
use crate::message::{Name, Result, Seq, Target, TargetKind, quotable};
use crate::stored::{Entry, Fact, FactKey, HoldMode, Phase, Route};

/// Of each kind.
const PROBLEMS_SHOWN: usize = 10;
const LANES_EXAMINED: usize = 100;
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
    quotable(error.lines().next().unwrap_or_default()).into()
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
    /// A namespace's problems, and for those that a message shows, that message's id.
    pub(super) fn problems(
        &self,
        turn: &mut Turn,
        namespace: &Name,
        agents: &[AgentId],
        lanes: &[&Lane],
        leased: &[&Entry],
    ) -> Result<(Vec<String>, BTreeMap<String, String>)> {
        let quiet = leased
            .iter()
            .filter_map(|entry| Some((self.quiet(turn, entry)?, Some(entry.seq))))
            .take(PROBLEMS_SHOWN)
            .collect();
        let mut found = [
            self.stuck(lanes),
            quiet,
            self.failing(namespace),
            self.dead_by_target(turn, namespace)?,
        ]
        .concat();
        found.extend(
            self.standing_problems(turn, namespace, agents).into_iter().map(|words| (words, None)),
        );
        let (mut problems, mut examples) = (Vec::new(), BTreeMap::new());
        for (words, example) in found {
            if let Some(entry) = example.map(|seq| self.entry(turn, seq)).transpose()?.flatten() {
                examples.insert(words.clone(), entry.id_text(turn.tape)?);
            }
            problems.push(words);
        }
        problems.dedup();
        Ok((problems, examples))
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

    /// The messages that are ready and that nothing will take as things stand, most first.
    fn stuck(&self, lanes: &[&Lane]) -> Vec<Problem> {
        let mut lanes: Vec<&&Lane> = lanes.iter().filter(|lane| !lane.ready.is_empty()).collect();
        lanes.sort_by_key(|lane| (Reverse(lane.ready.len()), lane.ready.first()));
        let mut waiting: BTreeMap<String, (u64, Seq)> = BTreeMap::new();
        for lane in lanes.into_iter().take(LANES_EXAMINED) {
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

//! Runs a story: a line for each action, and after `->` all that the bus says in return.
//!
//! This is the one place where stories touch the API. Words of the form `name=value` are fields of
//! the command, a few of them abbreviated.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::sync::mpsc;

use super::rig::Rig;
use crate::broker::Push;
use crate::engine::{Clock, PendingReply};
use crate::message::{
    Caller, Command, LeaseId, Location, Message, Reply, Settings, Time, from_json,
};

pub(super) fn check(story: &str) {
    Script::new().run(story);
}

pub(super) struct Script {
    pub rig: Rig,
    is_open: bool,
    sessions: BTreeMap<String, (Arc<Caller>, mpsc::UnboundedReceiver<Push>)>,
    /// Each agent's latest lease on each message.
    leases: BTreeMap<(String, String), LeaseId>,
    /// The agent that runs each step.
    steppers: BTreeMap<String, String>,
    awaited: Vec<(String, PendingReply)>,
    /// The last delivery of each message.
    pub delivered: BTreeMap<String, Message>,
    /// In full, if the last action was refused.
    pub last_error: String,
}

impl Script {
    pub fn new() -> Self {
        Self {
            rig: Rig::new(1),
            is_open: false,
            sessions: BTreeMap::new(),
            leases: BTreeMap::new(),
            steppers: BTreeMap::new(),
            awaited: Vec::new(),
            delivered: BTreeMap::new(),
            last_error: String::new(),
        }
    }

    pub fn with(change: impl FnOnce(&mut Settings)) -> Self {
        let mut script = Self::new();
        change(&mut script.rig.settings);
        script
    }

    /// A line that starts with `->` goes on from the one before.
    #[track_caller]
    pub fn run(&mut self, story: &str) -> &mut Self {
        let mut steps: Vec<(&str, Vec<&str>)> = Vec::new();
        for line in
            story.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'))
        {
            let (action, expected) = line.split_once("->").unwrap_or((line, ""));
            if !action.is_empty() {
                steps.push((action.trim(), Vec::new()));
            }
            steps
                .last_mut()
                .unwrap()
                .1
                .extend(expected.split(';').map(str::trim).filter(|said| !said.is_empty()));
        }
        for (number, (action, expected)) in steps.into_iter().enumerate() {
            assert_eq!(self.say(action), expected, "step {}: {action}", number + 1);
        }
        self
    }

    /// Does one action, and returns all that the bus says.
    pub fn say(&mut self, action: &str) -> Vec<String> {
        if !std::mem::replace(&mut self.is_open, true) {
            self.rig.open().unwrap();
        }
        self.last_error.clear();
        let (words, fields): (Vec<&str>, Vec<&str>) =
            action.split_whitespace().partition(|word| !word.contains('='));
        let mut fields: Map<String, Value> =
            fields.into_iter().map(|field| self.field(field)).collect();
        match words[..] {
            ["advance", time] => self.rig.advance(duration(time)),
            ["stall", time] => self.rig.clock.pass(duration(time)),
            ["wall", "forward", time] => {
                self.rig.clock.move_wall(duration(time).as_micros() as i64)
            }
            ["wall", "back", time] => {
                self.rig.clock.move_wall(-(duration(time).as_micros() as i64))
            }
            ["crash"] => self.reopen(Rig::cut_power, Duration::ZERO),
            ["restart"] => self.reopen(|rig| rig.close().unwrap(), Duration::ZERO),
            ["restart", "after", time] => self.reopen(|rig| rig.close().unwrap(), duration(time)),
            ["register", agent, ref place @ ..] => self.register(agent, place, fields),
            ["kill", agent] => self.submit(Some(agent), "", "leave", json!({"crash": "killed"})),
            [op @ ("leave" | "drained" | "heartbeat"), agent] => {
                self.submit(Some(agent), op, op, fields.into())
            }
            [op @ ("publish" | "request" | "step"), id] => {
                let (handler, timeout) = (fields.remove("by"), fields.remove("timeout_seconds"));
                let (agent, parent) = handler
                    .as_ref()
                    .map(|by| by.as_str().unwrap().split_once('/').unwrap())
                    .unzip();
                let lease = agent
                    .zip(parent)
                    .filter(|(_, parent)| !parent.is_empty())
                    .map(|(agent, parent)| self.lease(agent, parent));
                fields.insert("id".into(), id.into());
                let mut command = json!({"message": fields, "lease": lease});
                timeout.into_iter().for_each(|timeout| command["timeout_seconds"] = timeout);
                self.submit(agent, id, op, command);
                self.steppers.extend(
                    agent.filter(|_| op == "step").map(|agent| (id.to_owned(), agent.to_owned())),
                );
            }
            [
                op @ ("ack" | "extend" | "complete" | "fail" | "context" | "abandon" | "wait_for"
                | "stream"),
                agent,
                id,
            ] => {
                fields.insert("lease".into(), json!(self.lease(agent, id)));
                if op == "fail" {
                    fields.entry("error").or_insert("oops".into());
                }
                self.submit(Some(agent), id, op, fields.into());
            }
            [op, ref id @ ..] => {
                let agent = fields.remove("as");
                fields.extend(id.first().map(|id| ("id".to_owned(), json!(id))));
                self.submit(
                    agent.as_ref().and_then(Value::as_str),
                    id.first().unwrap_or(&op),
                    op,
                    fields.into(),
                );
            }
            [] => panic!("no action in {action:?}"),
        }
        self.rig.settle();
        self.listen()
    }

    /// How many calls are still waiting.
    pub fn unanswered(&self) -> usize {
        self.awaited.len()
    }

    fn field(&self, field: &str) -> (String, Value) {
        let (name, text) = field.split_once('=').unwrap();
        let list = || text.split(',').collect::<Vec<_>>();
        let value = || serde_json::from_str(text).unwrap_or_else(|_| json!(text));
        let from_now = || {
            json!(Time(self.rig.clock.wall_micros() + duration(text).as_micros() as i64).on_wall(0))
        };
        let (name, value) = match name {
            "to" => ("target", target(text)),
            "reply_to" => (name, target(text)),
            "can" => ("capabilities", json!(list())),
            "slots" => ("max_concurrency", value()),
            "ttl" => ("ttl_seconds", json!(duration(text).as_secs_f64())),
            "timeout" => ("timeout_seconds", json!(duration(text).as_secs_f64())),
            "deliver_in" => ("deliver_at", from_now()),
            "expires_in" => ("expires_at", from_now()),
            "keep" => (name, json!(list())),
            "in" => {
                let (conversation, version) = text
                    .split_once('@')
                    .map_or((text, None), |(id, version)| (id, version.parse::<u64>().ok()));
                (
                    "context_ref",
                    json!({"conversation_id": conversation, "snapshot_version": version}),
                )
            }
            "send" if !text.starts_with('[') => {
                let parts = text.split(',').map(|part| part.split_once(':').unwrap());
                (name, parts.map(|(id, to)| json!({"id": id, "target": target(to)})).collect())
            }
            _ => (name, value()),
        };
        (name.into(), value)
    }

    fn reopen(&mut self, stop: impl FnOnce(&mut Rig), pause: Duration) {
        stop(&mut self.rig);
        self.sessions.clear();
        self.awaited.clear();
        self.rig.clock.pass(pause);
        self.rig.open().unwrap();
    }

    fn register(&mut self, agent: &str, place: &[&str], mut fields: Map<String, Value>) {
        let kept =
            fields.remove("keep").map(|ids| serde_json::from_value::<Vec<String>>(ids).unwrap());
        let leases: Vec<LeaseId> = kept.iter().flatten().map(|id| self.lease(agent, id)).collect();
        let (namespace, name) = agent.split_once(':').unwrap_or(("default", agent));
        fields.extend([("agent_id".into(), name.into()), ("leases".into(), json!(leases))]);
        let mut registration: crate::Registration =
            from_json(&Value::from(fields).to_string()).unwrap();
        registration.location = match place {
            [] => Location::Embedded,
            ["child"] => Location::Child,
            ["remote"] => Location::Remote,
            _ => panic!("unknown place {place:?}"),
        };
        let session = self.rig.session(namespace, name);
        self.awaited.push((
            agent.into(),
            self.rig.submit(&session.0, Command::Register(Box::new(registration))),
        ));
        self.sessions.insert(agent.into(), session);
    }

    fn lease(&self, agent: &str, id: &str) -> LeaseId {
        *self
            .leases
            .get(&(agent.into(), id.into()))
            .unwrap_or_else(|| panic!("{agent} never had {id}"))
    }

    fn submit(&mut self, agent: Option<&str>, label: &str, op: &str, fields: Value) {
        let caller =
            agent.map_or_else(|| Arc::new(Caller::admin()), |agent| self.sessions[agent].0.clone());
        let command = from_json(&json!({op: fields}).to_string()).unwrap();
        self.awaited.push((label.into(), self.rig.submit(&caller, command)));
    }

    fn listen(&mut self) -> Vec<String> {
        let mut said = Vec::new();
        self.awaited.retain_mut(|(label, awaited)| {
            let Some(answer) = awaited.try_take() else { return true };
            if let Ok(Reply::Step(crate::Step { lease: Some(lease), .. })) = &answer {
                self.leases.insert((self.steppers[label].clone(), label.clone()), *lease);
            }
            if let Err(error) = &answer {
                self.last_error = error.to_string();
            }
            said.extend(answer.map_or_else(
                |error| Some(format!("{label} {}", error.code())),
                |reply| describe(label, reply),
            ));
            false
        });
        for (agent, (_, pushes)) in &mut self.sessions {
            while let Ok(push) = pushes.try_recv() {
                said.push(match push {
                    Push::Deliver { lease, attempt, parcel } => {
                        let message = parcel.open();
                        // The bus's own messages have ids that no story could know.
                        let is_generated = uuid::Uuid::parse_str(&message.id).is_ok();
                        let parent = message
                            .parent_id
                            .as_deref()
                            .filter(|id| uuid::Uuid::parse_str(id).is_err())
                            .unwrap_or_default();
                        let id = if is_generated {
                            format!("{parent}.{}", message.kind)
                        } else {
                            message.id.clone()
                        };
                        self.leases.insert((agent.clone(), id.clone()), lease);
                        self.delivered.insert(id.clone(), message);
                        format!(
                            "deliver {id} {agent}{}",
                            if attempt > 1 { format!(" attempt={attempt}") } else { String::new() }
                        )
                    }
                    Push::Replaced => format!("{agent} replaced"),
                    Push::Cancel { lease, reason } => {
                        let ((_, id), _) =
                            self.leases.iter().find(|(_, held)| **held == lease).unwrap();
                        format!("stop {id} {agent} {reason}")
                    }
                });
            }
        }
        said
    }
}

fn target(text: &str) -> Value {
    let (kind, name) = text.split_once('/').unwrap_or(("capability", text));
    json!({"type": kind, "name": name})
}

fn duration(text: &str) -> Duration {
    humantime_serde::re::humantime::parse_duration(text).unwrap()
}

fn words(parts: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
}

fn describe(label: &str, reply: Reply) -> Option<String> {
    match reply {
        Reply::Done => (label == "drained").then(|| label.into()),
        Reply::Receipt(receipt) => words([
            Some(format!("duplicate {}", receipt.state?)),
            receipt.result.map(|result| result.to_string()),
        ]),
        Reply::Result(result) => Some(format!("{label} result {result}")),
        Reply::Step(step) => Some(
            step.result.map_or(format!("run {label}"), |result| format!("{label} result {result}")),
        ),
        Reply::Streamed(streamed) => words(
            streamed
                .pieces
                .into_iter()
                .map(|piece| Some(piece.text))
                .chain([streamed.ended.then(|| "(ended)".into())]),
        ),
        Reply::Number(number) => Some(number.to_string()),
        Reply::Context(context) => {
            context.map(|context| format!("v{} {}", context.snapshot_version, context.state))
        }
        Reply::Report(report) => {
            let attempts = report
                .attempts
                .iter()
                .map(|attempt| Some(format!("{}:{}", attempt.agent, attempt.outcome?)));
            let outcome = [
                report.result.map(|result| result.to_string()),
                report.error.map(|fault| format!("({})", fault.code)),
            ];
            words([Some(report.state.to_string())].into_iter().chain(outcome).chain(attempts))
        }
        Reply::Page(page) => words(page.reports.into_iter().map(|report| Some(report.message.id)))
            .filter(|ids| !ids.is_empty()),
        Reply::Status(status) => {
            let counts: BTreeMap<String, u64> = crate::Json::of(&status.messages).parse().unwrap();
            words(
                counts
                    .iter()
                    .map(|(state, count)| (*count != 0).then(|| format!("{state}={count}"))),
            )
            .filter(|text| !text.is_empty())
        }
        Reply::Agents(agents) => words(
            agents
                .iter()
                .map(|agent| Some(format!("{}:{}", agent.registration.agent_id, agent.lifecycle))),
        ),
        Reply::Part(part) => String::from_utf8(part.data.0).ok(),
        other => Some(json!(other).to_string()),
    }
}

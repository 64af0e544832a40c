//! One seeded run: callers and agents at work, and everything going wrong around them.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::mpsc;

use super::disk::Mishap;
use super::inspect::{everything, verified};
use super::model::{CONVERSATIONS, Checked, Completion, Model, SCOPE, require};
use super::rig::Rig;
use super::stepper::Stepper;
use super::{CRASHES_PER_RUN, Tally};
use crate::broker::Push;
use crate::disk::Disk;
use crate::engine::{Lane, Pace, PendingReply};
use crate::log::{Recovery, Segments, Stop};
use crate::message::{
    Ack, Caller, Command, ContextChange, Control, Data, Error, Failure, Grant, Json, LeaseId,
    Location, Message, Registration, Reply, Report, Scope, State, Target, TargetKind,
};
use crate::upkeep::copy_log;

const AGENTS: [(&str, Location); 3] =
    [("inside", Location::Embedded), ("child", Location::Child), ("remote", Location::Remote)];

pub(super) struct World {
    rig: Rig,
    random: fastrand::Rng,
    model: Model,
    tally: Tally,
    admin: Arc<Caller>,
    agents: Vec<Worker>,
    stepper: Stepper,
    calls: Vec<(Promised, PendingReply)>,
    serial: u64,
    /// Frames of one size line up with stale ones, which is when those are most dangerous.
    is_uniform: bool,
}

struct Worker {
    caller: Arc<Caller>,
    pushes: mpsc::UnboundedReceiver<Push>,
    held: Vec<(LeaseId, Message)>,
}

/// What a call's success promises.
enum Promised {
    Nothing,
    Stored,
    Completed(String, Json),
    Switched(&'static str, u64),
    /// A piece of an artifact with this content, which is now to be named.
    Uploaded(String),
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut rig, mut random) = (Rig::new(seed), fastrand::Rng::with_seed(!seed));
        rig.settings.retention = Duration::from_secs(random.u64(20..300));
        rig.settings.ttl = Duration::from_secs(20);
        rig.settings.max_retries = random.u32(1..6);
        rig.settings.checkpoint_bytes = random.u64(2_000..30_000);
        let mut model = Model::default();
        (model.retention, model.lapses_after) = (rig.settings.retention, rig.settings.retention);
        model.renewed.insert("subscription".into(), Duration::ZERO);
        if random.u8(..5) == 0 {
            (rig.settings.max_log_bytes, model.retention) =
                (Some(random.u64(10_000..60_000)), Duration::ZERO);
        }
        let (admin, is_uniform) = (Arc::new(Caller::admin()), random.u8(..3) == 0);
        Self {
            rig,
            random,
            model,
            tally: Tally::default(),
            admin,
            agents: Vec::new(),
            stepper: Stepper::default(),
            calls: Vec::new(),
            serial: 0,
            is_uniform,
        }
    }

    pub fn run(mut self) -> Checked<Tally> {
        while self.tally.crashes < CRASHES_PER_RUN {
            self.recover()?;
            self.work()?;
            self.crash()?;
        }
        self.recover()?;
        self.finish()?;
        Ok(Tally { removed: self.model.removed, ..self.tally })
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    fn plan_mishap(&mut self, steps: u64) {
        let mishap = if self.one_in(3) { Mishap::Error } else { Mishap::Halt };
        self.rig.disk.plan(self.random.u64(..steps), mishap);
    }

    fn crash(&mut self) -> Checked {
        self.tally.io_errors += u64::from(self.rig.disk.has_failed_a_step());
        if self.one_in(8) {
            // A clean stop may meet the planned mishap as well.
            let _ = self.rig.close();
        }
        self.listen()?;
        self.rig.kill();
        if !self.one_in(3) {
            self.rig.disk.cut_power();
            self.tally.power_cuts += 1;
        }
        self.tally.crashes += 1;
        self.calls.clear();
        if self.one_in(30) {
            let _ = self.rig.disk.remove(crate::index::FILE);
        }
        let pause = Duration::from_millis(self.random.u64(..5_000));
        self.model.age += pause;
        self.rig.clock.pass(pause);
        Ok(())
    }

    fn recover(&mut self) -> Checked {
        while self.one_in(4) {
            self.plan_mishap(20);
            match self.rig.open() {
                Err(error @ Error::Corrupt(_)) => {
                    return Err(format!("a crash left the bus unable to open: {error}"));
                }
                opened => self.tally.during_recovery += u64::from(opened.is_err()),
            }
            self.crash()?;
        }
        self.rig.disk.set_capacity(u64::MAX);
        self.rig.open().map_err(|error| format!("a crash left the bus unable to open: {error}"))?;
        self.check_tail()?;
        self.check()?;
        if self.one_in(20) {
            self.check_backup()?;
        }
        self.connect();
        Ok(())
    }

    fn connect(&mut self) {
        self.stepper.connect(&mut self.rig, self.random.bool());
        let old: Vec<Vec<(LeaseId, Message)>> =
            self.agents.drain(..).map(|worker| worker.held).collect();
        for (place, (name, location)) in AGENTS.into_iter().enumerate() {
            // Local agents died with the bus; their stale calls must be refused all the same.
            let held = old.get(place).cloned().unwrap_or_default();
            let mut registration = Registration::new(name)
                .capability("work")
                .role("worker")
                .concurrency(self.random.u32(1..5));
            registration.location = location;
            registration.leases = held.iter().map(|(lease, _)| *lease).collect();
            let (caller, pushes) = self.rig.session("default", name);
            self.rig.submit(&caller, Command::Register(Box::new(registration)));
            self.agents.push(Worker { caller, pushes, held });
        }
    }

    fn work(&mut self) -> Checked {
        self.rig.pace = if self.one_in(2) { Pace::Busy } else { Pace::Quiet };
        self.plan_mishap(150);
        if self.one_in(6) {
            self.rig.disk.set_capacity(self.rig.disk.used() + self.random.u64(..20_000));
        }
        for _ in 0..self.random.usize(1..120) {
            if self.rig.disk.is_halted() {
                break;
            }
            match self.random.u8(..28) {
                0..6 => self.publish(),
                20 if self.one_in(2) => self.stepper.publish(&mut self.rig),
                20 => self.stepper.signal_any(&mut self.rig, &mut self.random),
                21..24 => drop(self.stepper.act(&mut self.rig)),
                6..12 => self.answer(false),
                12 if self.one_in(2) => self.intervene(),
                12 => self.switch(),
                13 => self.pass_time(),
                14..16 => {
                    self.rig.crew.run_one(Lane::ALL[self.random.usize(..Lane::ALL.len())]);
                }
                26.. => drop(self.rig.crew.run_one(Lane::Log)),
                _ => drop(self.rig.turn()),
            }
            self.listen()?;
        }
        Ok(())
    }

    fn message(&mut self, parent: &str) -> Message {
        self.serial += 1;
        let length = match self.random.u8(..20) {
            _ if self.is_uniform => 300,
            0 => self.random.usize(..12_000),
            _ => self.random.usize(..400),
        };
        let text: String =
            std::iter::repeat_with(|| self.random.alphabetic()).take(length).collect();
        let mut message =
            Message::to("work", json!(text)).with_id(format!("{parent}m{:05}.", self.serial));
        match self.random.u8(..if self.is_uniform { 1 } else { 12 }) {
            1 | 2 => message = message.in_conversation(CONVERSATIONS[self.random.usize(..2)]),
            3 => message.order_key = Some("key".into()),
            4 => message.priority = Some(self.random.u8(..10)),
            5 if parent.is_empty() => message.target = Target::topic("news"),
            6 if parent.is_empty() => {
                message.target = Target::list([Target::agent("inside"), Target::role("worker")])
            }
            7 if parent.is_empty() => {
                (message.target, message.scope_id) = (Target::role("worker"), Some(SCOPE.into()))
            }
            8 => message
                .after
                .extend(self.model.any_id(&mut self.random).map(|earlier| earlier.id.clone())),
            _ => {}
        }
        message
    }

    fn publish(&mut self) {
        let repeated =
            if self.one_in(8) { self.model.any_id(&mut self.random).cloned() } else { None };
        let message = repeated.unwrap_or_else(|| self.message(""));
        self.model.sent(&message);
        self.call(
            None,
            Promised::Stored,
            Command::Publish { message: Box::new(message), lease: None },
        );
    }

    fn answer(&mut self, must_complete: bool) {
        let agent = self.random.usize(..AGENTS.len());
        let Some(place) = self.random.choice(0..self.agents[agent].held.len()) else { return };
        let (lease, message) = self.agents[agent].held.swap_remove(place);
        let command = match self.random.u8(..if must_complete { 1 } else { 14 }) {
            10 => Command::fail(lease, Failure::new("oops").state(json!(self.serial))),
            11 => Command::fail(lease, Failure::unavailable("down")),
            12 => Command::Ack { lease, stage: Ack::Accepted },
            13 => Command::Extend { lease, seconds: None, progress: Some(json!("halfway").into()) },
            _ => return self.complete(agent, lease, &message, must_complete),
        };
        if matches!(command, Command::Ack { .. } | Command::Extend { .. }) {
            self.agents[agent].held.push((lease, message));
        }
        self.call(Some(agent), Promised::Nothing, command);
    }

    fn complete(&mut self, agent: usize, lease: LeaseId, message: &Message, is_last: bool) {
        self.serial += 1;
        let result = Json::from(json!(self.serial));
        let count = if is_last
            || !message.id.starts_with('m')
            || message.scope_id.is_some()
            || !self.one_in(4)
        {
            0
        } else {
            self.random.usize(1..3)
        };
        let send: Vec<Message> = (0..count).map(|_| self.message(&message.id)).collect();
        let adds_to = message.context_ref.as_ref().map(|context| context.conversation_id.clone());
        let context = adds_to.as_ref().map(|_| ContextChange::Append(json!([result]).into()));
        self.model.sent_completion(
            &message.id,
            &result,
            Completion { follow_ups: send.clone(), adds_to },
        );
        self.call(
            Some(agent),
            Promised::Completed(message.id.clone(), result.clone()),
            Command::Complete { lease, result, send, context },
        );
    }

    /// What an operator does.
    fn intervene(&mut self) {
        let Some(Message { id, target, .. }) = self.model.any_id(&mut self.random).cloned() else {
            return;
        };
        let is_plain = target.kind == TargetKind::Capability && id.starts_with('m');
        let command = match self.random.u8(..8) {
            0 => Command::Purge {},
            1 if is_plain => {
                self.model.sent_cancel(&id, true);
                Command::Forget { ids: vec![id], conversation_id: None, keep: Vec::new() }
            }
            2 | 3 => {
                self.model.sent_cancel(&id, false);
                Command::Cancel { id }
            }
            4 => Command::Show { id },
            _ => Command::Redrive { id },
        };
        self.call(None, Promised::Nothing, command);
    }

    /// Changes some of the state that a team keeps around its messages.
    fn switch(&mut self) {
        let is_on = !self.one_in(3);
        let (switch, value, agent, command) = match self.random.u8(..5) {
            0 => {
                let action = if is_on { Control::Resume } else { Control::Pause };
                (
                    "pause",
                    (!is_on).then(String::new),
                    None,
                    Command::Control { action, target: Target::capability("work") },
                )
            }
            1 if is_on => (
                SCOPE,
                Some(String::new()),
                None,
                Command::OpenScope(Box::new(Scope::new(SCOPE).member("child"))),
            ),
            1 => {
                self.model.sent_cancel(SCOPE, false);
                (SCOPE, None, None, Command::CloseScope { scope_id: SCOPE.into() })
            }
            2 if is_on => (
                "subscription",
                Some(String::new()),
                Some(0),
                Command::Subscribe { pattern: "news".into() },
            ),
            2 => ("subscription", None, Some(0), Command::Unsubscribe { pattern: "news".into() }),
            3 if is_on => (
                "token",
                Some(String::new()),
                None,
                Command::AddToken { hash: "ab".repeat(16), grant: Grant::agent("guest") },
            ),
            3 => ("token", None, None, Command::RevokeToken { id: "ab".repeat(8) }),
            _ => {
                let content = self.random.u8(..4).to_string().repeat(900);
                return self.call(
                    None,
                    Promised::Uploaded(content.clone()),
                    Command::PutPart { data: Data(content.into()) },
                );
            }
        };
        self.flip(switch, value, agent, command);
    }

    /// One call at a time for each switch, since a full disk lets some kinds overtake others.
    fn flip(
        &mut self,
        switch: &'static str,
        value: Option<String>,
        agent: Option<usize>,
        command: Command,
    ) {
        if !self.calls.iter().any(|(promised, _)| matches!(promised, Promised::Switched(pending, _) if *pending == switch)) {
            let number = self.model.switches.sent(switch, value);
            self.call(agent, Promised::Switched(switch, number), command);
        }
    }

    fn pass_time(&mut self) {
        if self.one_in(10) {
            let jump = self.random.i64(-30_000_000..30_000_000);
            // If the bus crashes before it can note the jump, that looks like time passing.
            self.model.age += Duration::from_micros(jump.max(0) as u64);
            self.rig.clock.move_wall(jump);
        }
        let most = if self.one_in(6) { 40_000 } else { 1_500 };
        let time = Duration::from_millis(self.random.u64(..most));
        self.model.age += time;
        if self.one_in(2) { self.rig.advance(time) } else { self.rig.clock.pass(time) }
    }

    fn call(&mut self, agent: Option<usize>, promised: Promised, command: Command) {
        let caller = agent.map_or(&self.admin, |agent| &self.agents[agent].caller);
        self.calls.push((promised, self.rig.submit(caller, command)));
    }

    /// Takes in all that the bus has said. Deliveries come first: they left no later than the answers.
    fn listen(&mut self) -> Checked {
        self.stepper.listen(&mut self.random)?;
        for worker in &mut self.agents {
            while let Ok(push) = worker.pushes.try_recv() {
                if let Push::Deliver { lease, parcel, .. } = push {
                    let message = parcel.open();
                    self.model.delivered(lease, &message)?;
                    worker.held.push((lease, message));
                }
            }
        }
        let mut uploads = Vec::new();
        for (promised, mut pending) in std::mem::take(&mut self.calls) {
            let Some(answer) = pending.try_take() else {
                self.calls.push((promised, pending));
                continue;
            };
            self.tally.confirmed +=
                u64::from(answer.is_ok() && !matches!(promised, Promised::Nothing));
            match (promised, answer) {
                (Promised::Stored, Ok(Reply::Receipt(receipt))) => {
                    self.model.stored(&receipt.id, receipt.seq)?
                }
                (Promised::Completed(id, result), Ok(_)) => self.model.completed(&id, &result)?,
                (Promised::Switched(switch, number), Ok(_)) => {
                    self.model.switches.confirmed(switch, number)
                }
                (Promised::Uploaded(content), Ok(Reply::Upload(token))) => {
                    uploads.push((content, token))
                }
                (_, Err(Error::DiskFull)) => self.tally.disk_full += 1,
                (_, Err(Error::OutcomeUnknown(cause) | Error::Stopped(cause))) => {
                    require!(
                        !matches!(*cause, Error::Corrupt(_)),
                        "the bus found damage that no fault made: {cause}"
                    );
                }
                (_, Err(error @ Error::Corrupt(_))) => {
                    return Err(format!("the bus found damage that no fault made: {error}"));
                }
                _ => {}
            }
        }
        for (content, token) in
            uploads.into_iter().filter(|_| self.rig.is_open()).collect::<Vec<_>>()
        {
            self.model.renewed.entry("artifact".into()).or_insert(self.model.age);
            self.flip(
                "artifact",
                Some(content),
                None,
                Command::PutArtifact { artifact: "notes".into(), parts: vec![token] },
            );
        }
        Ok(())
    }

    fn check(&mut self) -> Checked<Vec<Report>> {
        let shown = everything(&mut self.rig)?;
        self.model.check(&shown).map(|()| shown.reports)
    }

    /// What a crash tore must be gone from the disk. Left there, it could line up behind a later
    /// frame, and be taken for its successor.
    fn check_tail(&self) -> Checked {
        let is_clean = || {
            let segments = Arc::new(Segments::survey(Arc::new(self.rig.disk.clone()), 0)?.0);
            let mut walk = Recovery::new(&segments, None, 0)?;
            while walk.next_frame()?.is_some() {}
            walk.examine().map(|stop| matches!(stop, Stop::End))
        };
        require!(
            is_clean().map_err(|error| error.to_string())?,
            "recovery left unconfirmed bytes past the log's end"
        );
        Ok(())
    }

    /// A copy of the running bus opens, and keeps every promise that the bus has made.
    fn check_backup(&mut self) -> Checked {
        let mut copy = Rig::new(self.random.u64(..));
        (copy.settings, copy.clock) = (self.rig.settings.clone(), self.rig.clock.clone());
        let source: Arc<dyn Disk> = Arc::new(self.rig.disk.clone());
        copy_log(&source, Arc::new(copy.disk.clone()), &copy.settings)
            .map_err(|error| format!("the backup failed: {error}"))?;
        copy.cut_power();
        copy.open().map_err(|error| format!("the backup does not open: {error}"))?;
        self.model
            .clone()
            .check(&everything(&mut copy)?)
            .map_err(|problem| format!("in the backup, {problem}"))
    }

    /// Once the faults stop, all work ends, and the directory passes `verify`.
    fn finish(&mut self) -> Checked {
        self.flip(
            "pause",
            None,
            None,
            Command::Control { action: Control::Resume, target: Target::capability("work") },
        );
        for _ in 0..300 {
            while self.stepper.act(&mut self.rig)
                || self.agents.iter().any(|worker| !worker.held.is_empty())
            {
                self.answer(true);
                self.rig.settle();
                self.listen()?;
            }
            self.model.age += Duration::from_secs(4);
            self.rig.advance(Duration::from_secs(4));
            self.listen()?;
            let reports = self.check()?;
            if reports.iter().all(|report| matches!(report.state, State::Done | State::Cancelled)) {
                self.rig.close().map_err(|error| format!("the bus does not close: {error}"))?;
                return verified(&self.rig.disk, &self.rig.settings);
            }
            for parked in reports.iter().filter(|report| report.state == State::Parked) {
                self.stepper.signal(&mut self.rig, parked.message.id.clone());
            }
            for dead in
                reports.into_iter().filter(|report| report.state == State::Dead && !report.is_step)
            {
                // Its scope may have closed.
                let (is_scoped, id) = (dead.message.scope_id.is_some(), dead.message.id);
                if is_scoped {
                    self.model.sent_cancel(&id, false);
                }
                self.call(
                    None,
                    Promised::Nothing,
                    if is_scoped { Command::Discard { id } } else { Command::Redrive { id } },
                );
            }
        }
        let left = self
            .check()?
            .into_iter()
            .filter(|report| !matches!(report.state, State::Done | State::Cancelled));
        let left: Vec<_> = left.map(|report| (report.message.id, report.state)).collect();
        Err(format!("work is still unfinished 20 minutes after the last fault: {left:?}"))
    }
}

//! An agent in a simulated run that works in durable steps and parks for a signal, and what it has
//! been promised: no step that succeeded runs again, and no signal is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::mpsc;

use super::model::{Checked, require};
use super::rig::Rig;
use crate::broker::Push;
use crate::engine::PendingReply;
use crate::message::{
    Caller, Command, Error, Failure, Json, LeaseId, Location, Message, Registration, Reply, Step,
};

/// A task is this many steps, with the wait before the last.
const STEPS: u32 = 3;
const SIGNAL: &str = "go";

#[derive(Default)]
pub(super) struct Stepper {
    session: Option<(Arc<Caller>, mpsc::UnboundedReceiver<Push>)>,
    attempts: Vec<Attempt>,
    signals: Vec<(String, PendingReply)>,
    tasks: u64,
    /// The results that the bus has confirmed or shown, by step.
    results: BTreeMap<String, Json>,
    signalled: BTreeSet<String>,
}

struct Attempt {
    task: String,
    lease: LeaseId,
    step: u32,
    next: Next,
    answer: Option<PendingReply>,
}

enum Next {
    Begin,
    /// With no result, the step fails.
    End(LeaseId, Option<Json>),
    Wait,
    Complete,
}

/// Whether a message is one of its tasks, or a step of one.
pub(super) fn is_steppers(message: &Message) -> bool {
    message.parent_id.as_ref().unwrap_or(&message.id).starts_with('s')
}

impl Stepper {
    pub fn connect(&mut self, rig: &mut Rig, is_remote: bool) {
        let mut registration = Registration::new("stepper").capability("steps");
        // A remote agent keeps its leases and its running steps, and repeats the unanswered calls.
        if is_remote {
            registration.location = Location::Remote;
            registration.leases = self.attempts.iter().map(|attempt| attempt.lease).collect();
        }
        self.attempts.iter_mut().for_each(|attempt| attempt.answer = None);
        self.signals.clear();
        let session = self.session.insert(rig.session("default", "stepper"));
        rig.submit(&session.0, Command::Register(Box::new(registration)));
    }

    pub fn publish(&mut self, rig: &mut Rig) {
        self.tasks += 1;
        let message = Message::to("steps", Json::default()).with_id(format!("s{}", self.tasks));
        rig.submit(
            &Caller::admin().into(),
            Command::Publish { message: Box::new(message), lease: None },
        );
    }

    /// Signals a recent task, which may be waiting, not there yet, or over.
    pub fn signal_any(&mut self, rig: &mut Rig, random: &mut fastrand::Rng) {
        self.signal(rig, format!("s{}", self.tasks.saturating_sub(random.u64(..6))));
    }

    pub fn signal(&mut self, rig: &mut Rig, task: String) {
        let signal =
            Command::Signal { id: task.clone(), name: SIGNAL.into(), payload: Json::of(&task) };
        self.signals.push((task, rig.submit(&Caller::admin().into(), signal)));
    }

    /// Has each attempt make its next call. False if none had one to make.
    pub fn act(&mut self, rig: &mut Rig) -> bool {
        // It sends no heartbeats, so as a remote agent it is soon put out.
        if self.session.as_ref().is_some_and(|(_, pushes)| pushes.is_closed()) && rig.is_open() {
            self.attempts.clear();
            self.connect(rig, false);
        }
        let Some((caller, _)) = &self.session else { return false };
        let idle = self.attempts.iter_mut().filter(|attempt| attempt.answer.is_none());
        idle.map(|attempt| attempt.answer = Some(rig.submit(caller, attempt.command()))).count() > 0
    }

    pub fn listen(&mut self, random: &mut fastrand::Rng) -> Checked {
        while let Some(push) = self.session.as_mut().and_then(|(_, pushes)| pushes.try_recv().ok())
        {
            if let Push::Deliver { lease, parcel, .. } = push {
                self.attempts.push(Attempt {
                    task: parcel.open().id,
                    lease,
                    step: 0,
                    next: Next::Begin,
                    answer: None,
                });
            }
        }
        for mut attempt in std::mem::take(&mut self.attempts) {
            let goes_on = match attempt.answer.as_mut().and_then(PendingReply::try_take) {
                Some(answer) => self.hear(&mut attempt, answer, random)?,
                None => true,
            };
            self.attempts.extend(goes_on.then_some(attempt));
        }
        // Last, since a signal may have been confirmed in the same sync as a parking that came first.
        self.signals.retain_mut(|(task, answer)| {
            let answer = answer.try_take();
            self.signalled.extend(matches!(answer, Some(Ok(_))).then(|| task.clone()));
            answer.is_none()
        });
        Ok(())
    }

    /// Whether the attempt goes on.
    fn hear(
        &mut self,
        attempt: &mut Attempt,
        answer: Result<Reply, Error>,
        random: &mut fastrand::Rng,
    ) -> Checked<bool> {
        let (task, step) = (&attempt.task, attempt.step_id());
        attempt.answer = None;
        let result = match (&attempt.next, answer) {
            (
                _,
                Err(Error::OutcomeUnknown(_) | Error::Stopped(_) | Error::DiskFull | Error::Closed),
            ) => return Ok(true),
            (_, Err(Error::LeaseLost)) | (Next::Complete, Ok(_)) => return Ok(false),
            (Next::Wait, Err(Error::Parked)) => {
                require!(
                    !self.signalled.contains(task),
                    "{task} was parked after its signal was confirmed"
                );
                return Ok(false);
            }
            (Next::Wait, Ok(Reply::Result(payload))) => {
                require!(payload == Json::of(task), "{task} got the signal {payload}");
                attempt.next = Next::Begin;
                return Ok(true);
            }
            (Next::Begin, Ok(Reply::Step(Step { lease: Some(lease), .. }))) => {
                require!(
                    !self.results.contains_key(&step),
                    "step {step} runs again after it succeeded"
                );
                attempt.next =
                    Next::End(lease, (random.u8(..6) > 0).then(|| Json::of(&random.u32(..))));
                return Ok(true);
            }
            (Next::End(_, None), Ok(_)) => {
                attempt.next = Next::Begin;
                return Ok(true);
            }
            (Next::Begin, Ok(Reply::Step(Step { result: Some(result), .. }))) => result,
            (Next::End(_, Some(result)), Ok(_)) => result.clone(),
            (_, other) => return Err(format!("{step} was answered {other:?}")),
        };
        let first = self.results.entry(step.clone()).or_insert(result.clone());
        require!(*first == result, "step {step} had the result {first}, and then {result}");
        attempt.step += 1;
        attempt.next = match STEPS - attempt.step {
            0 => Next::Complete,
            1 => Next::Wait,
            _ => Next::Begin,
        };
        Ok(true)
    }
}

impl Attempt {
    fn step_id(&self) -> String {
        format!("{}.{}", self.task, self.step)
    }

    fn command(&self) -> Command {
        let lease = self.lease;
        match &self.next {
            Next::Begin => Command::Step {
                message: Box::new(
                    Message::tool_call("tool", Json::of(&self.step)).with_id(self.step_id()),
                ),
                lease,
            },
            Next::End(step, Some(result)) => Command::complete(*step, result.clone().into()),
            Next::End(step, None) => Command::fail(*step, Failure::new("oops")),
            Next::Wait => Command::WaitFor { lease, name: SIGNAL.into(), timeout_seconds: None },
            Next::Complete => Command::complete(lease, Json::default().into()),
        }
    }
}

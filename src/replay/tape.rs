//! Answers an agent's calls from the recording, and judges what it sent.

use std::collections::BTreeMap;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::cases::Case;
use super::diff::{Difference, Mask, Place, Rules, Side, compare};
use crate::bus::Interceptor;
use crate::corpus::Redactor;
use crate::message::{
    Attachment, Command, Error, Fault, Json, LeaseId, Message, Part, Receipt, Reply, Report,
    Result, Seq, Step,
};

pub(super) struct Tape {
    cases: BTreeMap<Seq, Case>,
    /// Each recorded artifact's pieces, by version.
    artifacts: HashMap<Option<String>, Vec<Part>>,
    /// For each reference, the version that the case delivered last had pinned.
    versions: Mutex<HashMap<String, Option<String>>>,
    rules: Rules,
    runs: Mutex<HashMap<LeaseId, Run>>,
}

/// One attempt at one case.
struct Run {
    /// The recorded calls, as they are compared.
    recorded: Vec<Json>,
    mask: Mask,
    is_used: Vec<bool>,
    /// The calls made so far.
    sent: Vec<Sent>,
}

struct Sent {
    id: String,
    call: Json,
    mask: Mask,
    /// The recorded call that it repeats.
    matched: Option<usize>,
}

/// What is compared of a message. Ids are left out: they differ from run to run.
fn comparable(message: &Message) -> Json {
    let parts = [
        ("type", Json::of(&message.kind)),
        ("target", Json::of(&message.target)),
        ("payload", message.payload.clone()),
    ];
    Redactor::default().redact(&Json::object(parts))
}

fn outcome_document(outcome: &Result<Json, Fault>) -> Json {
    Redactor::default().redact(&Json::object([match outcome {
        Ok(result) => ("result", result.clone()),
        Err(fault) => ("error", Json::of(fault)),
    }]))
}

fn sent_place(index: usize) -> Place {
    Place::default().member("sent").item(index)
}

fn not_recorded(why: String) -> Error {
    Error::Failed(Fault::new("not_recorded", why))
}

impl Run {
    fn new(case: &Case, rules: &Rules) -> Self {
        let recorded: Vec<Json> = case.calls.iter().map(|call| comparable(&call.message)).collect();
        let mask = rules.mask(|| Json::object([("sent", Json::of(&recorded))]));
        Self { is_used: vec![false; recorded.len()], recorded, mask, sent: Vec::new() }
    }

    fn recorded_side(&self, index: usize) -> Side<'_> {
        Side {
            value: self.recorded.get(index).cloned(),
            place: sent_place(index),
            mask: &self.mask,
        }
    }

    fn sent_side(&self, index: usize) -> Side<'_> {
        let sent = &self.sent[index];
        Side { value: Some(sent.call.clone()), place: sent_place(index), mask: &sent.mask }
    }

    fn has_same_addressee(&self, recorded: usize, sent: usize) -> bool {
        ["type", "target"]
            .into_iter()
            .all(|name| self.recorded[recorded].member(name) == self.sent[sent].call.member(name))
    }

    /// Notes a call, and finds the recorded one that it repeats, whatever their order.
    fn play(&mut self, message: &Message, rules: &Rules) -> Result<usize> {
        // On a real bus, a known id is the same call.
        if let Some(first) =
            self.sent.iter().find(|sent| sent.id == message.id).and_then(|sent| sent.matched)
        {
            return Ok(first);
        }
        let (call, index) = (comparable(message), self.sent.len());
        // Only its own place in the list bears on which of its parts are ignored.
        let alone = || {
            Json::object([(
                "sent",
                Json::of(&[vec![Json::default(); index], vec![call.clone()]].concat()),
            )])
        };
        self.sent.push(Sent {
            id: message.id.clone(),
            mask: rules.mask(alone),
            call: call.clone(),
            matched: None,
        });

        let unused = || (0..self.recorded.len()).filter(|at| !self.is_used[*at]);
        let is_equivalent = |at: &usize| {
            self.has_same_addressee(*at, index)
                && compare(&self.recorded_side(*at), &self.sent_side(index)).is_empty()
        };
        let found = unused().find(|at| self.recorded[*at] == call).or_else(|| {
            unused().filter(is_equivalent).min_by_key(|at| !self.recorded[*at].same_value(&call))
        });
        let Some(found) = found else {
            return Err(not_recorded(
                match (0..self.recorded.len()).filter(is_equivalent).count() {
                    0 => format!("the recording has no such call to {}", message.target),
                    count => format!(
                        "the {count} recorded answers to this call to {} are used up",
                        message.target
                    ),
                },
            ));
        };
        (self.is_used[found], self.sent[index].matched) = (true, Some(found));
        Ok(found)
    }

    /// Pairs each call that matched nothing with the nearest recorded one that is left, so that a
    /// changed argument is one difference and not a missing call and an added one.
    fn differences(mut self) -> Vec<Difference> {
        let (mut differences, nothing) = (Vec::new(), Mask::default());
        let absent = |index| Side { value: None, place: sent_place(index), mask: &nothing };
        let noted = |note| move |difference| Difference { note: Some(note), ..difference };
        let mut unmatched: Vec<usize> =
            (0..self.sent.len()).filter(|at| self.sent[*at].matched.is_none()).collect();
        let mut pairs = Vec::new();
        for &sent in &unmatched {
            let candidates = (0..self.recorded.len())
                .filter(|at| !self.is_used[*at] && self.has_same_addressee(*at, sent));
            pairs.extend(
                candidates
                    .map(|at| (compare(&self.recorded_side(at), &self.sent_side(sent)), at, sent)),
            );
        }
        pairs.sort_by_key(|(differences, ..)| differences.len());
        for (found, recorded, sent) in pairs {
            if !self.is_used[recorded] && unmatched.contains(&sent) {
                self.is_used[recorded] = true;
                unmatched.retain(|other| *other != sent);
                differences.extend(found);
            }
        }
        for sent in unmatched {
            let is_repeat =
                self.recorded.iter().any(|recorded| recorded.same_value(&self.sent[sent].call));
            let note = if is_repeat {
                "sent more often than recorded: its answers are used up"
            } else {
                "sent, but not recorded"
            };
            differences
                .extend(compare(&absent(sent), &self.sent_side(sent)).into_iter().map(noted(note)));
        }
        for recorded in (0..self.recorded.len()).filter(|at| !self.is_used[*at]) {
            differences.extend(
                compare(&self.recorded_side(recorded), &absent(recorded))
                    .into_iter()
                    .map(noted("recorded, but not sent")),
            );
        }
        differences
    }
}

impl Tape {
    pub fn new(cases: BTreeMap<Seq, Case>, parts: Vec<Part>, rules: Rules) -> Self {
        let mut artifacts: HashMap<_, Vec<Part>> = HashMap::default();
        parts.into_iter().for_each(|part| {
            artifacts.entry(part.artifact.version.clone()).or_default().push(part)
        });
        Self { cases, artifacts, versions: Mutex::default(), rules, runs: Mutex::default() }
    }

    fn read_artifact(&self, artifact: &Attachment, part: u64) -> Option<Part> {
        let version = artifact
            .version
            .clone()
            .or_else(|| self.versions.lock().get(&artifact.reference)?.clone());
        self.artifacts.get(&version)?.get(part as usize).cloned()
    }

    /// The recorded outcome of a call, if it had ended.
    fn play(&self, lease: LeaseId, message: &Message) -> Result<Option<Result<Json, Fault>>> {
        let case = self.cases.get(&lease.seq()).ok_or(Error::LeaseLost)?;
        let mut runs = self.runs.lock();
        let call = &case.calls[runs
            .entry(lease)
            .or_insert_with(|| Run::new(case, &self.rules))
            .play(message, &self.rules)?];
        Ok(call.result.clone().map(Ok).or(call.error.clone().map(Err)))
    }

    fn answer(&self, lease: LeaseId, message: &Message) -> Result<Json> {
        let outcome = self.play(lease, message)?;
        outcome
            .ok_or_else(|| not_recorded("the call was recorded before it had an outcome".into()))?
            .map_err(Error::Failed)
    }

    /// Compares how a case ended on the throwaway bus with its recording.
    pub fn judge(&self, report: &Report) -> Vec<Difference> {
        let case = &self.cases[&report.message.seq.unwrap_or_default()];
        let run =
            report.attempts.last().and_then(|attempt| self.runs.lock().remove(&attempt.lease));
        let mut differences = run.unwrap_or_else(|| Run::new(case, &self.rules)).differences();

        let unended = || Fault::new("unfinished", "the agent never ended the case");
        let outcome =
            report.result.clone().ok_or_else(|| report.error.clone().unwrap_or_else(unended));
        let documents = [&case.outcome, &outcome].map(outcome_document);
        let masks = documents.each_ref().map(|document| self.rules.mask(|| document.clone()));
        let side = |at: usize| Side {
            value: Some(documents[at].clone()),
            place: Place::default(),
            mask: &masks[at],
        };
        differences.extend(compare(&side(0), &side(1)));
        differences
    }
}

impl Interceptor for Tape {
    fn deliver(&self, message: &mut Message) {
        if let Some(case) = message.seq.and_then(|seq| self.cases.get(&seq)) {
            *message = Message { context_ref: message.context_ref.take(), ..case.message.clone() };
            self.versions.lock().extend(
                message.attachments.iter().map(|it| (it.reference.clone(), it.version.clone())),
            );
        }
    }

    fn intercept(&self, command: &mut Command) -> Option<Result<Reply>> {
        match command {
            Command::Request { message, lease: Some(lease), .. } => {
                Some(self.answer(*lease, message).map(Reply::Result))
            }
            Command::Step { message, lease } => Some(self.answer(*lease, message).map(|result| {
                Reply::Step(Step { id: message.id.clone(), lease: None, result: Some(result) })
            })),
            Command::WaitFor { lease, name, .. } => Some(
                self.answer(*lease, &Message::signal(name).with_id(&**name)).map(Reply::Result),
            ),
            // Nothing waits on a message that is only sent, so one that is not recorded is merely noted.
            Command::Publish { message, lease: Some(lease) } => {
                let _ = self.play(*lease, message);
                let receipt = Receipt {
                    id: message.id.clone(),
                    seq: Seq::default(),
                    duplicate: false,
                    state: None,
                    result: None,
                };
                Some(Ok(Reply::Receipt(receipt)))
            }
            // Cases must not see each other, so no context changes and nothing is sent for real.
            Command::Complete { lease, send, context, .. } => {
                send.drain(..).for_each(|message| drop(self.play(*lease, &message)));
                *context = None;
                None
            }
            Command::Fail { retry, unavailable, .. } => {
                (*retry, *unavailable) = (Some(false), None);
                None
            }
            // What the recording lacks, the agent may have just written.
            Command::ReadArtifact { artifact, part } => {
                self.read_artifact(artifact, *part).map(|part| Ok(Reply::Part(Box::new(part))))
            }
            Command::PutArtifact { artifact, .. } => {
                artifact.scope_id = None;
                None
            }
            // With nothing sent for real, these could change nothing that is compared.
            Command::OpenScope(_)
            | Command::JoinScope { .. }
            | Command::LeaveScope { .. }
            | Command::RestrictContext { .. }
            | Command::Backoff { .. } => Some(Ok(Reply::Done)),
            Command::CloseScope { .. } => Some(Ok(Reply::Number(0))),
            Command::Register(_)
            | Command::PutPart { .. }
            | Command::DeleteArtifact { .. }
            | Command::Subscribe { .. }
            | Command::Unsubscribe { .. }
            | Command::Agents { .. }
            | Command::Scopes {}
            | Command::Settings {}
            | Command::Stream { .. }
            | Command::Heartbeat { .. }
            | Command::Drained {}
            | Command::Leave { .. }
            | Command::Ack { .. }
            | Command::Extend { .. }
            | Command::Context { .. }
            | Command::ReadContext { .. } => None,
            _ => Some(Err(not_recorded(
                "a replay answers only calls that are made under a lease".into(),
            ))),
        }
    }
}

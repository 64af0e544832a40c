//! Plays cases through the throwaway bus, and answers the agents' calls in its place.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::diff::Difference;
use super::judge;
use super::shelf::Case;
use super::take::{NOT_RECORDED, Outcome, Source, Take};
use crate::bus::{Bus, Interceptor};
use crate::engine::PendingReply;
use crate::message::{
    Attachment, Command, ContextRef, Error, Fault, Json, LeaseId, Message, Receipt, Reply, Result,
    Seq, Step, Target,
};

/// A live step's lease is its case's, with this added to the index of its call.
const FIRST_STEP: u32 = 1 << 30;
/// The bus times each attempt, so the wait for one needs no end of its own.
const NO_TIMEOUT_SECONDS: f64 = 1e8;

#[derive(Clone)]
pub(super) struct Tape(Arc<Deck>);

pub(super) struct Options {
    pub answers_nearest: bool,
    pub judge: Option<String>,
    pub live_bus: Option<Bus>,
    pub timeout: Duration,
}

struct Deck {
    /// With no interceptor.
    bus: Bus,
    options: Options,
    last_id: AtomicU64,
    by_id: Mutex<HashMap<String, Shared>>,
    by_seq: Mutex<HashMap<Seq, Shared>>,
}

type Shared = Arc<Mutex<Playing>>;

struct Playing {
    take: Take,
    /// What the agent is given.
    message: Message,
    seq: Seq,
    started: Instant,
    result: Json,
    /// The other agents' cases that its calls have led to.
    led_to: Vec<JoinHandle<Result<Vec<Played>>>>,
    /// What went wrong with the replay itself while a call was answered.
    trouble: Option<Error>,
}

/// One run of a case, judged.
pub(super) struct Played {
    pub take: Take,
    pub outcome: Outcome,
    pub differences: Vec<Difference>,
    pub duration: Duration,
}

/// What a call asks for.
#[derive(Clone, Copy, PartialEq)]
enum Wish {
    Nothing,
    Outcome,
    Step,
    Signal,
}

fn not_recorded(why: &str) -> Error {
    Error::Failed(Fault::new(NOT_RECORDED, why))
}

impl Tape {
    pub fn new(bus: Bus, options: Options) -> Self {
        let (last_id, by_id, by_seq) = Default::default();
        Self(Arc::new(Deck { bus, options, last_id, by_id, by_seq }))
    }

    /// Runs a case, and gives it with those that it led to.
    pub fn play(&self, case: Arc<Case>) -> BoxFuture<'static, Result<Vec<Played>>> {
        let message = case.exchange.message.clone();
        self.clone().play_as(case, message, drop).boxed()
    }

    /// The bus carries only a stand-in, so none of the recorded routing, scopes, deadlines or
    /// references has to hold there.
    async fn play_as(
        self,
        case: Arc<Case>,
        message: Message,
        report: impl FnOnce(Outcome),
    ) -> Result<Vec<Played>> {
        let (id, target) =
            (self.0.last_id.fetch_add(1, Relaxed).to_string(), Target::agent(case.agent()));
        let (result, led_to, trouble, seq) = Default::default();
        let playing = Arc::new(Mutex::new(Playing {
            take: Take::new(case.clone()),
            message,
            seq,
            started: Instant::now(),
            result,
            led_to,
            trouble,
        }));
        self.0.by_id.lock().insert(id.clone(), playing.clone());
        let message = Box::new(Message::new(target, Json::default()).with_id(&id));
        let ended = self
            .0
            .bus
            .call(Command::Request {
                message,
                lease: None,
                timeout_seconds: Some(NO_TIMEOUT_SECONDS),
            })
            .await;
        self.0.by_id.lock().remove(&id);

        let (outcome, duration, led_to) = {
            let mut playing = playing.lock();
            self.0.by_seq.lock().remove(&playing.seq);
            playing.trouble.take().map_or(Ok(()), Err)?;
            let outcome = match ended {
                Ok(_) => Ok(playing.result.clone()),
                Err(Error::Failed(fault)) => Err(fault),
                Err(error) => return Err(error),
            };
            (outcome, playing.started.elapsed(), std::mem::take(&mut playing.led_to))
        };
        report(outcome.clone());
        let mut others = Vec::new();
        for other in led_to {
            others.extend(other.await.unwrap_or(Err(Error::Closed))?);
        }
        let differences = self.judged(&playing, |take| take.judge(&outcome)).await?;
        let take = std::mem::replace(&mut playing.lock().take, Take::new(case));
        Ok([Played { take, outcome, differences, duration }].into_iter().chain(others).collect())
    }

    /// Makes a comparison, and makes it again for as long as it has questions for the judge.
    async fn judged<T>(&self, playing: &Shared, compare: impl Fn(&mut Take) -> T) -> Result<T> {
        loop {
            let (question, case) = {
                let take = &mut playing.lock().take;
                let found = compare(take);
                let Some(question) = std::mem::take(&mut take.judgements.wanted).into_iter().next()
                else {
                    return Ok(found);
                };
                (question, Json::of(&take.case.exchange.message))
            };
            let Options { judge, timeout, .. } = &self.0.options;
            let objection = judge::ask(
                judge.as_deref().expect("judged paths have a judge"),
                &case,
                &question,
                *timeout,
            )
            .await?;
            playing.lock().take.judgements.given.push((question, objection));
        }
    }

    fn playing(&self, lease: LeaseId) -> Result<Shared> {
        self.0.by_seq.lock().get(&lease.seq).cloned().ok_or(Error::LeaseLost)
    }

    /// Notes a call in the order that it was made, and answers it at once unless that takes waiting.
    fn call(&self, lease: LeaseId, message: &Message, wish: Wish) -> Result<PendingReply> {
        let playing = self.playing(lease)?;
        let within = lease.delivery.checked_sub(FIRST_STEP).map(|step| step as usize);
        let noted =
            playing.lock().take.note(message, matches!(wish, Wish::Step | Wish::Signal), within);
        let (tape, id) = (self.clone(), message.id.clone());
        let mut answer = async move {
            let (Ok(sent) | Err(sent)) = noted;
            let outcome = tape
                .answer(&playing, sent, wish)
                .await
                .inspect_err(|trouble| playing.lock().trouble = Some(trouble.clone()))?;
            Ok(match (wish, outcome) {
                (Wish::Nothing, _) => Reply::Receipt(Receipt {
                    id,
                    seq: Seq::default(),
                    duplicate: noted.is_err(),
                    state: None,
                    result: None,
                }),
                (_, Some(Err(fault))) => return Err(Error::Failed(fault)),
                (Wish::Step, outcome) => {
                    let lease = outcome
                        .is_none()
                        .then_some(LeaseId { seq: lease.seq, delivery: FIRST_STEP + sent as u32 });
                    Reply::Step(Step { id, lease, result: outcome.and_then(Result::ok) })
                }
                (_, outcome) => Reply::Result(outcome.and_then(Result::ok).unwrap_or_default()),
            })
        }
        .boxed();
        Ok((&mut answer)
            .now_or_never()
            .map_or_else(|| PendingReply::spawn(answer), PendingReply::from))
    }

    /// `None` for a step that is to run, and for a message that wants no answer and has none.
    async fn answer(&self, playing: &Shared, sent: usize, wish: Wish) -> Result<Option<Outcome>> {
        let (case, call) = {
            let take = &playing.lock().take;
            let Some(known) = take.sent.get(sent) else {
                return Ok(Some(Err(Fault::from(&Error::LeaseLost))));
            };
            match known.exchange.outcome() {
                Some(Err(_)) if known.source == Source::Live => {}
                None if known.recorded.is_none() => {}
                outcome => return Ok(outcome),
            }
            (take.case.clone(), known.exchange.message.clone())
        };
        let policy = &case.shelf.policy;
        let (source, outcome) = if let Some(stub) = policy.stub(&call) {
            (Source::Stub, Some(Ok(stub.clone())))
        } else if policy.is_live(&call) && wish != Wish::Signal {
            (Source::Live, self.send_live(call, wish).await?)
        } else {
            self.answer_from_tape(playing, sent, call, wish).await?
        };
        if let Some(sent) = playing.lock().take.sent.get_mut(sent) {
            sent.source = source;
            sent.exchange.set_outcome(outcome.clone());
        }
        Ok(outcome)
    }

    async fn answer_from_tape(
        &self,
        playing: &Shared,
        sent: usize,
        call: Message,
        wish: Wish,
    ) -> Result<(Source, Option<Outcome>)> {
        let case = playing.lock().take.case.clone();
        let look_up = |take: &mut Take| -> Result<Option<(Source, Option<Outcome>)>> {
            if let Some(recorded) = take.find(sent) {
                take.judgements.wanted.clear();
                return Ok(Some((Source::Tape, take.pair(sent, recorded, Source::Tape))));
            }
            if case.shelf.policy.is_read_only(&call)
                && let Some(outcome) = take.look_back(sent)?
            {
                return Ok(Some((Source::Earlier, Some(outcome))));
            }
            // Another replayed agent needs no recorded answer: it gives its own.
            let nearest = take.nearest(sent).filter(|(recorded, _)| {
                self.0.options.answers_nearest || case.calls[*recorded].is_case
            });
            let nearest = nearest.filter(|_| take.judgements.wanted.is_empty());
            Ok(nearest
                .map(|(recorded, _)| (Source::Nearest, take.pair(sent, recorded, Source::Nearest))))
        };
        let found = self
            .judged(playing, |take| if sent < take.sent.len() { look_up(take) } else { Ok(None) })
            .await??;
        let (led_to, outcome) = {
            let playing = &mut *playing.lock();
            let recorded = playing
                .take
                .sent
                .get(sent)
                .and_then(|sent| sent.recorded)
                .map(|at| &case.calls[at]);
            let Some((source, outcome)) = found else {
                let is_missed = wish != Wish::Nothing && sent < playing.take.sent.len();
                return Ok(if is_missed {
                    (Source::Missed, Some(Err(playing.take.miss(sent))))
                } else {
                    (Source::Unawaited, None)
                });
            };
            let Some(other) = recorded.filter(|recorded| recorded.is_case) else {
                let unended = || {
                    Err(Fault::new(NOT_RECORDED, "the call was recorded before it had an outcome"))
                };
                return Ok((source, outcome.or_else(|| (wish != Wish::Nothing).then(unended))));
            };
            let (report, outcome) = tokio::sync::oneshot::channel();
            let message = Message { payload: call.payload, ..other.exchange.message.clone() };
            playing.led_to.push(self.lead_to(case.shelf.case(other.line)?, message, report));
            (source, outcome)
        };
        Ok((
            led_to,
            if wish == Wish::Nothing {
                None
            } else {
                Some(outcome.await.map_err(|_| Error::Closed)?)
            },
        ))
    }

    fn lead_to(
        &self,
        case: Arc<Case>,
        message: Message,
        report: tokio::sync::oneshot::Sender<Outcome>,
    ) -> JoinHandle<Result<Vec<Played>>> {
        tokio::spawn(
            self.clone().play_as(case, message, |outcome| drop(report.send(outcome))).boxed(),
        )
    }

    /// It goes as a new message, since its parent, scope and conversation are not on that bus.
    async fn send_live(&self, call: Message, wish: Wish) -> Result<Option<Outcome>> {
        if wish == Wish::Step {
            return Ok(None);
        }
        let bus = self.0.options.live_bus.as_ref().ok_or_else(|| {
            Error::Invalid(format!(
                "{} is live and another agent's to answer, so name the bus that it is on",
                call.target
            ))
        })?;
        let message = Message {
            read_only: call.read_only,
            ..Message::new(call.target, call.payload)
                .with_kind(call.kind)
                .with_tag("replay", "live")
        };
        if wish == Wish::Nothing {
            return bus.publish(message).await.map(|_| None);
        }
        let request = Command::Request {
            message: Box::new(message),
            lease: None,
            timeout_seconds: Some(self.0.options.timeout.as_secs_f64()),
        };
        match bus.call(request).await {
            Ok(reply) => Ok(Some(Ok(Json::of(&reply)))),
            Err(error @ (Error::Failed(_) | Error::Timeout(_))) => {
                Ok(Some(Err(Fault::from(&error))))
            }
            Err(error) => Err(error),
        }
    }

    fn end_step(&self, lease: LeaseId, outcome: Outcome) -> Result<Reply> {
        let playing = self.playing(lease)?;
        let take = &mut playing.lock().take;
        take.sent
            .get_mut((lease.delivery - FIRST_STEP) as usize)
            .ok_or(Error::LeaseLost)?
            .exchange
            .set_outcome(Some(outcome));
        Ok(Reply::Done)
    }

    /// Cases must not see each other, so no context changes and nothing is sent for real.
    fn complete(&self, lease: LeaseId, result: Json, send: Vec<Message>) -> Result<()> {
        self.playing(lease)?.lock().result = result;
        send.iter().try_for_each(|message| self.call(lease, message, Wish::Nothing).map(drop))
    }

    /// The cases in play, for calls that name no lease.
    fn cases(&self) -> Vec<Arc<Case>> {
        let playing: Vec<Shared> = self.0.by_seq.lock().values().cloned().collect();
        playing.iter().map(|playing| playing.lock().take.case.clone()).collect()
    }

    /// With no version, it is the one that a case in play pinned.
    fn read_context(&self, wanted: ContextRef) -> Result<Reply> {
        let cases = self.cases();
        let pinned = cases.iter().find_map(|case| {
            Some((
                case,
                case.exchange
                    .message
                    .context_ref
                    .as_ref()
                    .filter(|own| own.conversation_id == wanted.conversation_id)?,
            ))
        });
        let case = pinned.map(|(case, _)| case).or(cases.first()).ok_or(Error::LeaseLost)?;
        let snapshot_version =
            wanted.snapshot_version.or(pinned.and_then(|(_, own)| own.snapshot_version));
        Ok(Reply::Context(Some(case.shelf.context(&ContextRef { snapshot_version, ..wanted })?)))
    }

    /// What the recording lacks, the agent may have just written.
    fn read_artifact(&self, wanted: &Attachment, part: u64) -> Option<Result<Reply>> {
        self.cases().iter().find_map(|case| {
            let message = &case.exchange.message;
            let called = case.calls.iter().flat_map(|call| &call.exchange.result);
            let results = called.chain(message.outcomes.iter().flat_map(|it| &it.result));
            let mut given =
                message.attachments.iter().cloned().chain(results.flat_map(Attachment::within));
            let version = wanted
                .version
                .clone()
                .or_else(|| given.find(|own| own.reference == wanted.reference)?.version);
            Some(
                case.shelf
                    .artifact(&Attachment { version, ..wanted.clone() }, part)
                    .transpose()?
                    .map(|part| Reply::Part(Box::new(part))),
            )
        })
    }
}

impl Interceptor for Tape {
    fn deliver(&self, message: &mut Message) {
        let Some(shared) = self.0.by_id.lock().get(&message.id).cloned() else { return };
        let (seq, mut playing) = (message.seq.unwrap_or_default(), shared.lock());
        // Its process may have died for another case's fault.
        if playing.seq == seq {
            playing.take = Take::new(playing.take.case.clone());
            playing.led_to.drain(..).for_each(|other| other.abort());
        }
        (playing.seq, playing.started, *message) = (seq, Instant::now(), playing.message.clone());
        drop(playing);
        self.0.by_seq.lock().insert(seq, shared);
    }

    fn intercept(&self, command: &mut Command) -> Option<PendingReply> {
        let is_step = |lease: &LeaseId| lease.delivery >= FIRST_STEP;
        let called =
            |call: Result<PendingReply>| Some(call.unwrap_or_else(|error| Err(error).into()));
        let answer = match command {
            Command::Publish { message, lease: Some(lease) } => {
                return called(self.call(*lease, message, Wish::Nothing));
            }
            Command::Request { message, lease: Some(lease), .. } => {
                return called(self.call(*lease, message, Wish::Outcome));
            }
            Command::Step { message, lease } => {
                return called(self.call(*lease, message, Wish::Step));
            }
            Command::WaitFor { lease, name, .. } => {
                return called(self.call(
                    *lease,
                    &Message::signal(name).with_id(format!("signal {name}")),
                    Wish::Signal,
                ));
            }
            Command::Complete { lease, result, .. } if is_step(lease) => {
                self.end_step(*lease, Ok(result.clone()))
            }
            Command::Fail { lease, error, .. } if is_step(lease) => {
                self.end_step(*lease, Err(Fault::new("failed", &*error)))
            }
            Command::Abandon { lease } if is_step(lease) => {
                self.end_step(*lease, Err(Fault::new("cut_off", "the step was abandoned")))
            }
            Command::Extend { lease, .. } if is_step(lease) => Ok(Reply::Done),
            Command::Complete { lease, result, send, context } => {
                *context = None;
                Err(self.complete(*lease, std::mem::take(result), std::mem::take(send)).err()?)
            }
            Command::Fail { retry, unavailable, .. } => {
                (*retry, *unavailable) = (Some(false), None);
                return None;
            }
            Command::Context { lease } => self.playing(*lease).and_then(|playing| {
                let case = playing.lock().take.case.clone();
                case.exchange
                    .message
                    .context_ref
                    .as_ref()
                    .map(|pinned| case.shelf.context(pinned))
                    .transpose()
                    .map(Reply::Context)
            }),
            Command::ReadContext { conversation_id, snapshot_version } => {
                self.read_context(ContextRef {
                    conversation_id: conversation_id.clone(),
                    snapshot_version: *snapshot_version,
                })
            }
            Command::ReadArtifact { artifact, part } => self.read_artifact(artifact, *part)?,
            Command::PutArtifact { artifact, .. } => {
                artifact.scope_id = None;
                return None;
            }
            // With nothing sent for real, these could change nothing that is compared.
            Command::OpenScope(_)
            | Command::JoinScope { .. }
            | Command::LeaveScope { .. }
            | Command::RestrictContext { .. }
            | Command::Backoff { .. }
            | Command::Stream { .. }
            | Command::Ack { .. } => Ok(Reply::Done),
            Command::CloseScope { .. } => Ok(Reply::Number(0)),
            Command::WriteContext(write) => {
                Ok(Reply::Number(write.expected_version.saturating_add(1)))
            }
            Command::Register(_)
            | Command::PutPart { .. }
            | Command::DeleteArtifact { .. }
            | Command::Subscribe { .. }
            | Command::Unsubscribe { .. }
            | Command::Agents { .. }
            | Command::Scopes {}
            | Command::Settings {}
            | Command::Heartbeat { .. }
            | Command::Leave { .. }
            | Command::Extend { .. } => return None,
            _ => Err(not_recorded("a replay answers only calls that are made under a lease")),
        };
        Some(answer.into())
    }
}

//! All rules of delivery, as a state machine: commands and time go in, events and effects come out.
//!
//! The broker touches no file, runtime or clock, and its randomness is seeded, so the same input
//! always gives the same output. Its durable state is the [`Ledger`], which only events change.
//! All else here is derived from the ledger, or describes agents that are connected now.
//!
//! A command that is refused has changed nothing: each checks all that it needs before its first
//! event. A failure of storage may strike at any point, and stops the bus.

mod access;
mod agents;
mod artifacts;
mod cancel;
mod complete;
mod contexts;
mod control;
mod dead;
mod deadlock;
mod deferred;
mod dispatch;
mod divergence;
mod fanout;
mod feed;
mod heartbeats;
mod isolation;
mod leases;
mod ledger;
mod notices;
mod outage;
mod overload;
mod problems;
mod publish;
mod queries;
mod queue;
mod records;
mod restart;
mod retention;
mod retry;
mod router;
mod scopes;
mod search;
mod signals;
mod status;
mod steps;
mod sticky;
mod streams;
mod tape;
mod timers;
mod tokens;
mod topics;
mod waits;

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::sync::Arc;

use foldhash::HashMap;

pub(crate) use ledger::Ledger;
pub(crate) use retention::{Horizon, Origin};
pub(crate) use tape::{Answer, Archive, Effect, Framed, Push, Reading, Tape, Ticket, Turn, Walk};

use self::agents::Agents;
use self::artifacts::Chunks;
use self::cancel::Sweep;
use self::control::Holds;
use self::deferred::Deferred;
use self::fanout::Spreading;
use self::isolation::{Isolation, Process};
use self::leases::Lease;
use self::queue::Lookups;
use self::records::Records;
use self::router::{Backlog, Router};
use self::sticky::Sticky;
use self::streams::Streams;
use self::timers::Timers;
use self::topics::Topics;
use self::waits::Waits;
use crate::message::{
    Caller, Command, Error, Failure, Filter, Paging, Reply, Result, Seq, Settings, seconds,
};
use crate::stored::{Event, Fact, FactKey, Parcels};

pub(crate) struct Broker {
    settings: Arc<Settings>,
    ledger: Ledger,
    lookups: Lookups,
    router: Router,
    agents: Agents,
    leases: HashMap<Seq, Lease>,
    isolations: BTreeMap<Process, Isolation>,
    timers: Timers,
    waits: Waits,
    deferred: Deferred,
    streams: Streams,
    records: Records,
    sweeps: VecDeque<Sweep>,
    spreading: VecDeque<Spreading>,
    backlog: Backlog,
    holds: Holds,
    sticky: Sticky,
    topics: Topics,
    chunks: Chunks,
    random: fastrand::Rng,
    parcels: Parcels,
}

impl Broker {
    /// [`Broker::resume`] must come before any command.
    pub fn new(ledger: Ledger, settings: Arc<Settings>, seed: u64) -> Self {
        Self {
            settings,
            ledger,
            lookups: Lookups::default(),
            router: Router::default(),
            agents: Agents::default(),
            leases: HashMap::default(),
            isolations: BTreeMap::new(),
            timers: Timers::default(),
            waits: Waits::default(),
            deferred: Deferred::default(),
            streams: Streams::default(),
            records: Records::default(),
            sweeps: VecDeque::new(),
            spreading: VecDeque::new(),
            backlog: Backlog::default(),
            holds: Holds::default(),
            sticky: Sticky::default(),
            topics: Topics::default(),
            chunks: Chunks::default(),
            random: fastrand::Rng::with_seed(seed),
            parcels: Parcels::default(),
        }
    }

    pub fn ledger(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    /// Decides one command. `ticket` names its caller in a later [`Effect::Reply`].
    pub fn handle(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        ticket: Ticket,
        command: &mut Command,
    ) -> Result<Answer> {
        self.require_valid_token(caller)?;
        if self.defer(turn, caller, ticket, command)? {
            return Ok(Answer::Later);
        }
        let done = |()| Answer::Now(Reply::Done);
        match command {
            Command::Publish { message, lease } => {
                Ok(Answer::Now(Reply::Receipt(self.publish(turn, caller, message, *lease, false)?)))
            }
            Command::PublishAll { messages } => {
                Ok(Answer::Now(Reply::Published(self.publish_all(turn, caller, messages)?)))
            }
            Command::Request { message, lease, timeout_seconds } => {
                self.request(turn, caller, ticket, message, *lease, *timeout_seconds)
            }
            Command::Outcome { id, timeout_seconds } => {
                self.outcome(turn, caller, ticket, id, *timeout_seconds)
            }
            Command::Step { message, lease } => self.begin_step(turn, caller, message, *lease),
            Command::Abandon { lease } => self.abandon_step(turn, caller, *lease).map(done),
            Command::WaitFor { lease, name, timeout_seconds } => {
                self.wait_for_signal(turn, caller, *lease, name, *timeout_seconds)
            }
            Command::Signal { id, name, payload } => {
                self.signal(turn, caller, id, name, payload).map(done)
            }
            Command::Stream { lease, text } => {
                self.stream(turn, caller, *lease, take(text)).map(done)
            }
            Command::Watch { id, after } => self.watch(turn, caller, ticket, id, *after),
            Command::Register(registration) => {
                self.register(turn, caller, take(registration)).map(done)
            }
            Command::Heartbeat { state } => self.heartbeat(turn, caller, state.take()).map(done),
            Command::Backoff { seconds } => self.rest(turn, caller, *seconds).map(done),
            Command::Subscribe { pattern } => self.subscribe(turn, caller, pattern).map(done),
            Command::Unsubscribe { pattern } => self.unsubscribe(turn, caller, pattern).map(done),
            Command::Agents { offering } => {
                Ok(Answer::Now(self.discover(turn, caller, offering.as_ref())))
            }
            Command::Drained {} => self.drained(caller, ticket),
            Command::Leave { crash } => self.leave(turn, caller, crash.take()).map(done),
            Command::Ack { lease, stage } => self.ack(turn, caller, *lease, *stage).map(done),
            Command::Extend { lease, seconds, progress } => {
                self.extend(turn, caller, *lease, *seconds, progress.take()).map(done)
            }
            Command::Complete { lease, result, send, context } => {
                self.complete(turn, caller, *lease, result, send, context.as_ref())
            }
            Command::Fail { lease, error, retry, unavailable, retry_after_seconds, state } => {
                let wait = retry_after_seconds.filter(|wait| *wait != 0.0);
                let failure = Failure {
                    error: take(error),
                    retry: retry.unwrap_or(true),
                    unavailable: unavailable.unwrap_or(false),
                    retry_after: wait
                        .map(|wait| seconds("retry_after_seconds", wait))
                        .transpose()?,
                    state: state.take(),
                    is_after_effect: false,
                };
                self.fail(turn, caller, *lease, failure).map(done)
            }
            Command::Context { lease } => self.pinned_context(turn, caller, *lease),
            Command::ReadContext { conversation_id, snapshot_version } => {
                self.read_context(turn, caller, take(conversation_id), *snapshot_version)
            }
            Command::WriteContext(write) => {
                Ok(Answer::Now(Reply::Number(self.write_context(turn, caller, write)?)))
            }
            Command::RestrictContext { conversation_id, access_scope } => {
                self.restrict_context(turn, caller, conversation_id, access_scope).map(done)
            }
            Command::OpenScope(scope) => self.open_scope(turn, caller, scope).map(done),
            Command::JoinScope { scope_id, agent_id } => {
                self.join_scope(turn, caller, scope_id, agent_id.as_deref()).map(done)
            }
            Command::LeaveScope { scope_id, agent_id } => {
                self.leave_scope(turn, caller, scope_id, agent_id.as_deref()).map(done)
            }
            Command::CloseScope { scope_id } => self.close_scope(turn, caller, ticket, scope_id),
            Command::Scopes {} => Ok(Answer::Now(self.list_scopes(caller))),
            Command::ScopeMessages { scope_id, after } => {
                self.scope_messages(turn, caller, scope_id, *after)
            }
            Command::PutPart { data } => {
                Ok(Answer::Now(Reply::Upload(self.put_part(turn, caller, &data.0)?)))
            }
            Command::PutArtifact { artifact, parts } => Ok(Answer::Now(Reply::Attachment(
                self.put_artifact(turn, caller, artifact, parts)?,
            ))),
            Command::ReadArtifact { artifact, part } => {
                self.read_artifact(turn, caller, artifact.clone(), *part)
            }
            Command::DeleteArtifact { name } => self.delete_artifact(turn, caller, name).map(done),
            Command::Control { action, target } => {
                self.control(turn, caller, ticket, *action, target)
            }
            Command::Show { id } => self.show(turn, caller, id),
            Command::List { select, after } => {
                let filter = Filter::from(*select);
                self.list(
                    turn,
                    caller,
                    filter,
                    Paging { cursor: Some(*after), ..Paging::default() },
                )
            }
            Command::Find { filter, page } => self.list(turn, caller, take(filter), *page),
            Command::Count { filter, cursor } => self.count(turn, caller, take(filter), *cursor),
            Command::Trace { id } => self.trace(turn, caller, id),
            Command::Stats {} => caller
                .require_admin()
                .map(|()| Answer::Now(Reply::Stats(self.records.stats(&caller.namespace)))),
            Command::Status {} => {
                Ok(Answer::Now(Reply::Status(Box::new(self.status(turn, caller)?))))
            }
            Command::Cancel { id } => self.cancel(turn, caller, ticket, id),
            Command::CancelTrace { trace_id } => self.cancel_trace(turn, caller, ticket, trace_id),
            Command::DeadLetter { id } => self.dead_letter(turn, caller, id),
            Command::Redrive { id } => self.redrive(turn, caller, id).map(done),
            Command::Discard { id } => self.discard(turn, caller, id).map(done),
            Command::Forget { ids, conversation_id, keep } => {
                self.forget(turn, caller, ids, conversation_id.as_deref(), keep)
            }
            Command::Detach {} => {
                self.detach(turn, caller);
                Ok(done(()))
            }
            Command::Events { after } => self.events(turn, caller, *after),
            Command::Settings {} => {
                Ok(Answer::Now(Reply::Settings(Box::new(Settings::clone(&self.settings)))))
            }
            Command::AddToken { hash, grant } => Ok(Answer::Now(Reply::Token(Box::new(
                self.add_token(turn, caller, hash, take(grant))?,
            )))),
            Command::Authenticate { hash } => {
                Ok(Answer::Now(Reply::Token(Box::new(self.authenticate(caller, hash)?))))
            }
            Command::Tokens {} => Ok(Answer::Now(Reply::Tokens(
                self.tokens(caller)?.into_iter().map(|(_, token)| token).collect(),
            ))),
            Command::RevokeToken { id } => self.revoke_token(turn, caller, id).map(done),
            Command::Verify {} | Command::Backup { .. } => {
                Err(Error::Invalid("this bus has no directory to read".into()))
            }
            Command::Purge {} => caller.require_admin().map(|()| Answer::Purge),
        }
    }

    /// Does one bounded piece of the work that no command waits on. False if there was none.
    ///
    /// Cancellations and deadlines come first, so that nothing they rule out is delivered.
    pub fn step(&mut self, turn: &mut Turn) -> Result<bool> {
        Ok(self.sweep(turn)?
            || self.retry_deferred(turn)?
            || self.fire_timer(turn)?
            || self.spread(turn)?
            || self.dispatch_isolated(turn)?
            || self.dispatch(turn)?
            || self.dispatch_through_drains(turn)?)
    }

    /// Records an event and applies it, just as recovery will.
    pub fn emit(&mut self, turn: &mut Turn, event: Event) {
        let body_address = turn.tape.record(&event);
        self.ledger.apply(event.located(body_address), turn.now.time, body_address, turn.tape);
    }

    /// Records a fact, unless it is already so.
    fn note(&mut self, turn: &mut Turn, fact: Fact) {
        if self.ledger.fact(&fact.key()) != Some(&fact) {
            self.emit(turn, Event::Noted(fact));
        }
    }

    fn retract(&mut self, turn: &mut Turn, key: FactKey) {
        if self.ledger.fact(&key).is_some() {
            self.emit(turn, Event::Retracted(key));
        }
    }
}

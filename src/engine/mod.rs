//! Joins the broker, the log and the index. It decides no rule of delivery.
//!
//! The engine itself is synchronous and takes its disk, clock and helpers as arguments, so the
//! simulator runs the very code that [`Link`] runs on a thread.

mod clock;
mod commit;
mod compaction;
mod crew;
mod link;
mod outbox;
mod pacing;
mod queue;
mod recover;
mod responder;
mod space;
mod storage;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

pub(crate) use clock::Clock;
pub(crate) use commit::Pace;
pub(crate) use crew::{Crew, Job, Lane};
pub(crate) use link::Link;
pub(crate) use outbox::Mailbox;
pub(crate) use recover::{DAMAGED_PREFIX, REPAIRING, Replay, holds_a_bus, lost_start, rebuild};
pub use responder::PendingReply;
pub(crate) use responder::Responder;
pub(crate) use storage::index_error;

use self::clock::BusClock;
use self::commit::Commits;
use self::compaction::Compaction;
use self::outbox::Outbox;
use self::space::{Space, Tier};
use self::storage::Storage;
use crate::broker::{Answer, Broker, Turn};
use crate::disk::Disk;
use crate::log::FIRST_ADDRESS;
use crate::message::{Caller, Command, Error, Now, Reply, Result, SessionId, Settings};
use crate::stored::Event;

/// About what one batch of a cancellation writes.
const SWEEP_BYTES: u64 = 12 << 10;
const STEPS_PER_TURN: usize = 2048;
/// A smaller change of the wall clock against bus time is not worth a record.
const CLOCK_TOLERANCE_MICROS: u64 = 1_000_000;

/// What the engine runs on.
#[derive(Clone)]
pub(crate) struct Machine {
    pub disk: Arc<dyn Disk>,
    pub clock: Arc<dyn Clock>,
    pub crew: Arc<dyn Crew>,
    pub seed: u64,
}

pub(crate) struct Call {
    pub caller: Arc<Caller>,
    pub command: Command,
    /// `None` if nobody waits for the answer.
    pub responder: Option<Responder>,
}

impl Call {
    fn refuse(self, error: Error) {
        if let Some(responder) = self.responder {
            responder.send(Err(error));
        }
    }
}

pub(crate) struct Engine {
    settings: Arc<Settings>,
    broker: Broker,
    storage: Storage,
    space: Space,
    compaction: Compaction,
    clock: BusClock,
    outbox: Outbox,
    /// Work in progress that waits for room on a full disk, in order.
    parked: VecDeque<Call>,
    commits: Commits,
    stopped: Option<Arc<Error>>,
    // Last, so that it is released after every file is closed.
    _lock: Box<dyn Send + Sync>,
}

impl Engine {
    pub fn open(machine: Machine, settings: Arc<Settings>) -> Result<Self> {
        let lock = machine.disk.lock()?;
        let (mut storage, ledger) = recover::recover(&machine, &settings)?;
        let is_unvouched = storage.ends_in_events();
        let start = ledger.totals().log_start.max(FIRST_ADDRESS);
        storage.log_start = start;
        let mut engine = Self {
            clock: BusClock::resume(
                machine.clock,
                storage.last_time(),
                ledger.totals().skew_micros,
            ),
            broker: Broker::new(ledger, settings.clone(), machine.seed),
            space: Space::new(machine.crew, settings.clone(), start),
            compaction: Compaction::new(start),
            settings,
            storage,
            outbox: Outbox::default(),
            parked: VecDeque::new(),
            commits: Commits::default(),
            stopped: None,
            _lock: lock,
        };
        let now = engine.now();
        engine.decide(now, Broker::resume)?;
        engine.commit(now)?;
        if is_unvouched {
            engine.commits.owe_marker(now.time);
        }
        Ok(engine)
    }

    /// Says where a session's deliveries go.
    pub fn attach(&mut self, session: SessionId, mailbox: Mailbox) {
        if self.stopped.is_none() {
            self.outbox.attach(session, mailbox);
        }
    }

    /// Changes whenever a token is revoked.
    pub fn revocations(&self) -> watch::Receiver<()> {
        self.outbox.revocations()
    }

    /// Decides commands that have already come, until the group is full. Their answers leave in a
    /// later [`Engine::turn`], after the sync.
    pub fn submit(&mut self, calls: impl Iterator<Item = Call>) {
        let now = self.now();
        for call in calls {
            if let Some(cause) = &self.stopped {
                call.refuse(Error::Stopped(cause.clone()));
            } else if let Err(cause) = self.execute(now, call) {
                self.stop(cause);
            } else if self.group_is_full() {
                break;
            }
        }
    }

    /// Does what is due, commits, and releases the answers. Returns how long the engine may sleep.
    pub fn turn(&mut self, pace: Pace) -> Option<Duration> {
        if self.stopped.is_some() {
            return None;
        }
        self.try_turn(pace).unwrap_or_else(|cause| {
            self.stop(cause);
            None
        })
    }

    /// Leaves the directory so that the next opening has nothing to recover.
    pub fn close(mut self) -> Result<()> {
        if let Some(cause) = self.stopped.clone() {
            return Err(Error::Stopped(cause));
        }
        for call in self.parked.drain(..) {
            call.refuse(Error::DiskFull);
        }
        let closed = self.try_close();
        match &closed {
            Ok(()) => self.outbox.abandon(|| Error::Closed),
            Err(cause) => self.stop(cause.clone()),
        }
        closed
    }

    fn try_close(&mut self) -> Result<()> {
        let now = self.now();
        self.decide(now, |broker, turn| broker.shut_down(turn));
        self.note_clock(now);
        self.commit(now)?;
        self.mark(now)?;
        self.storage.checkpoint_now(self.broker.ledger())
    }

    fn execute(&mut self, now: Now, mut call: Call) -> Result<()> {
        if matches!(call.command, Command::Forget { .. } | Command::Purge {})
            && let Err(refusal) = call.caller.require_admin().and_then(|()| self.check_purgeable())
        {
            call.refuse(refusal);
            return Ok(());
        }
        if let Some((tier, bytes)) = space::needs(&mut call.command) {
            let must_queue = tier == Tier::Progress && !self.parked.is_empty();
            if must_queue || !self.space.ensure(&self.storage.log, now.time, tier, bytes)? {
                match tier {
                    Tier::Progress => self.parked.push_back(call),
                    _ => call.refuse(Error::DiskFull),
                }
                return Ok(());
            }
        }
        let (ticket, head) = (self.outbox.next_ticket(), self.storage.log.head());
        let answer = self.decide(now, |broker, turn| {
            broker.handle(turn, &call.caller, ticket, &mut call.command)
        });
        let (mut answer, failure) = match answer {
            Ok(answer) => (answer, None),
            Err(cause) if cause.is_storage_failure() => (Answer::Later, Some(cause)),
            Err(refusal) => {
                assert_eq!(head, self.storage.log.head(), "a refused command records nothing");
                (Answer::Refused(refusal), None)
            }
        };
        if let Answer::Now(Reply::Status(status)) = &mut answer {
            status.problems.extend(self.space.problem(&self.storage.log, !self.parked.is_empty()));
        }
        if let Answer::Purge = answer {
            self.compaction.request_purge(ticket);
        }
        if let (Some(responder), Answer::Now(_)) = (&mut call.responder, &answer) {
            responder.spent = Some((call.command, call.caller));
        }
        self.outbox.hold(ticket, call.responder, answer);
        failure.map_or(Ok(()), Err)
    }

    /// Lets the broker act. All that it records is one frame.
    fn decide<T>(&mut self, now: Now, act: impl FnOnce(&mut Broker, &mut Turn) -> T) -> T {
        self.storage.set_time(now.time);
        let mut turn = Turn { now, tape: &mut self.storage, effects: self.outbox.effects() };
        let decided = act(&mut self.broker, &mut turn);
        turn.tape.end_frame();
        if self.storage.log.unsealed_bytes() > 0 {
            self.commits.note_events(now.time);
        }
        decided
    }

    fn now(&mut self) -> Now {
        let (now, stall) = self.clock.read();
        self.broker.excuse_stall(stall);
        now
    }

    fn try_turn(&mut self, pace: Pace) -> Result<Option<Duration>> {
        let now = self.now();
        for call in std::mem::take(&mut self.parked) {
            self.execute(now, call)?;
        }
        self.note_clock(now);
        let mut steps = 0;
        let mut is_halted = !self.parked.is_empty();
        let has_more = loop {
            is_halted =
                is_halted || !self.space.ensure(&self.storage.log, now.time, Tier::Progress, 0)?;
            // Cancelling ends work, so it may use the last reserve.
            let may_sweep = is_halted
                && self.space.ensure(&self.storage.log, now.time, Tier::Relief, SWEEP_BYTES)?;
            if (is_halted && !may_sweep)
                || !self.decide(now, if is_halted { Broker::sweep } else { Broker::step })?
            {
                break false;
            }
            steps += 1;
            if steps == STEPS_PER_TURN || self.group_is_full() {
                break true;
            }
        };

        self.tend_commits(now, pace, has_more)?;
        let compaction_due = self.compact(now)?;
        if self.storage.is_checkpoint_due()? {
            // The index never leads the log.
            self.commit(now)?;
            self.storage.start_checkpoint(self.broker.ledger());
        }
        self.space.tend(&self.storage.log, now.time, !self.parked.is_empty())?;

        let now = self.now().time;
        let deadlines = [
            has_more.then_some(now),
            self.broker.next_deadline().filter(|_| !is_halted),
            self.commits.next_deadline(self.settings.marker_delay),
            self.space.next_try(),
            // The helper that is writing needs the core more, and ends the sleep.
            compaction_due.filter(|_| !self.commits.is_writing()),
        ];
        let sleep = deadlines.into_iter().flatten().min().map(|deadline| deadline.since(now));
        self.clock.expect(if is_halted { None } else { Some(sleep.unwrap_or(Duration::MAX)) });
        Ok(sleep)
    }

    /// So that a jump of the wall clock now is not taken for time that passed while the bus was closed.
    fn note_clock(&mut self, now: Now) {
        if now.skew_micros.abs_diff(self.broker.ledger().totals().skew_micros)
            > CLOCK_TOLERANCE_MICROS
        {
            self.emit(now, Event::ClockMoved { skew_micros: now.skew_micros });
        }
    }

    fn emit(&mut self, now: Now, event: Event) {
        self.decide(now, |broker, turn| broker.emit(turn, event));
    }

    /// The broker is now ahead of the disk, and a failed sync cannot be retried. Only recovery can
    /// tell what is true.
    fn stop(&mut self, cause: Error) {
        tracing::error!(%cause, "the bus has stopped");
        let cause = Arc::new(cause);
        self.outbox.abandon(|| Error::OutcomeUnknown(cause.clone()));
        for call in self.parked.drain(..) {
            call.refuse(Error::Stopped(cause.clone()));
        }
        self.stopped = Some(cause);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // No helper may touch the directory once the lock is gone.
        self.storage.crew.finish_all();
    }
}

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use tokio::sync::{Semaphore, SemaphorePermit, oneshot, watch};

use super::clock::SystemClock;
use super::crew::Threads;
use super::pacing::{GATHERING, Pacing};
use super::queue::Queue;
use super::{Call, Engine, Machine, Mailbox, PendingReply, Responder};
use crate::disk::Disk;
use crate::message::{Caller, Command, Error, Result, SessionId, Settings};

/// The most commands that wait for the engine. Past that, a slow disk slows callers.
const QUEUE_LENGTH: usize = 8192;

/// The engine takes a turn after this many, so that the disk has work while it decides the rest.
const CALLS_PER_TURN: usize = 64;

/// An engine on a thread of its own. Dropping the link closes the engine.
pub(crate) struct Link {
    inputs: Arc<Inputs>,
    last_session: AtomicU64,
    thread: Option<JoinHandle<()>>,
    /// Changes whenever a token is revoked, and closes when the engine stops.
    pub revocations: watch::Receiver<()>,
}

struct Inputs {
    queue: Queue<Input>,
    /// Heartbeats and control, which no amount of traffic delays.
    urgent: Queue<Call>,
    room: Semaphore,
}

#[expect(
    clippy::large_enum_variant,
    reason = "nearly all are calls, and a box would cost each one"
)]
enum Input {
    /// One that has a responder took a place in the queue.
    Call(Call),
    Attach(SessionId, Mailbox),
    Close(Closer),
}

/// Whoever wants to know how closing went.
type Closer = Option<oneshot::Sender<Result<()>>>;

impl Link {
    pub async fn open(disk: Arc<dyn Disk>, settings: Arc<Settings>) -> Result<Self> {
        let room = Semaphore::new(QUEUE_LENGTH);
        let inputs = Arc::new(Inputs { queue: Queue::new(), urgent: Queue::new(), room });
        let waker = inputs.clone();
        let machine = Machine {
            disk,
            clock: Arc::new(SystemClock(Instant::now())),
            crew: Arc::new(Threads::spawn(move || waker.queue.wake())?),
            seed: uuid::Uuid::now_v7().as_u64_pair().1,
        };
        let (report, opened) = oneshot::channel();
        let serving = Serving(inputs.clone());
        let run = move || match Engine::open(machine, settings) {
            Ok(engine) => {
                let _ = report.send(Ok(engine.revocations()));
                serving.run(engine);
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let thread = thread::Builder::new().name("tapebus-engine".into()).spawn(run);
        let thread = Some(thread.map_err(|error| Error::io("start a thread", error))?);
        let mut link = Self {
            inputs,
            last_session: AtomicU64::new(0),
            thread,
            revocations: watch::channel(()).1,
        };
        link.revocations = opened.await.unwrap_or(Err(Error::Closed))?;
        Ok(link)
    }

    /// Waits for a place in the queue, which [`Link::send`] then takes. An urgent command needs none.
    pub async fn reserve(&self) {
        self.inputs.room.acquire().await.into_iter().for_each(SemaphorePermit::forget);
    }

    /// Queues a command. Those that are not urgent are decided in the order that they are queued.
    pub fn send(&self, caller: Arc<Caller>, command: Command) -> PendingReply {
        let (responder, answer) = Responder::new();
        let call = Call { caller, command, responder: Some(responder) };
        if call.command.is_urgent() {
            self.inputs.urgent.push(call);
            self.inputs.queue.wake();
        } else {
            self.inputs.queue.push(Input::Call(call));
        }
        answer
    }

    /// Queues a command whose answer nobody wants. It never waits, so it is only for commands
    /// whose number leases and sessions already bound.
    pub fn tell(&self, caller: Arc<Caller>, command: Command) {
        self.inputs.queue.push(Input::Call(Call { caller, command, responder: None }));
    }

    pub fn attach(&self, mailbox: Mailbox) -> SessionId {
        let session = SessionId(self.last_session.fetch_add(1, Ordering::Relaxed));
        self.inputs.queue.push(Input::Attach(session, mailbox));
        session
    }

    pub async fn close(&self) -> Result<()> {
        let (report, closed) = oneshot::channel();
        self.inputs.queue.push(Input::Close(Some(report)));
        closed.await.unwrap_or(Ok(()))
    }
}

impl Drop for Link {
    /// Waits for the engine, so that the directory can be opened again at once.
    fn drop(&mut self) {
        self.inputs.queue.push(Input::Close(None));
        self.thread.take().map(JoinHandle::join);
    }
}

struct Serving(Arc<Inputs>);

impl Serving {
    fn run(self, mut engine: Engine) {
        let Inputs { queue, urgent, room } = &*self.0;
        let (mut inputs, mut urgent_calls) = (VecDeque::new(), VecDeque::new());
        let mut pacing = Pacing::default();
        loop {
            let sleep = engine.turn(pacing.pace());
            if inputs.is_empty() {
                let expected = pacing.expected(|| queue.len()).max(1);
                let gathering = (expected > 1).then_some(GATHERING);
                queue.take(&mut inputs, expected, sleep.into_iter().chain(gathering).min());
                pacing.note(expected, inputs.len());
            }
            if let ControlFlow::Break(report) = submit_some(&mut engine, &mut inputs, room) {
                let closed = engine.close();
                report.map(|report| report.send(closed));
                return;
            }
            urgent.take(&mut urgent_calls, 0, None);
            urgent_calls.drain(..).for_each(|call| engine.submit([call].into_iter()));
        }
    }
}

/// Gives the engine one turn's inputs, and frees their places. Breaks off at an order to close.
fn submit_some(
    engine: &mut Engine,
    inputs: &mut VecDeque<Input>,
    room: &Semaphore,
) -> ControlFlow<Closer> {
    let (mut calls, mut places) = (0, 0);
    loop {
        let run = std::iter::from_fn(|| next_call(inputs));
        engine.submit(run.take(CALLS_PER_TURN - calls).inspect(|call| {
            calls += 1;
            places += usize::from(call.responder.is_some());
        }));
        match inputs.pop_front() {
            Some(Input::Attach(session, mailbox)) => engine.attach(session, mailbox),
            Some(Input::Close(report)) => return ControlFlow::Break(report),
            Some(call) => inputs.push_front(call),
            None => {}
        }
        if inputs.is_empty() || calls == CALLS_PER_TURN || engine.group_is_full() {
            room.add_permits(places);
            return ControlFlow::Continue(());
        }
    }
}

/// Takes the first input, if it is a call.
fn next_call(inputs: &mut VecDeque<Input>) -> Option<Call> {
    match inputs.pop_front()? {
        Input::Call(call) => return Some(call),
        other => inputs.push_front(other),
    }
    None
}

impl Drop for Serving {
    /// Frees callers who wait, even if the engine panicked.
    fn drop(&mut self) {
        self.0.room.close();
        drop((self.0.queue.close(), self.0.urgent.close()));
    }
}

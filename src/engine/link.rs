use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use tokio::sync::{Semaphore, oneshot, watch};

use super::clock::SystemClock;
use super::crew::Threads;
use super::{Call, Engine, Machine, Mailbox, PendingReply, Responder};
use crate::disk::Disk;
use crate::message::{Caller, Command, Error, Result, SessionId, Settings};

/// The most commands that wait for the engine. Past that, a slow disk slows callers.
const QUEUE_LENGTH: usize = 8192;

/// An engine on a thread of its own. Dropping the link closes the engine.
pub(crate) struct Link {
    inputs: Sender<Input>,
    /// Heartbeats and control, which no amount of traffic delays.
    urgent: Sender<Call>,
    room: Arc<Semaphore>,
    last_session: AtomicU64,
    thread: Option<JoinHandle<()>>,
    /// Changes whenever a token is revoked, and closes when the engine stops.
    pub revocations: watch::Receiver<()>,
}

#[expect(
    clippy::large_enum_variant,
    reason = "nearly all are calls, and a box would cost each one"
)]
enum Input {
    /// The flag says whether the call took a place in the queue.
    Call(Call, bool),
    Attach(SessionId, Mailbox),
    Wake,
    Close(Option<oneshot::Sender<Result<()>>>),
}

impl Link {
    pub async fn open(disk: Arc<dyn Disk>, settings: Arc<Settings>) -> Result<Self> {
        let ((inputs, queue), (urgent, urgent_queue)) = (mpsc::channel(), mpsc::channel());
        let (room, waker) = (Arc::new(Semaphore::new(QUEUE_LENGTH)), inputs.clone());
        let machine = Machine {
            disk,
            clock: Arc::new(SystemClock(Instant::now())),
            crew: Arc::new(Threads::spawn(move || drop(waker.send(Input::Wake)))?),
            seed: uuid::Uuid::now_v7().as_u64_pair().1,
        };
        let (report, opened) = oneshot::channel();
        let serving = Serving { queue, urgent: urgent_queue, room: room.clone() };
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
            urgent,
            room,
            last_session: AtomicU64::new(0),
            thread,
            revocations: watch::channel(()).1,
        };
        link.revocations = opened.await.unwrap_or(Err(Error::Closed))?;
        Ok(link)
    }

    /// Queues a command. Those that are not urgent are decided in the order that they are queued.
    pub async fn send(&self, caller: Arc<Caller>, command: Command) -> PendingReply {
        let (responder, answer) = Responder::new();
        if command.is_urgent() {
            let _ = self.urgent.send(Call { caller, command, responder: Some(responder) });
            let _ = self.inputs.send(Input::Wake);
        } else if let Ok(place) = self.room.acquire().await {
            place.forget();
            let _ = self
                .inputs
                .send(Input::Call(Call { caller, command, responder: Some(responder) }, true));
        }
        answer
    }

    /// Queues a command whose answer nobody wants. It never waits, so it is only for commands
    /// whose number leases and sessions already bound.
    pub fn tell(&self, caller: Arc<Caller>, command: Command) {
        let _ = self.inputs.send(Input::Call(Call { caller, command, responder: None }, false));
    }

    pub fn attach(&self, mailbox: Mailbox) -> SessionId {
        let session = SessionId(self.last_session.fetch_add(1, Ordering::Relaxed));
        let _ = self.inputs.send(Input::Attach(session, mailbox));
        session
    }

    pub async fn close(&self) -> Result<()> {
        let (report, closed) = oneshot::channel();
        let _ = self.inputs.send(Input::Close(Some(report)));
        closed.await.unwrap_or(Ok(()))
    }
}

impl Drop for Link {
    /// Waits for the engine, so that the directory can be opened again at once.
    fn drop(&mut self) {
        let _ = self.inputs.send(Input::Close(None));
        self.thread.take().map(JoinHandle::join);
    }
}

struct Serving {
    queue: Receiver<Input>,
    urgent: Receiver<Call>,
    room: Arc<Semaphore>,
}

impl Serving {
    fn run(self, mut engine: Engine) {
        loop {
            let mut next = match engine.turn() {
                Some(sleep) => self.queue.recv_timeout(sleep),
                None => self.queue.recv().map_err(RecvTimeoutError::from),
            }
            .ok();
            let mut places = 0;
            while let Some(input) = next {
                match input {
                    Input::Call(call, took_place) => {
                        places += usize::from(took_place);
                        engine.submit(call);
                    }
                    Input::Attach(session, mailbox) => engine.attach(session, mailbox),
                    Input::Wake => {}
                    Input::Close(report) => {
                        let closed = engine.close();
                        report.map(|report| report.send(closed));
                        return;
                    }
                }
                next = if engine.group_is_full() { None } else { self.queue.try_recv().ok() };
            }
            self.urgent.try_iter().take(QUEUE_LENGTH).for_each(|call| engine.submit(call));
            self.room.add_permits(places);
        }
    }
}

impl Drop for Serving {
    /// Frees callers who wait for a place, even if the engine panicked.
    fn drop(&mut self) {
        self.room.close();
    }
}

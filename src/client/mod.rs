//! The bus from another process. Over a WebSocket it reconnects, keeps its leases, and repeats the
//! calls that are safe to. Over standard I/O it lasts as long as the process that started this one.

mod connection;
mod endpoint;
pub(crate) mod packets;
mod pipes;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};

pub(crate) use endpoint::{Endpoint, SERVER_FILE, ServerFile, cryptography};

use self::connection::{Connection, Input, Place};
use crate::broker::Push;
use crate::engine::{Mailbox, PendingReply, Responder};
use crate::message::{Command, Error, Reply, Result};

/// The most calls that are unanswered at once. Past that, a slow server slows callers.
pub(crate) const CALLS_IN_FLIGHT: usize = 16_384;

/// One connection, kept up by a task. Dropping this ends it, once all that was queued is sent.
pub(crate) struct Client {
    origin: Origin,
    inputs: mpsc::UnboundedSender<Input>,
    room: Arc<Semaphore>,
    /// Why the connection is over, once it is.
    ended: Arc<Mutex<Option<Error>>>,
}

type Pushes = mpsc::UnboundedReceiver<Push>;

enum Origin {
    Server(Endpoint),
    /// The process that started this one, which delivers to `agent` from the start.
    Parent {
        agent: String,
        pushes: Mutex<Option<Pushes>>,
    },
}

impl Client {
    /// Connects now, so that a wrong address or token is an error at once.
    pub async fn connect(endpoint: Endpoint, mailbox: Option<Mailbox>) -> Result<Self> {
        let socket = endpoint.dial().await?;
        Ok(Self::start(Origin::Server(endpoint), mailbox, Some(socket)))
    }

    /// The session on standard input and output, if `tapebus work` or `tapebus replay` gave one.
    pub fn of_parent() -> Result<Option<Arc<Self>>> {
        static SESSION: Mutex<Option<Arc<Client>>> = Mutex::new(None);
        let mut session = SESSION.lock();
        if session.is_none()
            && let Some((agent, socket)) = pipes::claim()?
        {
            let (mailbox, pushes) = mpsc::unbounded_channel();
            let origin = Origin::Parent { agent, pushes: Some(pushes).into() };
            *session = Some(Arc::new(Self::start(origin, Some(mailbox), Some(socket))));
        }
        Ok(session.clone())
    }

    /// With no socket, it connects in the background.
    fn start(origin: Origin, mailbox: Option<Mailbox>, socket: Option<packets::Socket>) -> Self {
        let ((inputs, queue), room, ended) =
            (mpsc::unbounded_channel(), Arc::new(Semaphore::new(CALLS_IN_FLIGHT)), Arc::default());
        let endpoint =
            if let Origin::Server(endpoint) = &origin { Some(endpoint.clone()) } else { None };
        tokio::spawn(Connection::new(endpoint, queue, mailbox).run(socket, Arc::clone(&ended)));
        Self { origin, inputs, room, ended }
    }

    pub fn session_agent(&self) -> Option<&str> {
        if let Origin::Parent { agent, .. } = &self.origin { Some(agent) } else { None }
    }

    /// A connection for one agent, and where its deliveries come.
    pub async fn for_agent(self: &Arc<Self>) -> Result<(Arc<Self>, Pushes)> {
        match &self.origin {
            Origin::Server(endpoint) => {
                let (mailbox, pushes) = mpsc::unbounded_channel();
                Ok((Arc::new(Self::connect(endpoint.clone(), Some(mailbox)).await?), pushes))
            }
            Origin::Parent { agent, pushes } => match pushes.lock().take() {
                Some(pushes) => Ok((self.clone(), pushes)),
                None => Err(Error::Conflict(format!(
                    "this program is run as the one agent {agent:?}; start its agents together, so that this one is picked"
                ))),
            },
        }
    }

    pub fn in_namespace(self: &Arc<Self>, namespace: &str) -> Arc<Self> {
        match &self.origin {
            Origin::Server(endpoint) => {
                let mut endpoint = endpoint.clone();
                endpoint.namespace = Some(namespace.into());
                Arc::new(Self::start(Origin::Server(endpoint), None, None))
            }
            // Whoever started the program has chosen its namespace, as it has its bus.
            Origin::Parent { .. } => self.clone(),
        }
    }

    /// For the connections that are made from this one.
    pub fn beat_every(&mut self, interval: std::time::Duration) {
        if let Origin::Server(endpoint) = &mut self.origin {
            endpoint.heartbeat_interval = interval;
        }
    }

    /// Waits for a place, which [`Client::send`] then takes. An urgent command needs none.
    pub async fn reserve(&self) {
        self.room.acquire().await.into_iter().for_each(SemaphorePermit::forget);
    }

    pub fn send(&self, command: Command) -> PendingReply {
        let place = (!command.is_urgent()).then(|| Place(self.room.clone()));
        let (responder, answer) = Responder::new();
        if let Err(mpsc::error::SendError(Input::Call(_, Some(responder), _))) =
            self.inputs.send(Input::Call(command, Some(responder), place))
        {
            responder.send(Err(self.ended.lock().clone().unwrap_or(Error::Closed)));
        }
        answer
    }

    pub async fn settings(&self) -> Result<Reply> {
        self.reserve().await;
        self.send(Command::Settings {}).await
    }

    pub fn tell(&self, command: Command) {
        let _ = self.inputs.send(Input::Call(command, None, None));
    }

    /// The session with a parent lasts as long as the process, since it cannot be opened again.
    pub async fn close(&self) {
        if self.session_agent().is_some() {
            // Once this is answered, all that went before it has been sent.
            return drop(self.settings().await);
        }
        let (report, closed) = oneshot::channel();
        let _ = self.inputs.send(Input::Close(report));
        let _ = closed.await;
    }
}

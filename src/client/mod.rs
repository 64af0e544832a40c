//! The bus over a WebSocket: it reconnects, keeps its leases, and repeats the calls that are safe to.

mod connection;
mod endpoint;
pub(crate) mod packets;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};

pub(crate) use endpoint::{Endpoint, SERVER_FILE, ServerFile, cryptography};

use self::connection::{Connection, Input};
use crate::engine::{Mailbox, PendingReply, Responder};
use crate::message::{Command, Error, Result};

/// The most calls that are unanswered at once. Past that, a slow server slows callers.
pub(crate) const CALLS_IN_FLIGHT: usize = 16_384;

/// One connection, kept up by a task. Dropping this ends it, once all that was queued is sent.
pub(crate) struct Client {
    endpoint: Endpoint,
    inputs: mpsc::UnboundedSender<Input>,
    room: Arc<Semaphore>,
    /// Why the connection is over, once it is.
    ended: Arc<Mutex<Option<Error>>>,
}

impl Client {
    /// Connects now, so that a wrong address or token is an error at once.
    pub async fn connect(endpoint: Endpoint, mailbox: Option<Mailbox>) -> Result<Self> {
        let socket = endpoint.dial().await?;
        Ok(Self::start(endpoint, mailbox, Some(socket)))
    }

    /// Connects in the background.
    pub fn start(
        endpoint: Endpoint,
        mailbox: Option<Mailbox>,
        socket: Option<endpoint::Socket>,
    ) -> Self {
        let ((inputs, queue), room, ended) =
            (mpsc::unbounded_channel(), Arc::new(Semaphore::new(CALLS_IN_FLIGHT)), Arc::default());
        tokio::spawn(
            Connection::new(endpoint.clone(), queue, mailbox).run(socket, Arc::clone(&ended)),
        );
        Self { endpoint, inputs, room, ended }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// For the connections that are made from this one.
    pub fn endpoint_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }

    pub async fn send(&self, command: Command) -> PendingReply {
        // As on the bus itself, heartbeats and control wait behind nothing.
        let place =
            if command.is_urgent() { None } else { self.room.clone().acquire_owned().await.ok() };
        let (responder, answer) = Responder::new();
        if let Err(mpsc::error::SendError(Input::Call(_, Some(responder), _))) =
            self.inputs.send(Input::Call(command, Some(responder), place))
        {
            responder.send(Err(self.ended.lock().clone().unwrap_or(Error::Closed)));
        }
        answer
    }

    pub fn tell(&self, command: Command) {
        let _ = self.inputs.send(Input::Call(command, None, None));
    }

    pub async fn close(&self) {
        let (report, closed) = oneshot::channel();
        let _ = self.inputs.send(Input::Close(report));
        let _ = closed.await;
    }
}

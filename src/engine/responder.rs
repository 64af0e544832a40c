use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::sync::oneshot;

use crate::message::{Caller, Command, Error, Reply, Result};

/// Where one command's answer goes.
pub(crate) struct Responder {
    sender: oneshot::Sender<(Result<Reply>, Option<Spent>)>,
    /// The command travels back with its answer, so that its memory is freed by the thread that
    /// allocated it. Freeing it here would have the two threads fight over the allocator.
    pub(super) spent: Option<Spent>,
}

type Spent = (Command, Arc<Caller>);

/// The answer to a command that is queued. Dropping it does not stop the command.
pub struct PendingReply(oneshot::Receiver<(Result<Reply>, Option<Spent>)>);

impl Responder {
    pub fn new() -> (Self, PendingReply) {
        let (sender, receiver) = oneshot::channel();
        (Self { sender, spent: None }, PendingReply(receiver))
    }

    pub fn is_abandoned(&self) -> bool {
        self.sender.is_closed()
    }

    /// A caller who has gone away needs no answer.
    pub fn send(self, answer: Result<Reply>) {
        let _ = self.sender.send((answer, self.spent));
    }
}

impl PendingReply {
    /// The answer that a task of its own works out, whether or not anyone waits for it.
    pub(crate) fn spawn(answer: impl Future<Output = Result<Reply>> + Send + 'static) -> Self {
        let (responder, pending) = Responder::new();
        tokio::spawn(async { responder.send(answer.await) });
        pending
    }

    /// The answer, if it has come.
    pub(crate) fn try_take(&mut self) -> Option<Result<Reply>> {
        self.0.try_recv().ok().map(|(answer, _)| answer)
    }
}

impl From<Result<Reply>> for PendingReply {
    fn from(answer: Result<Reply>) -> Self {
        let (responder, pending) = Responder::new();
        responder.send(answer);
        pending
    }
}

impl Future for PendingReply {
    type Output = Result<Reply>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0)
            .poll(context)
            .map(|sent| sent.map_or(Err(Error::Closed), |(answer, _)| answer))
    }
}

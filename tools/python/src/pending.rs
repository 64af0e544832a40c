//! A call that has not been waited for yet, and what it ends with.

use std::pin::Pin;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use serde::Serialize;
use tapebus::{Error, Failure, Json};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::bus::Bus;
use crate::port::{Event, Port};
use crate::task::Task;

/// How often a blocking call looks for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

pyo3::create_exception!(
    _native,
    Refusal,
    PyException,
    "A code, a message, and any seconds to wait."
);

#[derive(IntoPyObject)]
pub enum Value {
    Json(String),
    Bytes(Vec<u8>),
    Bus(Bus),
    Task(Task),
}

impl Value {
    pub fn of(value: &impl Serialize) -> Self {
        Self::Json(serde_json::to_string(value).expect("the bus's own types are JSON"))
    }
}

/// Why a call did not succeed. Python picks its exception by the code.
pub struct Trouble(String, String, Option<Duration>);

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        let wait =
            if let Error::Busy { retry_after, .. } = error { Some(retry_after) } else { None };
        let prefix = if let Error::Failed(_) = error { "failed:" } else { "" };
        Self(format!("{prefix}{}", error.code()), error.to_string(), wait)
    }
}

impl From<Failure> for Trouble {
    fn from(failure: Failure) -> Self {
        let code = match failure {
            Failure { retry: false, .. } => "permanent",
            Failure { unavailable: true, .. } => "unavailable",
            _ => "failure",
        };
        Self(code.into(), failure.error, failure.retry_after)
    }
}

impl From<Trouble> for PyErr {
    fn from(Trouble(code, message, wait): Trouble) -> Self {
        Refusal::new_err((code, message, wait.map(|wait| wait.as_secs_f64())))
    }
}

pub fn parse<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, Trouble> {
    Ok(text.parse::<Json>()?.parse()?)
}

/// One thread, so that calls reach the bus in the order that they were started.
pub fn runtime() -> Handle {
    static RUNTIME: Mutex<Option<(u32, Handle)>> = Mutex::new(None);
    let (mut held, process) = (RUNTIME.lock(), std::process::id());
    // A fork leaves the thread behind.
    held.take_if(|(owner, _)| *owner != process);
    let start = || {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("tapebus-python")
            .enable_all()
            .build();
        (process, Box::leak(Box::new(runtime.expect("a thread can be started"))).handle().clone())
    };
    held.get_or_insert_with(start).1.clone()
}

pub type Outcome = Result<Value, Trouble>;

#[pyclass(frozen)]
pub struct Pending {
    work: Mutex<Option<Pin<Box<dyn Future<Output = Outcome> + Send>>>>,
    canceller: Mutex<Option<oneshot::Sender<()>>>,
}

impl Pending {
    pub fn new(work: impl Future<Output = Outcome> + Send + 'static) -> Self {
        Self { work: Mutex::new(Some(Box::pin(work))), canceller: Mutex::default() }
    }

    fn running(
        &self,
        report: impl FnOnce(Outcome) + Send + 'static,
    ) -> impl Future<Output = ()> + Send + 'static {
        let (work, (canceller, cancelled)) =
            (self.work.lock().take().expect("a call is waited for once"), oneshot::channel());
        *self.canceller.lock() = Some(canceller);
        async {
            tokio::select! {
                biased;
                outcome = work => report(outcome),
                Ok(()) = cancelled => {}
            }
        }
    }
}

#[pymethods]
impl Pending {
    /// Has the outcome come through an event loop's port, under `token`. True if that wants a flush.
    fn start(&self, port: &Port, token: u64) -> bool {
        let back = port.clone();
        let running = self.running(move |outcome| back.send(token, Event::Settled(outcome)));
        port.post(|| drop(tokio::spawn(running)))
    }

    /// Blocks this thread, but not the interpreter.
    fn wait(&self, py: Python<'_>) -> PyResult<Value> {
        let (report, outcome) = mpsc::channel();
        runtime().spawn(self.running(move |settled| drop(report.send(settled))));
        let outcome = Mutex::new(outcome);
        loop {
            match py.detach(|| outcome.lock().recv_timeout(SIGNAL_CHECK)) {
                Ok(settled) => return Ok(settled?),
                Err(RecvTimeoutError::Timeout) => {
                    py.check_signals().inspect_err(|_| self.cancel())?
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Trouble::from(Error::Closed).into());
                }
            }
        }
    }

    fn cancel(&self) {
        self.canceller.lock().take().map(|canceller| canceller.send(()));
    }
}

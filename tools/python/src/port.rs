//! How the bus's threads reach an event loop without taking the interpreter: a list, and a socket
//! that the loop watches. What the loop starts goes the other way in batches, since waking a thread
//! costs more than a call does.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tokio::sync::Notify;

use crate::pending::{Outcome, runtime};
use crate::team::Job;

pub enum Event {
    /// A call has ended.
    Settled(Outcome),
    /// A handler or a tool is to run.
    Start(Job),
    /// The job with this number is no longer wanted.
    Stop(u64),
}

#[pyclass(frozen)]
#[derive(Clone)]
pub struct Port(Arc<Shared>);

struct Shared {
    events: Mutex<Vec<(u64, Event)>>,
    bell: UnixStream,
    ear: UnixStream,
    /// `None` while nothing is carrying it over.
    outgoing: Mutex<Option<Vec<Errand>>>,
    flushed: Notify,
}

type Errand = Box<dyn FnOnce() + Send>;

/// The longest that an errand waits for a flush, which a handler that blocks the loop would put off.
const LINGER: Duration = Duration::from_millis(1);

impl Port {
    /// Has the bus's side run an errand, in order. True if the loop should now schedule a flush.
    pub fn post(&self, errand: impl FnOnce() + Send + 'static) -> bool {
        let mut outgoing = self.0.outgoing.lock();
        if let Some(errands) = &mut *outgoing {
            errands.push(Box::new(errand));
            return errands.len() == 1;
        }
        *outgoing = Some(vec![Box::new(errand)]);
        runtime().spawn(self.clone().carry());
        false
    }

    async fn carry(self) {
        loop {
            let errands = {
                let mut outgoing = self.0.outgoing.lock();
                let Some(errands) = outgoing.take().filter(|errands| !errands.is_empty()) else {
                    return;
                };
                *outgoing = Some(Vec::new());
                errands
            };
            errands.into_iter().for_each(|errand| errand());
            let _ = tokio::time::timeout(LINGER, self.0.flushed.notified()).await;
        }
    }

    /// The bell rings only for the first of a batch.
    pub fn send(&self, token: u64, event: Event) {
        let mut events = self.0.events.lock();
        events.push((token, event));
        if events.len() == 1 {
            drop(events);
            let _ = (&self.0.bell).write(&[0]);
        }
    }
}

#[pymethods]
impl Port {
    #[new]
    fn new() -> io::Result<Self> {
        let (bell, ear) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        ear.set_nonblocking(true)?;
        Ok(Self(Arc::new(Shared {
            events: Mutex::default(),
            bell,
            ear,
            outgoing: Mutex::default(),
            flushed: Notify::new(),
        })))
    }

    fn flush(&self) {
        self.0.flushed.notify_one();
    }

    fn fileno(&self) -> RawFd {
        self.0.ear.as_raw_fd()
    }

    /// Each event's token, and its value, exception, job or job number.
    fn drain(&self, py: Python<'_>) -> PyResult<Vec<(u64, Py<PyAny>)>> {
        let _ = (&self.0.ear).read(&mut [0; 64]);
        let events = std::mem::take(&mut *self.0.events.lock());
        let convert = |event| match event {
            Event::Settled(Ok(value)) => value.into_py_any(py),
            Event::Settled(Err(trouble)) => Ok(PyErr::from(trouble).into_value(py).into_any()),
            Event::Start(job) => job.into_py_any(py),
            Event::Stop(number) => number.into_py_any(py),
        };
        events.into_iter().map(|(token, event)| Ok((token, convert(event)?))).collect()
    }
}

//! Slow work that is done beside the engine.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;

use crate::message::{Error, Result};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// The jobs of one lane run one at a time, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Log,
    Segments,
    Index,
    Reads,
}

impl Lane {
    pub const ALL: [Self; 4] = [Self::Log, Self::Segments, Self::Index, Self::Reads];
}

pub(crate) trait Crew: Send + Sync {
    fn start(&self, lane: Lane, job: Job);
    /// Returns once every job that was started in the lane is over.
    fn finish(&self, lane: Lane);
    /// Has the engine take a turn soon.
    fn wake_engine(&self);
}

impl dyn Crew {
    /// Starts a job whose result the engine will want.
    pub(super) fn run<T: Send + 'static>(
        self: &std::sync::Arc<Self>,
        lane: Lane,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Pending<T> {
        let (sender, result) = mpsc::channel();
        let crew = self.clone();
        self.start(
            lane,
            Box::new(move || {
                let _ = sender.send(job());
                crew.wake_engine();
            }),
        );
        Pending { lane, result }
    }

    pub(super) fn finish_all(&self) {
        Lane::ALL.into_iter().for_each(|lane| self.finish(lane));
    }
}

pub(super) struct Pending<T> {
    lane: Lane,
    result: Receiver<T>,
}

impl<T> Pending<T> {
    /// Takes the result out of `slot`, if there is a job and it is over.
    pub fn poll(slot: &mut Option<Self>) -> Option<T> {
        match slot.as_ref()?.result.try_recv() {
            Ok(result) => slot.take().map(|_| result),
            Err(TryRecvError::Empty) => None,
            Err(TryRecvError::Disconnected) => panic!("a job beside the engine panicked"),
        }
    }

    /// Likewise, but waits for the job.
    pub fn wait(slot: &mut Option<Self>, crew: &dyn Crew) -> Option<T> {
        crew.finish(slot.as_ref()?.lane);
        Self::poll(slot)
    }
}

/// A thread for each lane.
pub(super) struct Threads {
    lanes: Vec<Sender<Job>>,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Threads {
    pub fn spawn(wake: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        let spawn = |lane: Lane| {
            let (sender, jobs) = mpsc::channel::<Job>();
            // Whoever waits for a job learns of its panic; the lane goes on.
            let work =
                move || jobs.into_iter().for_each(|job| drop(catch_unwind(AssertUnwindSafe(job))));
            let thread = thread::Builder::new().name(format!("tapebus-{lane:?}").to_lowercase());
            thread.spawn(work).map(|_| sender).map_err(|error| Error::io("start a thread", error))
        };
        Ok(Self {
            lanes: Lane::ALL.into_iter().map(spawn).collect::<Result<_>>()?,
            wake: Box::new(wake),
        })
    }
}

impl Crew for Threads {
    fn start(&self, lane: Lane, job: Job) {
        self.lanes[lane as usize].send(job).expect("a lane's thread lives as long as its sender");
    }

    fn finish(&self, lane: Lane) {
        let (sender, over) = mpsc::channel::<()>();
        self.start(lane, Box::new(move || drop(sender)));
        let _ = over.recv();
    }

    fn wake_engine(&self) {
        (self.wake)();
    }
}

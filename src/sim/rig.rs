use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::disk::SimDisk;
use crate::broker::Push;
use crate::engine::{Call, Clock, Crew, Engine, Job, Lane, Machine, Pace, PendingReply, Responder};
use crate::message::{Caller, Command, Reply, Result, SessionId, Settings};

/// 2030-01-01, in microseconds.
const EPOCH: i64 = 1_893_456_000_000_000;

/// An engine whose disk, clock and helpers move only when told to.
pub(crate) struct Rig {
    pub disk: SimDisk,
    pub clock: Arc<SimClock>,
    pub crew: Arc<SimCrew>,
    pub settings: Settings,
    pub pace: Pace,
    engine: Option<Engine>,
    random: fastrand::Rng,
    sessions: u64,
}

impl Rig {
    /// The bus is not open yet. Its sizes are so small that a few messages fill segments and checkpoints.
    pub fn new(seed: u64) -> Self {
        let settings = Settings {
            min_segment_bytes: 8 << 10,
            max_segment_bytes: 32 << 10,
            reserve_bytes: 16 << 10,
            large_group_bytes: 512,
            log_cache_bytes: 2 << 10,
            index_cache_bytes: 16 << 10,
            checkpoint_bytes: 4 << 10,
            ids_per_generation: 20,
            ..Settings::default()
        };
        let (disk, random) = (SimDisk::new(seed), fastrand::Rng::with_seed(seed));
        Self {
            disk,
            clock: Arc::default(),
            crew: Arc::default(),
            settings,
            pace: Pace::Quiet,
            engine: None,
            random,
            sessions: 0,
        }
    }

    pub fn open(&mut self) -> Result<()> {
        let machine = Machine {
            disk: Arc::new(self.disk.clone()),
            clock: self.clock.clone(),
            crew: self.crew.clone(),
            seed: self.random.u64(..),
        };
        self.engine = Some(Engine::open(machine, Arc::new(self.settings.clone()))?);
        Ok(())
    }

    pub fn close(&mut self) -> Result<()> {
        self.engine.take().map_or(Ok(()), Engine::close)
    }

    /// Ends the process at once. The page cache survives.
    pub fn kill(&mut self) {
        self.disk.halt();
        self.engine = None;
        self.disk.restart();
    }

    pub fn cut_power(&mut self) {
        self.kill();
        self.disk.cut_power();
    }

    pub fn is_open(&self) -> bool {
        self.engine.is_some()
    }

    fn engine(&mut self) -> &mut Engine {
        self.engine.as_mut().expect("the bus is open")
    }

    /// Opens a session for an agent, which has yet to register. The one named `admin` is one.
    pub fn session(
        &mut self,
        namespace: &str,
        agent: &str,
    ) -> (Arc<Caller>, mpsc::UnboundedReceiver<Push>) {
        let (mailbox, pushes) = mpsc::unbounded_channel();
        self.sessions += 1;
        let session = SessionId(self.sessions);
        self.engine().attach(session, mailbox);
        (
            Arc::new(Caller {
                namespace: namespace.into(),
                agent: Some(agent.into()),
                is_admin: agent == "admin",
                session: Some(session),
                token: None,
            }),
            pushes,
        )
    }

    pub fn submit(&mut self, caller: &Arc<Caller>, command: Command) -> PendingReply {
        let (responder, awaited) = Responder::new();
        let call = Call { caller: caller.clone(), command, responder: Some(responder) };
        self.engine().submit([call].into_iter());
        awaited
    }

    /// One turn of the engine. Returns how long it would sleep.
    pub fn turn(&mut self) -> Option<Duration> {
        let pace = self.pace;
        self.engine().turn(pace)
    }

    /// Runs the engine and its helpers until all wait for time or a command.
    pub fn settle(&mut self) -> Option<Duration> {
        loop {
            let sleep = self.turn();
            let has_worked =
                Lane::ALL.into_iter().filter(|lane| self.crew.run_one(*lane)).count() > 0;
            if !has_worked && sleep != Some(Duration::ZERO) {
                return sleep;
            }
        }
    }

    /// Lets time pass, waking the engine whenever it asks to be.
    pub fn advance(&mut self, mut left: Duration) {
        while !left.is_zero() {
            let step = self.settle().map_or(left, |sleep| sleep.min(left));
            self.clock.pass(step);
            left -= step;
        }
        self.settle();
    }

    /// Runs an admin's command to its answer.
    pub fn call(&mut self, command: Command) -> Result<Reply> {
        let mut awaited = self.submit(&Arc::new(Caller::admin()), command);
        self.settle();
        awaited.try_take().expect("the command has been answered")
    }
}

#[derive(Default)]
pub(crate) struct SimClock {
    /// Time passed, and how far the wall clock has been moved.
    state: Mutex<(Duration, i64)>,
}

impl SimClock {
    pub fn pass(&self, time: Duration) {
        self.state.lock().0 += time;
    }

    pub fn move_wall(&self, micros: i64) {
        self.state.lock().1 += micros;
    }
}

impl Clock for SimClock {
    fn wall_micros(&self) -> i64 {
        let (elapsed, moved) = *self.state.lock();
        EPOCH + elapsed.as_micros() as i64 + moved
    }

    fn elapsed(&self) -> Duration {
        self.state.lock().0
    }
}

/// Holds jobs until the simulation, or an engine that cannot go on without them, runs them.
#[derive(Default)]
pub(crate) struct SimCrew {
    lanes: Mutex<[VecDeque<Job>; Lane::ALL.len()]>,
}

impl SimCrew {
    /// False if the lane is empty.
    pub fn run_one(&self, lane: Lane) -> bool {
        let job = self.lanes.lock()[lane as usize].pop_front();
        job.map(|job| job()).is_some()
    }
}

impl Crew for SimCrew {
    fn start(&self, lane: Lane, job: Job) {
        self.lanes.lock()[lane as usize].push_back(job);
    }

    fn finish(&self, lane: Lane) {
        while self.run_one(lane) {}
    }

    fn wake_engine(&self) {}
}

//! The benchmark's workloads, over any queue, so that peers are measured by the same code.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use serde::Serialize;
use tapebus::{Bus, Delivery, Json, Message, Registration};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, LocalSet};

/// A run of publishes ends here, short of the bus's limit on unfinished messages.
const MOST_UNFINISHED: u32 = 850_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Workload {
    /// A confirmed publish
    Publish,
    /// Publish, deliver and a confirmed completion, with at most four for each caller unfinished
    Task,
}

pub trait Queue: 'static {
    type Job;

    /// Returns once the message is on disk.
    async fn publish(&self, id: Option<String>, payload: String) -> Result<()>;
    /// Starts handing out messages, at most `handlers` at a time, each once its lease is on disk.
    async fn subscribe(
        &self,
        handlers: u32,
    ) -> Result<impl AsyncFnMut() -> Option<Self::Job> + 'static>;
    fn payload(job: &Self::Job) -> &str;
    /// Returns once the completion is on disk.
    async fn complete(&self, job: Self::Job) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub workload: Workload,
    pub callers: u32,
    pub duration: Duration,
    pub bytes: usize,
    pub random_ids: bool,
    /// Publishes this many a second, whether or not the queue keeps up. Otherwise each caller
    /// publishes again as soon as it is answered.
    pub per_second: Option<u32>,
}

#[derive(Serialize)]
pub struct Measured {
    pub operations: u64,
    pub per_second: f64,
    pub p50_us: u64,
    pub p99_us: u64,
}

impl Measured {
    pub fn of(latencies: &Histogram<u64>, elapsed: Duration) -> Self {
        Self {
            operations: latencies.len(),
            per_second: (latencies.len() as f64 / elapsed.as_secs_f64()).round(),
            p50_us: latencies.value_at_quantile(0.5),
            p99_us: latencies.value_at_quantile(0.99),
        }
    }
}

struct Run<Q> {
    load: Load,
    queue: Q,
    text: String,
    started: Instant,
    /// How many more tasks may be unfinished.
    room: Semaphore,
    latencies: RefCell<Histogram<u64>>,
}

/// A payload starts with the microsecond at which it was published, in a field of fixed width.
const STAMP: std::ops::Range<usize> = 7..19;
/// The finest that tokio's timers go.
const TICK: Duration = Duration::from_millis(1);

impl Load {
    pub async fn run<Q: Queue>(self, queue: Q) -> Result<Measured> {
        let text = std::iter::repeat_with(fastrand::alphanumeric);
        let run = Rc::new(Run {
            load: self,
            queue,
            text: text.take(self.bytes.saturating_sub(STAMP.end + 12)).collect(),
            started: Instant::now(),
            room: Semaphore::new(self.most_unfinished() as usize),
            latencies: Histogram::new(3)?.into(),
        });
        LocalSet::new().run_until(run.clone().drive()).await?;
        Ok(Measured::of(&run.latencies.borrow(), run.started.elapsed()))
    }

    fn most_unfinished(self) -> u32 {
        if self.per_second.is_some() { MOST_UNFINISHED } else { 4 * self.callers }
    }
}

impl<Q: Queue> Run<Q> {
    async fn drive(self: Rc<Self>) -> Result<()> {
        let finishing = async {
            let publishers = match self.load.per_second {
                Some(per_second) => self.publish_at(per_second).await?,
                None => self.publish_flat_out(),
            };
            publishers.join_all().await.into_iter().collect::<Result<()>>()?;
            Ok(self.room.acquire_many(self.load.most_unfinished()).await.map(drop)?)
        };
        match self.load.workload {
            Workload::Publish => finishing.await,
            Workload::Task => tokio::select! {
                finished = finishing => finished,
                failed = self.clone().handle() => failed,
            },
        }
    }

    fn publish_flat_out(self: &Rc<Self>) -> JoinSet<Result<()>> {
        let mut callers = JoinSet::new();
        for run in std::iter::repeat_n(self.clone(), self.load.callers as usize) {
            callers.spawn_local(async move {
                while run.started.elapsed() < run.load.duration && !run.has_filled_the_bus() {
                    run.publish(None).await?;
                }
                Ok(())
            });
        }
        callers
    }

    /// Latency counts from when a publish was due, so that a stall shows in all that it held up.
    async fn publish_at(self: &Rc<Self>, per_second: u32) -> Result<JoinSet<Result<()>>> {
        let (mut calls, mut made) = (JoinSet::new(), 0);
        let mut ticks = tokio::time::interval_at(self.started.into(), TICK);
        loop {
            let due = ticks.tick().await.into_std() - self.started;
            if due >= self.load.duration || self.has_filled_the_bus() {
                return Ok(calls);
            }
            let wanted = (due.as_secs_f64() * f64::from(per_second)) as u64;
            for _ in std::mem::replace(&mut made, wanted)..wanted {
                let run = self.clone();
                calls.spawn_local(async move { run.publish(Some(due.as_micros() as u64)).await });
            }
            while let Some(published) = calls.try_join_next() {
                published??;
            }
        }
    }

    fn has_filled_the_bus(&self) -> bool {
        self.load.workload == Workload::Publish
            && self.latencies.borrow().len() >= MOST_UNFINISHED.into()
    }

    async fn publish(&self, due: Option<u64>) -> Result<()> {
        if self.load.workload == Workload::Task {
            self.room.acquire().await?.forget();
        }
        let id = self.load.random_ids.then(|| format!("{:032x}", fastrand::u128(..)));
        let stamp = due.unwrap_or_else(|| self.micros());
        let payload = [&format!(r#"{{"at":"{stamp:012}","text":""#), &*self.text, "\"}"].concat();
        self.queue.publish(id, payload).await?;
        if self.load.workload == Workload::Publish {
            self.record_since(stamp)?;
        }
        Ok(())
    }

    /// Ends only with an error.
    async fn handle(self: Rc<Self>) -> Result<()> {
        let (mut next, mut handlers) =
            (self.queue.subscribe(self.load.callers).await?, JoinSet::new());
        loop {
            tokio::select! {
                biased;
                job = next() => drop(handlers.spawn_local(self.clone().complete(job.context("the queue stopped")?))),
                Some(handled) = handlers.join_next() => handled??,
            }
        }
    }

    async fn complete(self: Rc<Self>, job: Q::Job) -> Result<()> {
        let stamp = Q::payload(&job)[STAMP].parse()?;
        self.queue.complete(job).await?;
        self.room.add_permits(1);
        self.record_since(stamp)
    }

    fn micros(&self) -> u64 {
        self.started.elapsed().as_micros() as u64
    }

    fn record_since(&self, stamp: u64) -> Result<()> {
        Ok(self.latencies.borrow_mut().record(self.micros() - stamp)?)
    }
}

/// The bus, through its public API.
pub struct Tapebus {
    bus: Bus,
    /// Of this run alone, so that what an earlier one left is not counted.
    capability: String,
}

impl Tapebus {
    pub fn new(bus: Bus) -> Self {
        Self { bus, capability: format!("bench-{:08x}", fastrand::u32(..)) }
    }
}

impl Queue for Tapebus {
    type Job = Delivery;

    async fn publish(&self, id: Option<String>, payload: String) -> Result<()> {
        let message =
            Message::to(&self.capability, payload.parse::<Json>()?).with_id(id.unwrap_or_default());
        Ok(self.bus.publish(message).await.map(drop)?)
    }

    async fn subscribe(
        &self,
        handlers: u32,
    ) -> Result<impl AsyncFnMut() -> Option<Delivery> + 'static> {
        let mut inbox = self
            .bus
            .connect(
                Registration::new(&self.capability)
                    .capability(&self.capability)
                    .concurrency(handlers),
            )
            .await?;
        Ok(async move || inbox.next_delivery().await)
    }

    fn payload(job: &Delivery) -> &str {
        job.message().payload.as_str()
    }

    async fn complete(&self, job: Delivery) -> Result<()> {
        Ok(job.complete(Json::default()).await?)
    }
}

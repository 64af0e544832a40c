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
const MOST_UNFINISHED: u64 = 850_000;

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
}

#[derive(Serialize)]
pub struct Measured {
    pub operations: u64,
    pub per_second: f64,
    pub p50_us: u64,
    pub p99_us: u64,
}

impl Measured {
    /// The run with the median rate. Only the side-by-side benchmarks repeat runs.
    #[allow(dead_code)]
    pub fn median(mut runs: Vec<Self>) -> Self {
        runs.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
        runs.swap_remove(runs.len() / 2)
    }
}

struct Run<Q> {
    load: Load,
    queue: Q,
    started: Instant,
    unfinished: Semaphore,
    latencies: RefCell<Histogram<u64>>,
}

/// A payload starts with the microsecond at which it was published, in a field of fixed width.
const STAMP: std::ops::Range<usize> = 7..19;

impl Load {
    pub async fn run<Q: Queue>(self, queue: Q) -> Result<Measured> {
        let unfinished = Semaphore::new(4 * self.callers as usize);
        let run = Rc::new(Run {
            load: self,
            queue,
            started: Instant::now(),
            unfinished,
            latencies: Histogram::new(3)?.into(),
        });
        LocalSet::new().run_until(run.clone().drive()).await?;
        let (elapsed, latencies) = (run.started.elapsed(), run.latencies.borrow());
        Ok(Measured {
            operations: latencies.len(),
            per_second: (latencies.len() as f64 / elapsed.as_secs_f64()).round(),
            p50_us: latencies.value_at_quantile(0.5),
            p99_us: latencies.value_at_quantile(0.99),
        })
    }
}

impl<Q: Queue> Run<Q> {
    async fn drive(self: Rc<Self>) -> Result<()> {
        let mut publishers = JoinSet::new();
        (0..self.load.callers).for_each(|_| drop(publishers.spawn_local(self.clone().publish())));
        let finishing = async {
            publishers.join_all().await.into_iter().collect::<Result<()>>()?;
            Ok(self.unfinished.acquire_many(4 * self.load.callers).await.map(drop)?)
        };
        match self.load.workload {
            Workload::Publish => finishing.await,
            Workload::Task => tokio::select! {
                finished = finishing => finished,
                failed = self.clone().handle() => failed,
            },
        }
    }

    async fn publish(self: Rc<Self>) -> Result<()> {
        let Load { workload, duration, bytes, random_ids, .. } = self.load;
        let text: String = std::iter::repeat_with(fastrand::alphanumeric)
            .take(bytes.saturating_sub(STAMP.end + 12))
            .collect();
        while self.started.elapsed() < duration {
            match workload {
                Workload::Task => self.unfinished.acquire().await?.forget(),
                Workload::Publish if self.latencies.borrow().len() >= MOST_UNFINISHED => break,
                Workload::Publish => {}
            }
            let (id, stamp) =
                (random_ids.then(|| format!("{:032x}", fastrand::u128(..))), self.micros());
            self.queue
                .publish(id, [&format!(r#"{{"at":"{stamp:012}","text":""#), &*text, "\"}"].concat())
                .await?;
            if workload == Workload::Publish {
                self.record_since(stamp)?;
            }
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
        self.unfinished.add_permits(1);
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

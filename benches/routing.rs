//! The cost of routing a message, as agents and waiting messages multiply: `cargo bench --bench routing`.
//!
//! Messages go in batches, so that the disk is a small part of the time.

use std::time::Instant;

use tapebus::{Bus, Command, Json, Message, Registration, Result};
use tokio::sync::mpsc;

const BATCH: usize = 2000;
const BATCHES: usize = 20;
const ROUNDS: usize = 7;

struct Setting {
    bus: Bus,
    completed: mpsc::UnboundedReceiver<()>,
    _directory: tempfile::TempDir,
}

impl Setting {
    async fn new(agents: usize, waiting: usize) -> Result<Self> {
        let directory = tempfile::tempdir().expect("a scratch directory");
        let bus = Bus::builder(&directory)
            .configure(|settings| settings.max_unfinished = 2_000_000)
            .open()
            .await?;
        for _ in 0..waiting / BATCH {
            bus.publish_all(vec![Message::to("absent", Json::default()); BATCH]).await?;
        }
        let (report, completed) = mpsc::unbounded_channel();
        for number in 0..agents {
            let mut inbox = bus
                .connect(
                    Registration::new(format!("agent-{number}"))
                        .capability("work")
                        .concurrency(BATCH as u32),
                )
                .await?;
            let report = report.clone();
            tokio::spawn(async move {
                while let Some(delivery) = inbox.next_delivery().await {
                    drop(
                        delivery
                            .submit(Command::Complete {
                                lease: delivery.lease(),
                                result: Json::default(),
                                send: Vec::new(),
                                context: None,
                            })
                            .await,
                    );
                    report.send(()).expect("the benchmark is listening");
                }
            });
        }
        Ok(Self { bus, completed, _directory: directory })
    }

    /// Microseconds to publish, route, deliver and complete one message.
    async fn measure(&mut self) -> Result<f64> {
        let started = Instant::now();
        for _ in 0..BATCHES {
            self.bus.publish_all(vec![Message::to("work", Json::default()); BATCH]).await?;
            for _ in 0..BATCH {
                self.completed.recv().await;
            }
        }
        // It is answered after every completion.
        self.bus.scopes().await?;
        Ok(started.elapsed().as_secs_f64() * 1e6 / (BATCH * BATCHES) as f64)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut settings = Vec::new();
    for (agents, waiting) in [(10, 0), (10_000, 0), (10, 1_000_000)] {
        settings.push((agents, waiting, Setting::new(agents, waiting).await?, Vec::new()));
    }
    for _ in 0..ROUNDS {
        for (.., setting, costs) in &mut settings {
            costs.push(setting.measure().await?);
        }
    }
    println!(
        "| Agents | Waiting for an absent capability | µs a message | Ratio |\n|--:|--:|--:|--:|"
    );
    let mut base = None;
    for (agents, waiting, setting, mut costs) in settings {
        costs.sort_by(f64::total_cmp);
        let cost = costs[ROUNDS / 2];
        println!("| {agents} | {waiting} | {cost:.2} | {:.2} |", cost / *base.get_or_insert(cost));
        setting.bus.close().await?;
    }
    Ok(())
}

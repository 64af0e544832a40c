//! The process that the drill kills. It prints each thing that the bus confirms or delivers.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use tapebus::{Bus, Delivery, Message, Registration, json};
use tokio::task::JoinSet;

const CALLERS: u32 = 16;
/// It ends by itself, should the drill die without killing it.
const MESSAGES_PER_CALLER: u32 = 20_000;

#[derive(Args)]
pub struct Load {
    directory: PathBuf,
    round: u64,
}

pub fn payload_of(id: &str) -> serde_json::Value {
    json!(id.repeat(40))
}

impl Load {
    pub async fn run(self) -> Result<()> {
        // Often, so that kills land in checkpoints too.
        let bus = Bus::builder(&self.directory)
            .configure(|settings| settings.checkpoint_bytes = 1 << 18)
            .open()
            .await?;
        let mut inbox = bus
            .connect(Registration::new("drill").capability("drill").concurrency(CALLERS))
            .await?;
        let mut publishers = JoinSet::new();
        for caller in 0..CALLERS {
            publishers.spawn(publish(bus.clone(), format!("{}-{caller}", self.round)));
        }
        loop {
            tokio::select! {
                Some(delivery) = inbox.next_delivery() => drop(tokio::spawn(handle(delivery))),
                Some(ended) = publishers.join_next() => return ended?,
            }
        }
    }
}

async fn publish(bus: Bus, prefix: String) -> Result<()> {
    for id in (0..MESSAGES_PER_CALLER).map(|number| format!("{prefix}-{number}")) {
        println!(
            "published {}",
            bus.publish(Message::to("drill", payload_of(&id)).with_id(id)).await?.id
        );
    }
    Ok(())
}

async fn handle(delivery: Delivery) {
    let id = &delivery.message().id;
    println!("started {id}");
    if delivery.complete(json!(id)).await.is_ok() {
        println!("completed {id}");
    }
}

//! A server with many agents, each on a connection of its own.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tapebus::{Agent, Delivery, Message, json};
use tokio::task::JoinSet;

use crate::servers::Started;

const AGENTS: usize = 1000;

pub async fn run(duration: Duration) -> Result<()> {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )?;
    let ((server, bus), mut agents) = (Started::tapebus("").await?, JoinSet::new());
    for number in 0..AGENTS {
        agents.spawn(
            Agent::new(format!("agent-{number}"))
                .capability("work")
                .handle(|_: Delivery| async { Ok(json!(null)) })
                .run(bus.clone()),
        );
    }
    while bus.status().await?.agents.len() < AGENTS {
        ensure!(agents.try_join_next().is_none(), "an agent could not connect");
    }
    let (started, mut callers) = (Instant::now(), JoinSet::new());
    for (bus, message) in
        std::iter::repeat_n((bus.clone(), Message::to("work", json!("x".repeat(1022)))), 256)
    {
        callers.spawn(async move {
            while started.elapsed() < duration {
                bus.request(message.clone()).await?;
            }
            anyhow::Ok(())
        });
    }
    callers.join_all().await.into_iter().collect::<Result<()>>()?;
    let (status, peak) = (bus.status().await?, server.peak_memory()?);
    let per_second = status.messages.done as f64 / started.elapsed().as_secs_f64();
    println!(
        "\n{} agents connected, 256 callers: {per_second:.0} requests a second; the server's peak memory {peak}",
        status.agents.len()
    );
    Ok(())
}

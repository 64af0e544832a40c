//! Runs `tapebus serve`, Redis Streams and NATS JetStream in turn on loopback, on the same work.
//!
//! `cargo bench --bench server [-- SECONDS]`, with `redis-server` and `nats-server` on the `PATH`.

mod nats;
mod redis;
#[path = "../../tools/cli/bench/workload.rs"]
mod workload;

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tapebus::{Agent, Bus, Delivery, Message, json};
use tempfile::TempDir;
use tokio::task::JoinSet;

use self::nats::Nats;
use self::redis::Redis;
use self::workload::{Load, Measured, Tapebus, Workload};

const ROUNDS: usize = 3;
const AGENTS: usize = 1000;

/// A server in a scratch directory, on a free port.
struct Started {
    process: Child,
    address: String,
    directory: TempDir,
}

impl Started {
    /// `{port}` in an argument stands for the port.
    async fn new(program: &str, arguments: &str) -> Result<Self> {
        let (directory, address) =
            (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0")?.local_addr()?);
        let mut command = Command::new(program);
        command
            .args(arguments.replace("{port}", &address.port().to_string()).split(' '))
            .current_dir(&directory);
        let process = command
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .with_context(|| format!("cannot run {program}"))?;
        let (started, deadline) = (
            Self { process, address: address.to_string(), directory },
            Instant::now() + Duration::from_secs(10),
        );
        while TcpStream::connect(address).is_err() {
            ensure!(Instant::now() < deadline, "{program} does not listen");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
        Ok(started)
    }

    async fn tapebus() -> Result<(Self, Bus)> {
        let started =
            Self::new(env!("CARGO_BIN_EXE_tapebus"), "serve --bus bus --listen 127.0.0.1:{port}")
                .await?;
        let bus = Bus::builder(started.directory.path().join("bus")).join(true).open().await?;
        Ok((started, bus))
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let duration = Duration::from_secs_f64(
        std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(3.0),
    );
    println!(
        "| Callers | tapebus tasks/s | Redis | Ratio | NATS, not syncing | Ratio |\n|--:|--:|--:|--:|--:|--:|"
    );
    for callers in [1, 64, 256] {
        let (load, mut runs) = (
            Load { workload: Workload::Task, callers, duration, bytes: 1024, random_ids: false },
            [vec![], vec![], vec![]],
        );
        for _ in 0..ROUNDS {
            let (server, bus) = Started::tapebus().await?;
            runs[0].push(load.run(Tapebus::new(bus)).await?);
            drop(server);
            let options = "--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always --auto-aof-rewrite-percentage 0 --save ";
            let server = Started::new("redis-server", options).await?;
            runs[1].push(load.run(Redis::connect(&server.address).await?).await?);
            drop(server);
            let server = Started::new(
                "nats-server",
                "--addr 127.0.0.1 --port {port} --jetstream --store_dir .",
            )
            .await?;
            runs[2].push(load.run(Nats::connect(&server.address).await?).await?);
        }
        let [ours, redis, nats] = runs.map(|runs| Measured::median(runs).per_second);
        println!(
            "| {callers} | {ours:.0} | {redis:.0} | {:.2} | {nats:.0} | {:.2} |",
            ours / redis,
            ours / nats
        );
    }
    many_agents(duration).await
}

/// Each agent has a connection of its own.
async fn many_agents(duration: Duration) -> Result<()> {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )?;
    let ((server, bus), mut agents) = (Started::tapebus().await?, JoinSet::new());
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
    let (status, memory) = (
        bus.status().await?,
        std::fs::read_to_string(format!("/proc/{}/status", server.process.id()))?,
    );
    let peak =
        memory.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no peak")?.trim();
    let per_second = status.messages.done as f64 / started.elapsed().as_secs_f64();
    println!(
        "\n{} agents connected, 256 callers: {per_second:.0} requests a second; the server's peak memory {peak}",
        status.agents.len()
    );
    Ok(())
}

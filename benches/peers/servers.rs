//! Starting each server on loopback.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tapebus::Bus;
use tempfile::TempDir;

/// A server in a scratch directory, on a free port.
pub struct Started {
    process: Child,
    pub address: String,
    directory: TempDir,
}

impl Started {
    /// `{port}` in an argument stands for the port.
    async fn new(directory: TempDir, program: &str, arguments: &str) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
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

    /// `settings` is the text of its `tapebus.toml`.
    pub async fn tapebus(settings: &str) -> Result<(Self, Bus)> {
        let directory = tempfile::tempdir()?;
        std::fs::write(directory.path().join("tapebus.toml"), settings)?;
        let arguments = "serve --bus . --listen 127.0.0.1:{port}";
        let started = Self::new(directory, env!("CARGO_BIN_EXE_tapebus"), arguments).await?;
        let bus = Bus::builder(&started.directory).join(true).open().await?;
        Ok((started, bus))
    }

    /// It never rewrites its log, which spares it the fork.
    pub async fn redis() -> Result<Self> {
        let arguments = "--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always --auto-aof-rewrite-percentage 0 --save ";
        Self::new(tempfile::tempdir()?, "redis-server", arguments).await
    }

    pub async fn nats() -> Result<Self> {
        let arguments = "--addr 127.0.0.1 --port {port} --jetstream --store_dir .";
        Self::new(tempfile::tempdir()?, "nats-server", arguments).await
    }

    pub fn peak_memory(&self) -> Result<String> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        Ok(peak.context("no peak")?.trim().into())
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

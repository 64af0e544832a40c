//! Opening time, query time, memory and disk use as a bus grows: `cargo bench --bench scale [-- MILLIONS...]`.
//!
//! Each figure comes from a process of its own. The default of 1 and 10 million needs 15 GB in `TMPDIR`.

mod watching;
#[path = "../../tools/cli/bench/workload.rs"]
#[allow(dead_code)]
mod workload;

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getpid, kill_process};
use tapebus::{Bus, Message, json};

use self::workload::{Load, Tapebus, Workload};

const SECOND_OF_TASKS: Load = Load {
    workload: Workload::Task,
    callers: 256,
    duration: Duration::from_secs(1),
    bytes: 1024,
    random_ids: true,
    per_second: None,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<String> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["fill", directory, count] => fill_and_crash(directory, count.parse()?).await,
        ["open", directory] => open(directory).await,
        ["watch", directory] => watching::run(directory).await,
        ["queue", directory] => queue(directory, None).await,
        ["children", directory] => queue(directory, Some("parent")).await,
        ["steady", directory] => steady(directory).await,
        [] => all(&["1", "10"]),
        ref millions => all(millions),
    }
}

fn all(millions: &[&str]) -> Result<()> {
    let run = |phase: &str, directory: &Path, count: Option<f64>| {
        let status = Command::new(std::env::current_exe()?)
            .arg(phase)
            .arg(directory)
            .args(count.map(|count| count.to_string()))
            .status()?;
        ensure!(
            status.success() || (phase == "fill" && status.signal() == Some(9)),
            "{phase} ended with {status}"
        );
        Ok(())
    };
    let directory = tempfile::tempdir()?;
    for millions in millions {
        run("fill", directory.path(), Some(millions.parse::<f64>()? * 1e6))?;
        run("open", directory.path(), None)?;
    }
    run("watch", directory.path(), None)?;
    drop(directory);
    ["queue", "children", "steady"]
        .into_iter()
        .try_for_each(|phase| run(phase, tempfile::tempdir()?.path(), None))
}

/// It dies in the middle of its load.
async fn fill_and_crash(directory: &str, count: u64) -> Result<()> {
    let (bus, mut per_second) = (Bus::open(directory).await?, 0.0);
    watching::plant_trace(&bus).await?;
    while bus.status().await?.messages.done < count {
        per_second = SECOND_OF_TASKS.run(Tapebus::new(bus.clone())).await?.per_second;
    }
    println!(
        "filling: {per_second} tasks in the last second, peak memory {} MiB",
        memory("VmHWM")? >> 20
    );
    let _ = tokio::time::timeout(
        SECOND_OF_TASKS.duration / 2,
        SECOND_OF_TASKS.run(Tapebus::new(bus.clone())),
    )
    .await;
    Ok(kill_process(getpid(), Signal::KILL)?)
}

async fn open(directory: &str) -> Result<()> {
    let started = Instant::now();
    let bus = Bus::open(directory).await?;
    let done = bus.status().await?.messages.done;
    let (elapsed, peak) = (started.elapsed(), memory("VmHWM")? >> 20);
    println!(
        "{done} finished, {} MiB on disk: opened after the crash in {elapsed:.2?}, peak memory {peak} MiB",
        disk(directory.as_ref())? >> 20
    );
    Ok(())
}

/// It counts from 250,000 messages on, by when the caches are full.
async fn queue(directory: &str, parent: Option<&str>) -> Result<()> {
    let (bus, mut message) =
        (Bus::open(directory).await?, Message::to("absent", json!("x".repeat(1000))));
    bus.publish(message.clone().with_id("parent")).await?;
    message.parent_id = parent.map(Into::into);
    let mut at_first = 0;
    for thousands in 1..=850 {
        ensure!(bus.publish_all(vec![message.clone(); 1000]).await?.refused.is_none());
        at_first = if thousands == 250 { memory("VmRSS")? } else { at_first };
    }
    let kind = if parent.is_some() { "with a parent" } else { "with no parent" };
    println!(
        "unfinished messages {kind}: {} bytes for each",
        (memory("VmRSS")? - at_first) / 600_000
    );
    Ok(())
}

async fn steady(directory: &str) -> Result<()> {
    let bus = Bus::builder(directory)
        .configure(|settings| settings.retention = Duration::from_secs(5))
        .open()
        .await?;
    for second in 1..=60 {
        let per_second = SECOND_OF_TASKS.run(Tapebus::new(bus.clone())).await?.per_second;
        if second % 10 == 0 {
            println!(
                "5 s of retention, after {second} s: {} MiB on disk, of it {} MiB log; {} finished held; {per_second} tasks a second",
                disk(directory.as_ref())? >> 20,
                disk(&Path::new(directory).join("log"))? >> 20,
                bus.status().await?.messages.done,
            );
        }
    }
    tokio::time::sleep(Duration::from_secs(12)).await;
    println!("after 12 s of silence: {} MiB on disk", disk(directory.as_ref())? >> 20);
    Ok(())
}

fn memory(field: &str) -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find(|line| line.starts_with(field))
        .and_then(|line| line.split_whitespace().nth(1));
    Ok(line.context("no such field")?.parse::<u64>()? << 10)
}

/// A segment may be deleted between being listed and being measured.
fn disk(directory: &Path) -> Result<u64> {
    let size = |entry: fs::DirEntry| {
        if entry.path().is_dir() {
            disk(&entry.path())
        } else {
            Ok(entry.metadata().map_or(0, |file| file.len()))
        }
    };
    fs::read_dir(directory)?.map(|entry| size(entry?)).sum()
}

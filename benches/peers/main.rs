//! Runs tapebus and its peers in turn on the same work, and prints medians and ratios.
//!
//! `cargo bench --bench peers [-- WORD...]` runs the rows whose names have all the words. The server
//! rows need `redis-server` and `nats-server` on the `PATH`. The Python rows need `python3` there
//! to have tapebus, honker and redis. `TMPDIR` chooses the disk.

mod crowd;
mod logs;
mod nats;
mod redis;
mod servers;
mod sqlite;
mod system;
#[path = "../../tools/cli/bench/workload.rs"]
mod workload;

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use self::system::System::{self, Disk, Embedded, Nats, Okaywal, Redis, Server, Sqlite};
use self::workload::{Load, Measured, Workload};

const ROUNDS: usize = 3;
const BRIEF: Duration = Duration::from_secs(3);
/// Long enough for several rounds of compaction.
const STEADY: Duration = Duration::from_secs(20);
const LONG: Duration = Duration::from_secs(30);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let is_wanted = |name: &str| words.iter().all(|word| name.contains(word));
    let publishes = |callers| Load { workload: Workload::Publish, ..tasks(callers) };
    let random = Load { random_ids: true, duration: LONG, ..tasks(64) };

    println!("| Work | tapebus /s | Peer | Its /s | Ratio |\n|---|--:|---|--:|--:|");
    for (name, load, systems) in [
        ("Embedded tasks, 1 caller", tasks(1), &[Embedded, Sqlite][..]),
        ("Embedded tasks, 64 callers", tasks(64), &[Embedded, Sqlite]),
        ("Embedded tasks, 256 callers", tasks(256), &[Embedded, Sqlite]),
        ("Embedded, random ids for 30 s", random, &[Embedded, Sqlite]),
        ("Embedded publishes, 1 caller", publishes(1), &[Embedded, Disk]),
        ("Embedded publishes, 64 callers", publishes(64), &[Embedded, Sqlite, Okaywal]),
        ("Server tasks, 1 caller", tasks(1), &[Server, Redis, Nats]),
        ("Server tasks, 64 callers", tasks(64), &[Server, Redis, Nats]),
        ("Server tasks, 256 callers", tasks(256), &[Server, Redis, Nats]),
    ] {
        if is_wanted(name) {
            let rates = medians(load, systems, |run| run.per_second).await?;
            for (peer, rate) in systems.iter().zip(&rates).skip(1) {
                let (ours, peer) = (rates[0], peer.name());
                println!("| {name} | {ours} | {peer} | {rate} | {:.2} |", ours / rate);
            }
        }
    }

    println!("\n| Work | Tasks/s | tapebus p99 µs | Peer | Its p99 µs |\n|---|--:|--:|---|--:|");
    for (name, ours, peer) in
        [("Embedded latency", Embedded, Sqlite), ("Server latency", Server, Redis)]
    {
        if is_wanted(name) {
            let half = medians(tasks(256), &[peer], |run| run.per_second).await?[0] as u32 / 2;
            let load = Load { per_second: Some(half), duration: STEADY, ..tasks(256) };
            let p99 = medians(load, &[ours, peer], |run| run.p99_us as f64).await?;
            println!("| {name} | {half} | {} | {} | {} |", p99[0], peer.name(), p99[1]);
        }
    }

    if is_wanted("Server crowd") {
        crowd::run(BRIEF).await?;
    }
    if is_wanted("Python") {
        println!();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/python.py");
        ensure!(Command::new("python3").arg(script).status()?.success(), "{script} failed");
    }
    Ok(())
}

fn tasks(callers: u32) -> Load {
    let (workload, duration) = (Workload::Task, BRIEF);
    Load { workload, callers, duration, bytes: 1024, random_ids: false, per_second: None }
}

/// The systems take turns, so that a slow spell of the machine falls on all of them.
async fn medians(load: Load, systems: &[System], figure: fn(Measured) -> f64) -> Result<Vec<f64>> {
    let mut figures = vec![Vec::new(); systems.len()];
    for _ in 0..ROUNDS {
        for (system, figures) in systems.iter().zip(&mut figures) {
            figures.push(figure(system.run(load).await?));
        }
    }
    figures.iter_mut().for_each(|figures| figures.sort_by(f64::total_cmp));
    Ok(figures.iter().map(|figures| figures[ROUNDS / 2]).collect())
}

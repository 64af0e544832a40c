//! Runs tapebus and a well-tuned SQLite queue in turn on the same work, and prints medians and ratios.
//!
//! `cargo bench --bench peers [-- SECONDS]`. Set `TMPDIR` to choose the disk.

mod sqlite;
#[path = "../../tools/cli/bench/workload.rs"]
mod workload;

use std::time::Duration;

use anyhow::Result;
use tapebus::Bus;

use self::sqlite::Sqlite;
use self::workload::{Load, Measured, Tapebus, Workload};

const ROUNDS: usize = 3;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let duration = Duration::from_secs_f64(
        std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(3.0),
    );
    println!(
        "| Work | Callers | tapebus /s | SQLite /s | Ratio | tapebus p99 µs | SQLite p99 µs |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    for (workload, callers, random_ids) in [
        (Workload::Task, 1, false),
        (Workload::Task, 64, false),
        (Workload::Task, 256, false),
        (Workload::Task, 64, true),
        (Workload::Publish, 1, false),
        (Workload::Publish, 64, false),
    ] {
        let load = Load { workload, callers, duration, bytes: 1024, random_ids };
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let directory = tempfile::tempdir()?;
            ours.push(load.run(Tapebus::new(Bus::open(&directory).await?)).await?);
            drop(directory);
            let directory = tempfile::tempdir()?;
            theirs.push(load.run(Sqlite::open(directory.path())?).await?);
        }
        let (ours, theirs) = (Measured::median(ours), Measured::median(theirs));
        println!(
            "| {workload:?}{} | {callers} | {:.0} | {:.0} | {:.2} | {} | {} |",
            if random_ids { ", random ids" } else { "" },
            ours.per_second,
            theirs.per_second,
            ours.per_second / theirs.per_second,
            ours.p99_us,
            theirs.p99_us,
        );
    }
    Ok(())
}

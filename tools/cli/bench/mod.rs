mod workload;

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use tapebus::Bus;

use self::workload::{Load, Tapebus, Workload};
use crate::cli::options::{Global, scratch_directory, seconds};

#[derive(Args)]
pub struct Bench {
    /// What one operation is
    #[arg(long, value_enum, default_value = "task")]
    workload: Workload,
    /// How many callers publish at once; for tasks, as many again handle
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    callers: u32,
    /// How long to run
    #[arg(long, default_value = "3", value_parser = seconds)]
    seconds: Duration,
    /// The size of each payload
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(..=1 << 28))]
    bytes: u32,
    /// Give each message a random id, as callers who choose their own do
    #[arg(long)]
    random_ids: bool,
    /// Publish this many a second, and count latency from when each was due [default: flat out]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,
}

impl Bench {
    pub async fn run(self, global: &Global) -> Result<()> {
        let scratch = scratch_directory("bench")?;
        let bus = if global.bus.is_some() {
            global.open_or_create().await?
        } else {
            Bus::open(&scratch).await?
        };
        let Self { workload, callers, seconds: duration, bytes, random_ids, rate: per_second } =
            self;
        let load =
            Load { workload, callers, duration, bytes: bytes as usize, random_ids, per_second };
        let measured = load.run(Tapebus::new(bus.clone())).await?;
        bus.close().await?;
        Ok(global.print(&measured, |measured| {
            let workload::Measured { operations, per_second, p50_us, p99_us } = measured;
            vec![format!("{operations} operations, {per_second:.0} a second; p50 {p50_us} µs, p99 {p99_us} µs")]
        })?)
    }
}

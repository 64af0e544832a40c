use anyhow::Result;
use tapebus::Bus;

use crate::logs;
use crate::nats::Nats;
use crate::redis::Redis;
use crate::servers::Started;
use crate::sqlite::Sqlite;
use crate::workload::{Load, Measured, Tapebus};

/// At a fixed rate the bus keeps history this briefly, so that it compacts during the run.
const BRIEF_RETENTION: &str = r#"retention = "5s""#;

#[derive(Clone, Copy, Debug)]
pub enum System {
    Embedded,
    Server,
    Sqlite,
    Okaywal,
    Disk,
    Redis,
    Nats,
}

impl System {
    pub fn name(self) -> &'static str {
        match self {
            Self::Embedded | Self::Server => "tapebus",
            Self::Sqlite => "SQLite",
            Self::Okaywal => "okaywal",
            Self::Disk => "the disk",
            Self::Redis => "Redis",
            Self::Nats => "NATS, not syncing",
        }
    }

    /// Each run starts from an empty directory.
    pub async fn run(self, load: Load) -> Result<Measured> {
        // Freeing the last run's files is not this one's cost.
        rustix::fs::sync();
        let scratch = tempfile::tempdir()?;
        let (directory, settings) =
            (scratch.path(), load.per_second.map_or("", |_| BRIEF_RETENTION));
        match self {
            Self::Embedded => {
                std::fs::write(directory.join("tapebus.toml"), settings)?;
                load.run(Tapebus::new(Bus::open(directory).await?)).await
            }
            Self::Sqlite => load.run(Sqlite::open(directory)?).await,
            Self::Okaywal => logs::okaywal(load, directory),
            Self::Disk => logs::disk(load, directory),
            Self::Server => {
                let (_server, bus) = Started::tapebus(settings).await?;
                load.run(Tapebus::new(bus)).await
            }
            Self::Redis => {
                let server = Started::redis().await?;
                load.run(Redis::connect(&server.address).await?).await
            }
            Self::Nats => {
                let server = Started::nats().await?;
                load.run(Nats::connect(&server.address).await?).await
            }
        }
    }
}

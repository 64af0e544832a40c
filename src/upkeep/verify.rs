use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::census::{Census, checksum};
use crate::broker::Walk;
use crate::disk::{Disk, OsDisk};
use crate::engine::{Replay, index_error, rebuild};
use crate::index::{self, IndexError};
use crate::log::{Address, Segments};
use crate::message::{Damage, Result, Seq, Settings};
use crate::stored::{Row, RowKey};

/// What [`verify`] found.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verification {
    /// How many records passed their checksums.
    pub records: u64,
    /// How many messages they hold.
    pub messages: u64,
    /// Each place that does not hold what was written there.
    pub damage: Vec<Damage>,
    /// Whether the index alone was damaged, and has been rebuilt from the log.
    pub index_rebuilt: bool,
    /// The length of a last write that was cut short and never confirmed. That is no damage.
    pub torn_bytes: u64,
}

/// Checks every record in the log, and that the index says what the log does. The bus must be closed.
pub fn verify(directory: impl AsRef<Path>) -> Result<Verification> {
    let (disk, settings) = super::open(directory.as_ref())?;
    let _lock = disk.lock()?;
    verify_disk(&disk, &settings)
}

pub(crate) fn verify_disk(disk: &Arc<dyn Disk>, settings: &Settings) -> Result<Verification> {
    let (segments, mut damage) = Segments::survey(disk.clone(), 0)?;
    let segments = Arc::new(segments);
    // With no checkpoint on the way, so that the index is judged as it was found.
    let unchanging = Settings { checkpoint_bytes: u64::MAX, ..settings.clone() };
    let index = Replay::from_checkpoint(&segments, &unchanging);
    let mark = index.as_ref().ok().and_then(|replay| replay.as_ref()?.index.written());
    let mut end = 0;
    let mut census =
        Census::take(&segments, mark.map_or(0, |mark| mark.end), Address::MAX, |frame| {
            end = frame.synced;
            Ok(())
        })?;
    damage.append(&mut census.damage);

    let is_log_whole = damage.is_empty();
    let compared = match index {
        Ok(Some(mut replay)) if is_log_whole => {
            replay.run(&segments, Address::MAX)?;
            compare(&replay, &census)
        }
        other => other.map(drop),
    };
    let index_rebuilt = match compared {
        Ok(()) => false,
        Err(IndexError::Damaged { offset, problem }) => {
            damage.push(Damage { file: disk.locate(index::FILE), offset, problem });
            is_log_whole && rebuild(&segments, end, settings)?.written().is_some()
        }
        Err(error) => return Err(index_error(&segments, error)),
    };
    Ok(Verification { damage, index_rebuilt, ..summarize(&census) })
}

/// Checks the log of a bus that is running, up to `end`, all of which is synced.
pub(crate) fn verify_running(directory: &Path, end: Address) -> Result<Verification> {
    let disk: Arc<dyn Disk> = Arc::new(OsDisk::new(directory)?);
    let attempt = || {
        let (segments, mut damage) = Segments::survey(disk.clone(), 0)?;
        let mut census = Census::take(&Arc::new(segments), end, end, |_| Ok(()))?;
        damage.append(&mut census.damage);
        Ok(Verification { damage, ..summarize(&census) })
    };
    // Only damage that is there on a second look is real.
    super::beside_a_running_bus(|| {
        attempt().and_then(|first| if first.damage.is_empty() { Ok(first) } else { attempt() })
    })
}

fn summarize(census: &Census) -> Verification {
    Verification {
        records: census.records,
        messages: census.messages(),
        damage: Vec::new(),
        index_rebuilt: false,
        torn_bytes: census.torn_bytes,
    }
}

fn compare(indexed: &Replay, logged: &Census) -> Result<(), IndexError> {
    let agree = |holds: bool, what: &str| {
        if holds {
            Ok(())
        } else {
            Err(IndexError::damaged(format!("it differs from the log in {what}")))
        }
    };
    agree(
        indexed.ledger.totals() == logged.ledger.totals()
            && indexed.ledger.finished() == logged.ledger.finished(),
        "its totals",
    )?;
    agree(
        indexed.ledger.after(Seq::MIN).eq(logged.ledger.after(Seq::MIN)),
        "the unfinished messages",
    )?;
    // When a context was last used is only a lower bound, which trimming the log can lower.
    let is_exact = |(key, _): &(&RowKey, &Row)| !matches!(key, RowKey::LastUsed(..));
    let rows = indexed.index.rows_between(None)?;
    agree(
        rows.iter().filter(is_exact).eq(logged.history.rows.iter().filter(is_exact)),
        "its contexts or agents",
    )?;
    let (mut expected, mut after) =
        (logged.history.finished.iter().map(|(seq, held)| (*seq, held.checksum)), Seq::MIN);
    loop {
        let page = indexed.index.finished_along(Walk::After(after), 4096)?;
        agree(
            page.iter().all(|entry| expected.next() == Some((entry.seq, checksum(entry)))),
            "the finished messages",
        )?;
        let Some(last) = page.last() else { break };
        after = last.seq;
    }
    agree(expected.next().is_none(), "the finished messages")?;
    indexed.index.read_ids()
}

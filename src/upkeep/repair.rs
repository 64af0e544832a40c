use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::census::{Census, Summary};
use super::verify_disk;
use crate::disk::{Disk, OsDisk, if_present};
use crate::engine::{DAMAGED_PREFIX, REPAIRING, Replay};
use crate::index;
use crate::log::{self, Address, LogCopy, Recovery, Segments};
use crate::message::{Damage, Error, Key, Result, Seq, Settings};
use crate::stored::{Body, Event, Finished, Pin, Row, RowKey, Snapshot, Totals};

/// Where the end of the log is gone, so is the last `seq`. This many are skipped, so that none is reused.
pub(super) const SEQ_GAP: u64 = 1_000_000_000;

/// What [`repair`] did.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Repair {
    /// What was wrong. If this is empty, nothing was changed.
    pub damage: Vec<Damage>,
    /// The folder that holds the damaged log and its index, untouched.
    pub original: Option<PathBuf>,
    /// How many messages the bus now holds.
    pub saved: u64,
    /// The messages that are known to be gone.
    pub lost: Vec<LostMessage>,
    /// Whether the log's start or end is gone, and so perhaps messages that left no trace.
    pub may_have_lost_more: bool,
    /// How many context versions are gone. Each now reads as an empty addition.
    pub lost_context_versions: u64,
    /// The ids of unfinished messages whose completion may be among what is gone.
    pub may_run_again: Vec<String>,
}

/// A message that could not be saved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct LostMessage {
    /// Its place in the order of publishing.
    pub seq: Seq,
    /// Its id, if that much could be read.
    pub id: Option<String>,
}

/// Makes a damaged bus open again with all that is readable, and keeps the original beside it.
///
/// It needs room for a second copy of the log. If it is cut short, the bus stays closed until it is
/// run again.
pub fn repair(directory: impl AsRef<Path>) -> Result<Repair> {
    let (disk, settings) = super::open(directory.as_ref())?;
    let _lock = disk.lock()?;
    let failed = |error| Error::io(format_args!("repair {}", disk.locate("").display()), error);
    start_over(&disk.locate("")).map_err(failed)?;
    let found = verify_disk(&disk, &settings)?;
    if found.damage.iter().all(|damage| damage.file == disk.locate(index::FILE)) {
        return Ok(Repair { damage: found.damage, saved: found.messages, ..Repair::default() });
    }
    let staging = OsDisk::new(&disk.locate(REPAIRING))?;
    staging.create_root()?;
    let repair = salvage(&disk, Arc::new(staging), &settings)?;
    let original = swap_in(&disk.locate("")).map_err(failed)?;
    Ok(Repair { damage: found.damage, original: Some(original), ..repair })
}

pub(super) fn new_salt() -> u64 {
    uuid::Uuid::now_v7().as_u64_pair().1
}

fn salvage(damaged: &Arc<dyn Disk>, fresh: Arc<dyn Disk>, settings: &Settings) -> Result<Repair> {
    let segments = Arc::new(Segments::survey(damaged.clone(), 0)?.0);
    let checkpoint = Replay::from_checkpoint(&segments, settings).ok().flatten();
    let proven =
        checkpoint.as_ref().and_then(|replay| replay.index.written()).map_or(0, |mark| mark.end);
    let start = Recovery::new(&segments, None, 0)?.position();
    let mut copy = LogCopy::create(fresh, new_salt(), start, settings)?;
    let mut census = Census::take(&segments, proven, Address::MAX, |frame| copy.keep(frame))?;

    let logged = census.ledger.totals();
    if census.has_lost_its_end {
        let indexed = checkpoint.map_or(Seq::MIN, |replay| replay.ledger.totals().last_seq);
        (logged.last_seq.0 + 1..=indexed.0)
            .for_each(|seq| _ = census.lost.entry(Seq(seq)).or_default());
    }
    let last_seq = census.lost.keys().copied().fold(logged.last_seq, Seq::max);
    let totals = Totals {
        last_seq: Seq(last_seq.0 + if census.has_lost_its_end { SEQ_GAP } else { 0 }),
        // Not where it was: a lost copy may have left a message with only its trimmed original.
        log_start: start,
        ..logged
    };
    let (body, lost_context_versions) = closing_record(&census, totals);
    copy.push(copy.head(), &body)?;
    copy.finish()?;

    let id_of = |seq: &Seq| census.ledger[*seq].message(&*segments).map(|message| message.id);
    Ok(Repair {
        saved: census.messages(),
        may_run_again: census.in_doubt.iter().map(id_of).collect::<Result<_>>()?,
        may_have_lost_more: census.has_lost_its_end || has_lost_its_start(logged.log_start, start),
        lost: census.lost.into_iter().map(|(seq, id)| LostMessage { seq, id }).collect(),
        lost_context_versions,
        ..Repair::default()
    })
}

fn has_lost_its_start(needed: Address, first_frame: Address) -> bool {
    needed.max(log::FIRST_ADDRESS) < first_frame
}

/// The frame that makes the salvaged state whole: true totals, and something in place of each lost
/// context version, without which its conversation could never be read again.
fn closing_record(census: &Census, totals: Totals) -> (Vec<u8>, u64) {
    let mut wanted: BTreeMap<(Key, u64), (u64, u8)> = BTreeMap::new();
    let held = census.history.rows.iter().filter_map(|row| match row {
        (RowKey::Snapshot(conversation, _), Row::Snapshot(snapshot)) => {
            Some((*conversation, snapshot.pin, snapshot.shape))
        }
        _ => None,
    });
    let pinned = census
        .ledger
        .after(Seq::MIN)
        .filter_map(|entry| Some((entry.conversation()?, entry.pin()?, b'{')));
    for (conversation, pin, shape) in held.chain(pinned) {
        let (last, _) = wanted.entry((conversation, pin.base)).or_insert((0, shape));
        *last = pin.version.max(*last);
    }
    let (mut body, mut filled) = (Vec::new(), 0);
    Body::begin(&mut body, census.last_time);
    for ((conversation, base), (last, shape)) in wanted {
        let is_missing = |version: &u64| {
            !census.history.rows.contains_key(&RowKey::Snapshot(conversation, *version))
        };
        for version in (base.max(1)..=last).filter(is_missing) {
            let (empty, body_bytes) =
                (if shape == b'[' { b"[]" } else { b"{}" }, body.len() as u64);
            let content = Body::push_content(&mut body, body_bytes, |out| out.extend(empty));
            let latest = census.history.rows.get(&RowKey::LatestSnapshot(conversation));
            let is_latest =
                !matches!(latest, Some(Row::Snapshot(latest)) if latest.pin.version > version);
            let snapshot =
                Snapshot { pin: Pin { version, base }, content, shape: empty[0], write: None };
            Body::push_event(
                &mut body,
                &Event::ContextWritten { conversation, snapshot, is_latest, is_copy: false },
            );
            filled += 1;
        }
    }
    let mut finished = BTreeMap::new();
    for Summary { namespace, is_done, .. } in census.history.finished.values() {
        let held = finished.entry(namespace).or_insert(Finished {
            namespace: namespace.clone(),
            done: 0,
            cancelled: 0,
        });
        *if *is_done { &mut held.done } else { &mut held.cancelled } += 1;
    }
    Body::push_event(&mut body, &Event::Trimmed(totals, finished.into_values().collect()));
    (body, filled)
}

/// The original first moves inside the staging folder, so that the one rename which puts that
/// folder aside also ends the repair.
fn swap_in(directory: &Path) -> io::Result<PathBuf> {
    let (staging, sync) =
        (directory.join(REPAIRING), |path: &Path| fs::File::open(path)?.sync_all());
    let step = |from: PathBuf, to: PathBuf| {
        if_present(fs::rename(from, to)).and_then(|_| sync(&staging)).and_then(|()| sync(directory))
    };
    step(staging.join(log::DIRECTORY), staging.join("new"))?;
    step(directory.join(index::FILE), staging.join(index::FILE))?;
    step(directory.join(log::DIRECTORY), staging.join("old"))?;
    step(staging.join("new"), directory.join(log::DIRECTORY))?;
    let original = directory
        .join(format!("{DAMAGED_PREFIX}{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ")));
    fs::rename(&staging, &original)?;
    sync(directory)?;
    if_present(fs::rename(original.join("old"), original.join(log::DIRECTORY)))?;
    Ok(original)
}

/// Undoes a repair that was cut short.
fn start_over(directory: &Path) -> io::Result<()> {
    let staging = directory.join(REPAIRING);
    if staging.join("old").exists() {
        if_present(fs::remove_dir_all(directory.join(log::DIRECTORY)))?;
        fs::rename(staging.join("old"), directory.join(log::DIRECTORY))?;
    }
    if_present(fs::rename(staging.join(index::FILE), directory.join(index::FILE)))?;
    fs::File::open(directory)?.sync_all()?;
    if_present(fs::remove_dir_all(staging)).map(drop)
}

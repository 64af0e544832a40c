use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::frame::Header;
use super::segment::{self, Segment};
use super::*;
use crate::disk::Disk;
use crate::message::{Error, Result};
use crate::sim::SimDisk;

const SALT: u64 = 0x0102_0304_0506_0708;

fn open(disk: &SimDisk) -> Result<(Log, Vec<Vec<u8>>)> {
    let (segments, damage) = Segments::survey(Arc::new(disk.clone()), SALT)?;
    damage.into_iter().next().map_or(Ok(()), |damage| Err(Error::Corrupt(damage)))?;
    let segments = Arc::new(segments);
    let (mut walk, mut bodies) = (Recovery::new(&segments, None, 0)?, Vec::new());
    while let Some(frame) = walk.next_frame()? {
        bodies.extend(Some(frame.body.to_vec()).filter(|body| !body.is_empty()));
    }
    Ok((walk.finish(4096)?, bodies))
}

fn commit(log: &mut Log, bodies: &[Vec<u8>]) {
    for body in bodies {
        log.body().extend(body);
        log.end_frame();
    }
    while log.segments().writable_end() < log.head() {
        log.segments().extend(4096, Fill::Zeros).unwrap();
    }
    log.commit().unwrap();
}

fn overwrite(disk: &SimDisk, base: Address, offset: u64, bytes: &[u8]) {
    disk.open(&segment::path(base)).unwrap().write_all_at(bytes, offset).unwrap();
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn whatever_is_committed_comes_back_after_a_power_cut(groups in prop::collection::vec(prop::collection::vec((any::<u8>(), 1..9000usize), 1..4), 1..6)) {
        let (disk, mut committed) = (SimDisk::new(0), Vec::new());
        for group in groups {
            let group: Vec<Vec<u8>> = group.into_iter().map(|(byte, length)| vec![byte; length]).collect();
            commit(&mut open(&disk).unwrap().0, &group);
            committed.extend(group);
            disk.cut_power();
            prop_assert!(open(&disk).unwrap().1 == committed);
        }
    }
}

#[test]
fn a_bad_frame_is_a_torn_tail_until_a_later_one_vouches_for_it() {
    for is_marked in [false, true] {
        let disk = SimDisk::new(0);
        let mut log = open(&disk).unwrap().0;
        commit(&mut log, &[b"kept".to_vec()]);
        commit(&mut log, &[b"damaged".to_vec(), b"same group".to_vec()]);
        if is_marked {
            commit(&mut log, &[Vec::new()]);
        }
        overwrite(&disk, FIRST_ADDRESS, 4096 + 24 + 20, b"D");
        match open(&disk) {
            Ok((_, bodies)) => assert!(
                !is_marked
                    && bodies == [b"kept"]
                    && disk.list("log").unwrap().iter().any(|name| name.starts_with("torn-"))
            ),
            Err(Error::Corrupt(damage)) => assert!(is_marked && damage.offset == 4096 + 24),
            Err(other) => panic!("{other}"),
        }
    }
}

#[test]
fn a_frame_inside_a_payload_is_no_frame() {
    let disk = SimDisk::new(0);
    let mut log = open(&disk).unwrap().0;
    // A marker that would vouch for its own host, had it been made for this log.
    let forged = Header::of(&[], FIRST_ADDRESS + 20).encode(SALT + 1, FIRST_ADDRESS + 20);
    commit(&mut log, &[forged.to_vec()]);
    overwrite(&disk, FIRST_ADDRESS, 4096, &[0; 20]);
    assert!(open(&disk).unwrap().1.is_empty());
}

#[test]
fn a_newer_format_is_refused() {
    let (disk, mut block) =
        (SimDisk::new(0), Segment { salt: SALT, base: FIRST_ADDRESS, capacity: 4096 }.encode());
    commit(&mut open(&disk).unwrap().0, &[b"x".to_vec()]);
    block[8] = 2;
    let crc = crc32fast::hash(&[&block[..12], &block[16..]].concat());
    block[12..16].copy_from_slice(&crc.to_le_bytes());
    overwrite(&disk, FIRST_ADDRESS, 0, &block);
    assert!(matches!(open(&disk), Err(Error::NewerFormat { found: 2, supported: 1 })));
}

/// The expected bytes were worked out from the documented layouts, with Python's `zlib.crc32`.
#[test]
fn headers_keep_their_bytes() {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    assert_eq!(
        hex(&Header::of(b"body", 4096).encode(SALT, 5000)),
        "8ad62d21b20ba8db040000000010000000000000"
    );
    assert_eq!(
        hex(&Header::gap(120, 4096).encode(SALT, 5000)),
        "8eb5fca800000000640000800010000000000000"
    );
    assert_eq!(
        hex(&Segment { salt: SALT, base: 4096, capacity: 8192 }.encode()[..40]),
        "746170656275730a0100000023b12dcb080706050403020100100000000000000020000000000000"
    );
}

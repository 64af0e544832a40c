//! A bit flipped anywhere never gives wrong content, a silent loss or a panic.

use std::sync::Arc;

use super::*;
use crate::index;
use crate::message::{Error, Result, Selection, Seq};
use crate::sim::rig::Rig;
use crate::upkeep::verify_disk;

const IDS: usize = 45;

/// A closed bus with something of everything, whose log has been trimmed.
fn files() -> Vec<(String, Vec<u8>)> {
    let mut script = Script::new();
    script
        .run("register w can=work \n publish gone to=nobody \n cancel gone -> 1 \n advance 9days");
    for n in 0..IDS {
        script.run(&format!(
            "publish m{n} to=work in=c payload={} -> deliver m{n} w",
            "p".repeat(100)
        ));
        script.run(&match n % 9 {
            0 => format!("fail w m{n} retry=false"),
            _ => {
                format!(r#"complete w m{n} result={n} send=f{n}:nobody context={{"append":[{n}]}}"#)
            }
        });
    }
    script.rig.close().unwrap();
    let disk = &script.rig.disk;
    let paths = disk
        .list("log")
        .unwrap()
        .into_iter()
        .map(|name| format!("log/{name}"))
        .chain([index::FILE.into()]);
    paths.map(|path| (path.clone(), read(disk, &path))).collect()
}

fn with_files(files: &[(String, Vec<u8>)]) -> Rig {
    let rig = Rig::new(2);
    rig.disk.create_directory("log").unwrap();
    files
        .iter()
        .for_each(|(path, bytes)| rig.disk.create(path).unwrap().write_all_at(bytes, 0).unwrap());
    rig
}

/// All that can be read, through every kind of look-up.
fn state(rig: &mut Rig) -> Result<String> {
    rig.open()?;
    let whole = [Command::List { select: Selection::All, after: Seq::MIN }, Command::Status {}];
    let context = Command::ReadContext { conversation_id: "c".into(), snapshot_version: None };
    let by_id = (0..IDS).map(|n| Command::Show { id: format!("m{n}") });
    whole
        .into_iter()
        .chain([context])
        .chain(by_id)
        .map(|command| rig.call(command).map(|reply| format!("{reply:?}")))
        .collect()
}

/// Flips one bit in every `stride` bytes of the files that `is_chosen`, one at a time.
fn flip_each(
    is_chosen: impl Fn(&str) -> bool,
    stride: usize,
    mut judge: impl FnMut(&[(String, Vec<u8>)], &str, usize, &str),
) {
    let (mut files, mut random) = (files(), fastrand::Rng::with_seed(3));
    let intact = state(&mut with_files(&files)).unwrap();
    for file in 0..files.len() {
        for start in (0..files[file].1.len()).step_by(stride) {
            if is_chosen(&files[file].0) {
                let (offset, bit) = (
                    random.usize(start..files[file].1.len().min(start + stride)),
                    1 << random.u8(..8),
                );
                files[file].1[offset] ^= bit;
                judge(&files, &files[file].0, offset, &intact);
                files[file].1[offset] ^= bit;
            }
        }
    }
}

fn flip_bits_in_segments(stride: usize) {
    let mut refused = 0;
    flip_each(
        |path| path.ends_with(".seg"),
        stride,
        |files, path, offset, intact| {
            let rig = with_files(files);
            let found =
                verify_disk(&(Arc::new(rig.disk.clone()) as Arc<dyn Disk>), &rig.settings).unwrap();
            // Once with the index, and once with the log alone.
            for files in [files, &files[..files.len() - 1]] {
                match state(&mut with_files(files)) {
                    Ok(state) => {
                        assert!(state == intact, "a flip in {path} at {offset} changed the state")
                    }
                    Err(Error::Corrupt(_)) => {
                        assert!(
                            !found.damage.is_empty(),
                            "verify missed a flip in {path} at {offset}"
                        );
                        refused += 1;
                    }
                    Err(other) => panic!("a flip in {path} at {offset}: {other}"),
                }
            }
        },
    );
    assert!(refused > 50, "{refused}");
}

fn flip_bits_in_the_index(stride: usize) {
    let mut found = 0;
    flip_each(
        |path| path == index::FILE,
        stride,
        |files, _, offset, intact| {
            assert!(
                state(&mut with_files(files)).unwrap() == intact,
                "a flip at {offset} changed the state"
            );
            let rig = with_files(files);
            let verify = || {
                verify_disk(&(Arc::new(rig.disk.clone()) as Arc<dyn Disk>), &rig.settings).unwrap()
            };
            if let Some(damage) = verify().damage.first() {
                assert!(
                    (damage.offset..damage.offset + 4100).contains(&(offset as u64)),
                    "{damage} for {offset}"
                );
                assert!(verify().damage.is_empty(), "the index was not rebuilt");
                found += 1;
            }
        },
    );
    assert!(found > 10, "{found}");
}

#[test]
fn a_flipped_bit_in_a_segment_is_named_or_harmless() {
    flip_bits_in_segments(500);
}

#[test]
fn a_flipped_bit_in_the_index_is_found_and_costs_nothing() {
    flip_bits_in_the_index(2000);
}

#[test]
#[ignore = "takes minutes; run it with --release"]
fn a_bit_flipped_in_every_byte_of_the_log_and_every_eighth_of_the_index() {
    flip_bits_in_segments(1);
    flip_bits_in_the_index(8);
}

#[test]
fn an_index_that_is_damaged_under_a_running_bus_is_rebuilt_in_place() {
    let mut script = Script::with(|settings| settings.index_cache_bytes = 0);
    script.run("register w can=work");
    for n in 0..200 {
        script
            .run(&format!("publish m{n} to=work -> deliver m{n} w \n complete w m{n} result={n}"));
        if n % 50 == 49 {
            let file = script.rig.disk.open(index::FILE).unwrap();
            file.write_all_at(&vec![0x55; file.size().unwrap() as usize], 0).unwrap();
            script.run(&format!("publish m{0} to=work -> duplicate done {0}", n - 49));
        }
    }
    script.run("crash \n status -> done=200");
    (0..200).for_each(|n| _ = script.run(&format!("publish m{n} to=work -> duplicate done {n}")));
}

#[test]
fn a_missing_first_middle_or_last_segment_is_detected_with_or_without_the_index() {
    let files = files();
    let is_written = |(path, bytes): &(String, Vec<u8>)| {
        path.ends_with(".seg") && bytes[4096..].iter().any(|byte| *byte != 0)
    };
    let (last, index) = (files.iter().rposition(is_written).unwrap(), files.len() - 1);
    for missing in [0..1, 1..2, last..last + 1, last..index] {
        for end in [index, index + 1] {
            let kept: Vec<_> =
                (0..end).filter(|at| !missing.contains(at)).map(|at| files[at].clone()).collect();
            assert!(
                matches!(with_files(&kept).open(), Err(Error::Corrupt(_))),
                "{missing:?} of {end}"
            );
        }
    }
    assert!(matches!(with_files(&files[index..]).open(), Err(Error::Corrupt(_))));
}

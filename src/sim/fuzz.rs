//! What the fuzz targets run. Each panics if the bus misbehaves.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use serde_json::json;

use super::rig::Rig;
use crate::disk::Disk;
use crate::log::{self, LogCopy, Recovery, Segments};
use crate::message::{
    Caller, Command, Completion, ContextChange, Error, Failure, LeaseId, Message, Registration,
    Selection, Seq,
};
use crate::upkeep::verify_disk;

/// Gives each command to a bus as agent `w`, or as an admin where an agent may not. Then the bus
/// must survive a crash, and pass `verify`.
pub fn commands(commands: Vec<Command>) {
    if commands.is_empty() {
        return;
    }
    let mut rig = Rig::new(0);
    let (agent, admin) = (with_agent(&mut rig), Arc::new(Caller::admin()));
    for command in commands {
        let mut answer = rig.submit(&agent, command.clone());
        rig.settle();
        if let Some(Err(Error::Forbidden(_))) = answer.try_take() {
            rig.submit(&admin, command);
        }
        rig.advance(Duration::from_millis(700));
    }
    rig.cut_power();
    with_agent(&mut rig);
    rig.advance(Duration::from_secs(9 * 24 * 3600));
    rig.close().unwrap();
    let disk: Arc<dyn Disk> = Arc::new(rig.disk.clone());
    assert_eq!(verify_disk(&disk, &rig.settings).unwrap().damage, []);
}

fn with_agent(rig: &mut Rig) -> Arc<Caller> {
    rig.open().unwrap();
    let (agent, _) = rig.session("default", "w");
    rig.submit(&agent, Command::Register(Box::new(Registration::new("w").capability("work"))));
    agent
}

/// The bodies of a small log's frames.
static BODIES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let mut rig = Rig::new(0);
    let agent = with_agent(&mut rig);
    for number in 1..=6 {
        let message = Box::new(
            Message::to("work", json!("x".repeat(500)))
                .with_id(number.to_string())
                .in_conversation("c"),
        );
        rig.call(Command::Publish { message, lease: None }).unwrap();
        let lease = LeaseId { seq: Seq(number), delivery: 1 };
        let completion =
            Completion::new(json!(number)).context(ContextChange::Append(json!([number]).into()));
        rig.submit(
            &agent,
            if number % 3 == 0 {
                Command::fail(lease, Failure::permanent("no"))
            } else {
                Command::complete(lease, completion)
            },
        );
    }
    rig.close().unwrap();
    let segments = Arc::new(Segments::survey(Arc::new(rig.disk.clone()), 0).unwrap().0);
    let mut walk = Recovery::new(&segments, None, 0).unwrap();
    std::iter::from_fn(|| walk.next_frame().unwrap().map(|frame| frame.body.to_vec())).collect()
});

/// Reads the input as edits to that log: a kind and file, a place, a length, and that many bytes.
///
/// Most overwrite or cut a segment. The rest leave out a frame, as a repair does. The bus must
/// then open and be read, or name the damage.
pub fn recovery(mut input: &[u8]) {
    let (mut rig, mut edits, mut skipped) = (Rig::new(0), Vec::new(), Vec::new());
    while let [kind, high, low, length, rest @ ..] = input {
        let (bytes, later) = rest.split_at(rest.len().min((*length).into()));
        let place = u16::from_be_bytes([*high, *low]);
        if *kind < 128 {
            edits.push((*kind, u64::from(place), bytes))
        } else {
            skipped.push(usize::from(place) % BODIES.len())
        }
        input = later;
    }
    let disk: Arc<dyn Disk> = Arc::new(rig.disk.clone());
    let mut copy = LogCopy::create(disk.clone(), 1, log::FIRST_ADDRESS, &rig.settings).unwrap();
    for (_, body) in BODIES.iter().enumerate().filter(|(number, _)| !skipped.contains(number)) {
        copy.push(copy.head(), body).unwrap();
    }
    copy.finish().unwrap();
    let names = disk.list(log::DIRECTORY).unwrap();
    for (kind, place, bytes) in edits {
        let file = disk
            .open(&format!("{}/{}", log::DIRECTORY, names[usize::from(kind) % names.len()]))
            .unwrap();
        if bytes.is_empty() {
            file.resize(place).map(drop)
        } else {
            file.write_all_at(bytes, place % (12 << 10))
        }
        .unwrap();
    }
    let found = verify_disk(&disk, &rig.settings).unwrap();
    match rig
        .open()
        .and_then(|()| rig.call(Command::List { select: Selection::All, after: Seq::MIN }))
    {
        Ok(_) => rig.advance(Duration::from_secs(9 * 24 * 3600)),
        Err(Error::Corrupt(_)) => assert_ne!(found.damage, []),
        Err(other) => panic!("{other}"),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    fn seeds(target: &str) -> Vec<Vec<u8>> {
        let files = fs::read_dir(format!("{}/fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR")));
        let seeds: Vec<_> =
            files.unwrap().map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
        assert!(!seeds.is_empty());
        seeds
    }

    /// The fuzz target passes over a line that is no command, so a stale seed would go unnoticed there.
    #[test]
    #[cfg(feature = "process")]
    fn the_session_seeds_are_commands_that_the_bus_survives() {
        for seed in seeds("session") {
            let lines = seed.trim_ascii().split(|byte| *byte == b'\n');
            let frames = lines.map(|line| crate::session::Frame::parse(line).unwrap());
            super::commands(frames.map(|frame| frame.command.unwrap()).collect());
        }
    }

    #[test]
    fn the_recovery_seeds_open_or_have_their_damage_named() {
        seeds("recovery").iter().for_each(|seed| super::recovery(seed));
    }
}

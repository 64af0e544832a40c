use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use tapebus::{Bus, Completion, ContextChange, Message, Registration, Selection};

use crate::sandbox::{Sandbox, task};

/// Every file under a directory, with its bytes.
pub fn files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                [(path.clone(), fs::read(path).unwrap())].into()
            }
        })
        .collect()
}

/// The file that holds this text, and where.
fn find(sandbox: &Sandbox, text: &str) -> Option<(PathBuf, usize)> {
    files(&sandbox.path(".tapebus"))
        .into_iter()
        .find_map(|(path, bytes)| Some((path, memchr::memmem::find(&bytes, text.as_bytes())?)))
}

fn change(sandbox: &Sandbox, text: &str, change: impl FnOnce(&mut [u8])) -> (PathBuf, usize) {
    let (path, offset) = find(sandbox, text).unwrap();
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes[offset..]);
    fs::write(&path, bytes).unwrap();
    (path, offset)
}

fn a_thousand() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.publish((1..=1000).map(|n| task(format!("m{n}"), format!("payload-{n}-"))));
    sandbox
}

#[test]
fn a_flipped_bit_is_named_by_file_and_offset_and_repair_saves_the_other_999() {
    let sandbox = a_thousand();
    assert_eq!(sandbox.json("verify")["damage"], json!([]));
    let (path, offset) = change(&sandbox, "payload-500-", |bytes| bytes[0] ^= 1);
    let damaged = fs::read(&path).unwrap();

    let verified = sandbox.run("verify --json");
    let damage = &verified.lines()[0]["damage"][0];
    assert_eq!((verified.status, &damage["file"]), (1, &json!(path)));
    assert!((offset - 100..offset).contains(&(damage["offset"].as_u64().unwrap() as usize)));
    sandbox.run("show m500").refused("fails its checksum");
    sandbox.run("backup copy").refused("fails its checksum");
    assert!(!sandbox.path("copy").exists());

    let repair = sandbox.json("repair");
    assert_eq!(
        (&repair["saved"], &repair["lost"], &repair["may_run_again"]),
        (&json!(999), &json!([{"seq": 500, "id": "m500"}]), &json!([]))
    );
    let original = Path::new(repair["original"].as_str().unwrap());
    assert!(fs::read(original.join("log").join(path.file_name().unwrap())).unwrap() == damaged);
    sandbox.lines("verify");
    sandbox.lines("work --agent w --capability work --drain -- echo.py");
    assert_eq!(sandbox.counts(), json!({"done": 999}));
    assert_eq!(sandbox.json("repair")["original"], json!(null));
    sandbox.run("erase --trace m1").refused("may hold the content too");
    assert_eq!(sandbox.counts(), json!({"done": 999}));
    fs::remove_dir_all(sandbox.path(repair["original"].as_str().unwrap())).unwrap();
    assert_eq!(sandbox.json("erase --trace m1"), json!({"erased": 1}));
}

#[test]
fn a_lost_completion_is_listed_as_one_that_may_run_again() {
    let sandbox = Sandbox::new();
    sandbox.publish(["a", "b", "c"].map(|id| task(id, id)));
    sandbox.lines(
        "work --agent w --capability work --concurrency 1 --drain --exec -- sed s/b/unique-result/",
    );
    change(&sandbox, "unique-result", |bytes| bytes[0] ^= 1);
    let repair = sandbox.json("repair");
    assert_eq!((&repair["lost"], &repair["may_run_again"]), (&json!([]), &json!(["b"])));
    assert_eq!(sandbox.counts(), json!({"done": 2, "queued": 1}));

    // The repair left a gap of one small record, which a copy must cross.
    sandbox.lines("backup copy");
    sandbox.lines("verify --bus copy");
    assert_eq!(sandbox.json("status --bus copy")["messages"], sandbox.json("status")["messages"]);
}

#[test]
fn a_cut_tail_under_an_intact_index_is_reported_as_loss_and_no_seq_is_reused() {
    let sandbox = a_thousand();
    change(&sandbox, "payload-900-", |bytes| bytes.fill(0));
    let before = files(&sandbox.path(".tapebus/log"));
    sandbox.run("status").refused("the index shows that more was confirmed");
    assert!(files(&sandbox.path(".tapebus/log")) == before);

    let repair = sandbox.json("repair");
    assert_eq!(
        (&repair["saved"], repair["lost"].as_array().unwrap().len(), &repair["may_have_lost_more"]),
        (&json!(899), 101, &json!(true))
    );
    sandbox.publish([task("next", 0)]);
    assert!(sandbox.json("show next")["message"]["seq"].as_u64() > Some(1000));
}

#[test]
fn a_truncated_segment_is_named_and_can_be_repaired() {
    let sandbox = a_thousand();
    let (path, offset) = find(&sandbox, "payload-700-").unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_len(offset as u64).unwrap();
    sandbox
        .run("status")
        .refused(&format!("{} at offset {offset}: the segment is cut short", path.display()));
    assert_eq!(sandbox.json("repair")["saved"], 699);
    sandbox.lines("verify");
}

#[tokio::test]
async fn a_conversation_stays_usable_when_one_of_its_versions_is_lost() {
    let sandbox = Sandbox::new();
    let bus = Bus::open(sandbox.path(".tapebus")).await.unwrap();
    for (version, turn) in (0..).zip(["first", "second", "third"]) {
        bus.write_context("c", version, ContextChange::Append(json!([turn]).into())).await.unwrap();
    }
    bus.close().await.unwrap();
    change(&sandbox, "second", |bytes| bytes[0] ^= 1);
    assert_eq!(sandbox.json("repair")["lost_context_versions"], 1);
    assert_eq!(sandbox.json("context c")["state"], json!(["first", "third"]));
}

#[test]
fn a_repair_that_was_cut_short_keeps_the_bus_closed_until_it_is_run_again() {
    let sandbox = a_thousand();
    change(&sandbox, "payload-500-", |bytes| bytes[0] ^= 1);
    fs::create_dir_all(sandbox.path(".tapebus/repairing/new")).unwrap();
    fs::rename(sandbox.path(".tapebus/log"), sandbox.path(".tapebus/repairing/old")).unwrap();
    fs::rename(sandbox.path(".tapebus/index.redb"), sandbox.path(".tapebus/repairing/index.redb"))
        .unwrap();
    sandbox.run("status").refused("a repair was cut short");
    assert_eq!(sandbox.json("repair")["saved"], 999);
}

#[test]
fn a_newer_format_is_refused_and_left_untouched() {
    let sandbox = a_thousand();
    change(&sandbox, "tapebus\n", |header| {
        header[8] = 9;
        let crc = crc32fast::hash(&[&header[..12], &header[16..4096]].concat());
        header[12..16].copy_from_slice(&crc.to_le_bytes());
    });
    let before = files(&sandbox.path(".tapebus"));
    for command in ["status", "publish messages.jsonl", "verify", "repair", "backup copy"] {
        sandbox.run(command).refused("the bus has format 9, and this release reads format 1");
    }
    assert!(files(&sandbox.path(".tapebus")) == before);
}

#[tokio::test]
async fn after_erase_no_file_holds_the_content_and_all_else_is_kept() {
    for what in ["--conversation SECRET-chat", "--trace SECRET-trace", "--tag user=SECRET-user"] {
        let sandbox = a_thousand();
        let bus = Bus::open(sandbox.path(".tapebus")).await.unwrap();
        let mut inbox = bus.connect(Registration::new("w")).await.unwrap();
        let mut message =
            Message::new(tapebus::Target::agent("w"), json!("SECRET-payload")).with_id("SECRET-id");
        message.trace_id = Some("SECRET-trace".into());
        message.tags.insert("user".into(), "SECRET-user".into());
        let mut completion = Completion::new(json!("SECRET-result"))
            .send(Message::new(message.target.clone(), json!("SECRET-child")));
        if what.contains("conversation") {
            message = message.in_conversation("SECRET-chat");
            completion = completion.context(ContextChange::State(json!("SECRET-context").into()));
        }
        bus.publish(message).await.unwrap();
        inbox.next_delivery().await.unwrap().complete(completion).await.unwrap();
        let child = inbox.next_delivery().await.unwrap();
        child.extend(None, Some(json!("SECRET-progress").into())).await.unwrap();
        child.fail(tapebus::Failure::permanent("SECRET-error")).await.unwrap();
        bus.close().await.unwrap();
        sandbox.write(".tapebus/log/torn-0000000000001000-0000000000001010", "SECRET-torn");

        assert_eq!(sandbox.json(&format!("erase {what}")), json!({"erased": 2}));
        assert_eq!(find(&sandbox, "SECRET"), None, "{what}");
        assert_eq!(sandbox.counts(), json!({"queued": 1000}));
        sandbox.lines("verify");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_of_a_busy_bus_holds_all_that_was_confirmed_before_it_began() {
    let sandbox = Sandbox::new();
    sandbox.write(".tapebus/tapebus.toml", "min_segment_bytes = 65536\nreserve_bytes = 65536\n");
    let bus = Bus::open(sandbox.path(".tapebus")).await.unwrap();
    let (confirm, mut confirmed) = tokio::sync::watch::channel(0);
    let publishing = tokio::spawn(async move {
        for count in 1..100_000 {
            bus.publish(Message::to("work", json!("x".repeat(2000)))).await.unwrap();
            confirm.send_replace(count);
        }
    });
    for round in 1..=3 {
        let floor = *confirmed.wait_for(|count| *count >= 300 * round).await.unwrap();
        sandbox.lines(&format!("backup copy-{round}"));
        sandbox.lines(&format!("verify --bus copy-{round}"));
        let copy = Bus::open(sandbox.path(&format!("copy-{round}"))).await.unwrap();
        assert!(copy.status().await.unwrap().messages.queued >= floor);
        assert_eq!(
            (
                copy.settings().min_segment_bytes,
                copy.list(Selection::All, Default::default()).await.unwrap().reports.len()
            ),
            (65536, 256)
        );
    }
    sandbox.run("backup copy-1").refused("is not empty");
    sandbox.run("repair").refused(&format!("is held by process {}", std::process::id()));
    publishing.abort();
}

#[test]
fn the_drill_reports_promised_against_found_and_touches_no_users_bus() {
    let sandbox = a_thousand();
    let before = files(&sandbox.path(".tapebus"));
    let outcome = sandbox.json("drill --kills 2 --crashes 25 --seed 1 --bus .tapebus");
    assert_eq!(
        (&outcome["passed"], outcome["checks"].as_array().unwrap().len()),
        (&json!(true), 4)
    );
    assert!(
        outcome["checks"][0]["found"].as_str().unwrap().ends_with("after 2 kills; 0 ran again")
    );
    assert!(files(&sandbox.path(".tapebus")) == before);
}

/// Mounting needs root: `cargo test --test cli tmpfs -- --ignored`.
#[test]
#[ignore = "mounts a tmpfs"]
fn a_real_full_tmpfs_refuses_new_work_drains_and_resumes() {
    struct Mounted(PathBuf);
    impl Drop for Mounted {
        fn drop(&mut self) {
            let _ = std::process::Command::new("umount").arg(&self.0).status();
        }
    }
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path(".tapebus")).unwrap();
    let mount = std::process::Command::new("mount")
        .args(["-t", "tmpfs", "-o", "size=24m", "tmpfs"])
        .arg(sandbox.path(".tapebus"))
        .status();
    assert!(mount.unwrap().success());
    let _mounted = Mounted(sandbox.path(".tapebus"));
    sandbox.write(".tapebus/ballast", vec![1; 10 << 20]);

    sandbox.write("in", crate::sandbox::json_lines((0..3000).map(|n| task(n, "x".repeat(8000)))));
    let stored = sandbox.run("publish in --json").refused("the disk is full").lines().len();
    let _ = fs::write(sandbox.path(".tapebus/the-rest"), vec![1; 24 << 20]);
    sandbox.run("publish in --json").refused("the disk is full");
    assert_eq!(sandbox.counts(), json!({"queued": stored}));
    sandbox.lines("work --agent w --capability work --concurrency 8 --drain --exec -- true");
    assert_eq!(sandbox.counts(), json!({"done": stored}));

    fs::remove_file(sandbox.path(".tapebus/ballast")).unwrap();
    sandbox.publish([task("after", "x".repeat(2 << 20))]);
    sandbox.lines("verify");
    assert!(stored > 500, "{stored}");
}

#[test]
fn erase_keeps_and_names_what_other_messages_share() {
    let sandbox = Sandbox::new();
    for name in ["shared", "own"] {
        sandbox.write("file", name);
        sandbox.lines(&format!("artifact put {name} file"));
    }
    let (mut doomed, mut other) = (task("doomed", 1), task("other", 2));
    doomed["attachments"] = json!(["store://artifacts/shared", "store://artifacts/own"]);
    doomed["context_ref"] = json!({"conversation_id": "chat"});
    other["attachments"] = json!(["store://artifacts/shared"]);
    sandbox.publish([doomed, other]);
    sandbox.lines("cancel other");

    assert_eq!(
        sandbox.run("erase --trace doomed").succeeded().out.lines().collect::<Vec<_>>(),
        [
            "erased 1 message",
            "  kept: store://artifacts/shared, which other messages use",
            "  kept: the context of conversation chat; `erase --conversation` removes it"
        ]
    );
    assert_eq!(sandbox.run("artifact get shared").succeeded().out, "shared");
    sandbox.run("artifact get own").refused("not found");
    assert_eq!(sandbox.json("erase --trace other"), json!({"erased": 1}));
    sandbox.run("artifact get shared").refused("not found");
}

//! `kill -9` of real processes, at moments chosen by how far they have got.

use std::collections::HashSet;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, json_lines, task, wait_until};

const MESSAGES: usize = 6000;
const KILLS: usize = 10;

#[test]
fn nothing_confirmed_is_lost_and_nothing_completed_runs_again() {
    let (sandbox, mut random) = (Sandbox::new(), fastrand::Rng::with_seed(1));
    sandbox.write(".tapebus/tapebus.toml", "checkpoint_bytes = 200_000");
    let messages: Vec<Value> = (0..MESSAGES).map(|n| task(n, format!("{n:0500}"))).collect();

    let mut confirmed = 0;
    for _ in 0..KILLS {
        sandbox.write("in", json_lines(messages[confirmed..].to_vec()));
        let mut publish =
            sandbox.command("publish in --json").stdout(Stdio::piped()).spawn().unwrap();
        let (mut receipts, mut text) =
            (BufReader::new(publish.stdout.take().unwrap()), String::new());
        (0..random.usize(..50)).for_each(|_| drop(receipts.read_line(&mut text)));
        std::thread::sleep(Duration::from_micros(random.u64(..3000)));
        publish.kill().and_then(|()| publish.wait()).unwrap();
        receipts.read_to_string(&mut text).unwrap();
        confirmed += text.matches('\n').count();
    }
    // What was confirmed is never sent again, so any loss shows in the count at the end.
    assert!(confirmed > 0);
    sandbox.publish(messages[confirmed..].to_vec());

    sandbox.write("journal", "");
    let journal_bytes = || sandbox.path("journal").metadata().unwrap().len();
    for _ in 0..KILLS {
        let goal = journal_bytes() + random.u64(1..10_000);
        let mut work = sandbox
            .command("work --agent w --capability work -- echo.py journal")
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        wait_until(|| journal_bytes() >= goal);
        work.kill().and_then(|()| work.wait()).unwrap();
    }
    sandbox.lines("work --agent w --capability work --drain -- echo.py journal");
    assert_eq!(sandbox.counts(), json!({"done": MESSAGES}));

    let (journal, mut completed) = (sandbox.read("journal"), HashSet::new());
    for (event, id) in journal.lines().map(|line| line.split_once(' ').unwrap()) {
        assert!(!completed.contains(id), "{id} ran again after its completion was confirmed");
        completed.extend((event == "confirmed").then_some(id));
    }
    assert!(completed.len() >= MESSAGES - 3 * (KILLS + 1));

    let state =
        || (sandbox.run("record -o -").succeeded().out, sandbox.json("show 17"), sandbox.counts());
    let before = state();
    fs::remove_file(sandbox.path(".tapebus/index.redb")).unwrap();
    assert!(state() == before, "the rebuilt index gives another state");
}

#[test]
fn ctrl_c_is_a_clean_shutdown_and_costs_no_attempt() {
    let sandbox = Sandbox::new();
    sandbox.publish([task("m1", 1)]);
    let mut command = sandbox.command("work --agent w --capability work --max-retries 0 -- sh -c");
    let mut work = command
        .arg("read -r line; touch started; sleep 600")
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait_until(|| sandbox.path("started").exists());
    kill_process(Pid::from_child(&work), Signal::INT).unwrap();
    assert!(work.wait().unwrap().success());
    let shown = sandbox.json("show m1");
    assert_eq!(
        (&shown["state"], &shown["attempts"][0]["outcome"]),
        (&json!("queued"), &json!("released"))
    );
}

//! Commands in several terminals, on one directory.

use std::process::Stdio;

use serde_json::json;

use super::Running;
use crate::sandbox::{Sandbox, task, wait_until};

fn work(sandbox: &Sandbox, options: &str) -> Running {
    Running(
        sandbox
            .command(&format!("work --capability work {options}"))
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    )
}

#[test]
fn work_serves_its_directory_to_other_commands_and_another_takes_over_when_it_ends() {
    let sandbox = Sandbox::new();
    let mut first = work(&sandbox, "--agent first -- echo.py");
    wait_until(|| sandbox.path(".tapebus/server.json").exists());
    let _second = work(&sandbox, "--agent second -- echo.py");
    wait_until(|| sandbox.lines("agents").len() == 2);
    sandbox.publish((0..10).map(|number| task(number, number)));
    wait_until(|| sandbox.counts() == json!({"done": 10}));
    sandbox.lines("verify");

    first.terminate();
    assert!(first.0.wait().unwrap().success());
    sandbox.publish([task("later", 1)]);
    wait_until(|| sandbox.run("show later").out.contains("second, last ACK done"));
}

#[test]
fn on_sigterm_work_finishes_what_it_holds_and_takes_nothing_more() {
    let sandbox = Sandbox::new();
    sandbox.publish([task("held", 1), task("next", 2)]);
    sandbox.write("slow.sh", "touch started; until [ -e go ]; do sleep 0.01; done; cat");
    let mut worker = work(&sandbox, "--agent w --concurrency 1 --exec -- sh slow.sh");
    wait_until(|| sandbox.path("started").exists());
    worker.terminate();
    wait_until(|| sandbox.json("agents")["lifecycle"] == "paused");
    sandbox.write("go", "");
    assert!(worker.0.wait().unwrap().success());
    assert_eq!(
        (sandbox.counts(), sandbox.json("show next")["attempts"].take()),
        (json!({"done": 1, "queued": 1}), json!([]))
    );
}

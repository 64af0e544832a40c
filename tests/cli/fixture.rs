//! A stored bus of format 1, which every release must open whole. Never write it anew.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::sandbox::{Sandbox, task};
use crate::upkeep::files;

fn stored_bus() -> Sandbox {
    let (sandbox, stored) =
        (Sandbox::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/bus"));
    for (path, bytes) in files(&stored) {
        sandbox
            .write(&format!(".tapebus/{}", path.strip_prefix(&stored).unwrap().display()), bytes);
    }
    sandbox
}

fn assert_whole(sandbox: &Sandbox) {
    assert_eq!(sandbox.counts(), json!({"queued": 2, "done": 2, "dead": 1, "cancelled": 1}));
    let chat = sandbox.json("show chat");
    assert_eq!(chat["result"], "Grüße");
    assert_eq!(chat["message"]["tags"], json!({"user": "u1"}));
    assert_eq!(chat["attempts"][0]["ended_at"], "2027-01-02T18:40:15.626756Z");
    assert_eq!(sandbox.json("show long")["result"], "tape ".repeat(14_000));
    assert_eq!(sandbox.json("show chat --namespace other")["message"]["payload"], "elsewhere");
    assert_eq!(sandbox.json("dead list")["call_chain"][0]["handled_by"], "w");
    assert_eq!(sandbox.json("context c1")["state"], json!(["turn"]));
    assert_eq!(sandbox.json("scope list")["members"], json!(["v", "w"]));
    assert_eq!(sandbox.run("artifact get tides.txt").out, "high water 06:12\n");
    let tokens: Vec<_> =
        sandbox.lines("token list").iter().map(|token| token["id"].clone()).collect();
    assert_eq!(tokens, ["d825e15ded81987f", "67f7d22c301e29d9"]);

    sandbox.publish([task("long", "tape ".repeat(14_000))]);
    sandbox.lines("work --agent w --capability later --drain -- echo.py");
    assert_eq!(sandbox.counts(), json!({"done": 4, "dead": 1, "cancelled": 1}));
    assert_eq!(sandbox.json("show joined")["message"]["after"], json!(["child"]));
    sandbox.lines("verify");
}

#[test]
fn the_stored_bus_opens_whole_and_its_work_goes_on() {
    assert_whole(&stored_bus());
}

#[test]
fn its_log_alone_gives_the_same() {
    let sandbox = stored_bus();
    fs::remove_file(sandbox.path(".tapebus/index.redb")).unwrap();
    assert_whole(&sandbox);
}

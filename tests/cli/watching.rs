use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, task};
use crate::server::Running;

#[test]
fn list_goes_on_from_its_cursor_and_count_agrees() {
    let sandbox = Sandbox::new();
    sandbox.publish((0..600).map(|n| task(n, n)));
    sandbox.lines("cancel 7");
    let first = sandbox.run("--json list --state queued --limit 400").succeeded();
    let cursor = first.err.trim().strip_prefix("there are more: ").unwrap();
    let rest = sandbox.run(&format!("--json list --state queued --limit 199 {cursor}")).succeeded();
    let ids: Vec<Value> = [first.lines(), rest.lines()]
        .concat()
        .iter()
        .map(|line| line["message"]["id"].clone())
        .collect();
    assert_eq!(
        ids,
        (0..600).rev().filter(|n| *n != 7).map(|n| json!(n.to_string())).collect::<Vec<_>>()
    );
    assert_eq!(rest.err, "");
    assert_eq!(
        sandbox.run("count --target work").out,
        "queued     599\ncancelled  1\ntotal      600\n"
    );
    sandbox.run("list --state lost").refused("lost");
}

#[test]
fn escapes_in_payloads_and_errors_reach_no_terminal_and_markup_no_diagram() {
    let (sandbox, text) = (Sandbox::new(), "\x1b]0;title\x07\u{9b}2J\"]<b>`x`");
    let mut message = task("m1", text);
    message["max_retries"] = json!(0);
    sandbox.publish([message]);
    sandbox.write("fail.sh", format!("printf %s '{text}' >&2; exit 1"));
    sandbox.run("work --agent w --capability work --drain --exec -- sh fail.sh").succeeded();
    for command in ["status", "trace m1", "trace m1 --mermaid", "list", "dead list"] {
        let out = sandbox.run(command).succeeded().out;
        assert!(
            out.contains("title") && !out.contains(['\x1b', '\x07', '\u{9b}']),
            "{command}: {out}"
        );
    }
    let diagram = sandbox.run("trace m1 --mermaid").out;
    assert!(diagram.contains("#34;#93;#60;b#62;#96;x#96;\"]:::problem"), "{diagram}");
}

#[test]
fn status_keeps_watching_and_leaves_the_bus_open_to_others() {
    let sandbox = Sandbox::new();
    sandbox.publish([task("m1", 1)]);
    let mut watcher =
        Running(sandbox.command("--json status --watch").stdout(Stdio::piped()).spawn().unwrap());
    let lines = BufReader::new(watcher.0.stdout.take().unwrap()).lines();
    let mut queued = lines.map(|line| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["messages"]["queued"].clone()
    });
    assert_eq!(queued.next().unwrap(), 1);
    sandbox.publish([task("m2", 1)]);
    assert!(queued.take(30).any(|count| count == 2));
}

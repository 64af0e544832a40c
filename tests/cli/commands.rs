use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::sandbox::{Ran, Sandbox, task};

#[test]
fn the_demo_survives_its_kill_and_finds_its_regression() {
    let sandbox = Sandbox::new();
    let demo = sandbox.run("demo").succeeded();
    for words in [
        "scripted",
        "planner crashed, then planner done",
        "$.result.sources[2]",
        "1 case: 0 passed, 1 failed",
    ] {
        assert!(demo.out.contains(words), "{words:?} is not in {}", demo.out);
    }
    assert!(!sandbox.path(".tapebus").exists());
}

#[test]
fn commands_that_only_read_make_no_bus() {
    let sandbox = Sandbox::new();
    for command in ["status", "show m1", "dead list", "record -o out.jsonl", "context c"] {
        sandbox.run(command).refused("was not found");
    }
    sandbox.run("publish missing.jsonl").refused("missing.jsonl");
    assert_eq!(sandbox.path("").read_dir().unwrap().count(), 0);
}

#[test]
fn an_empty_variable_counts_as_unset() {
    let sandbox = Sandbox::new();
    sandbox.publish([task("m1", 1)]);
    let show = |variable, value| Ran::from(sandbox.command("show m1").env(variable, value));
    for variable in ["TAPEBUS_BUS", "TAPEBUS_NAMESPACE"] {
        show(variable, "").succeeded();
        show(variable, "elsewhere").refused("was not found");
    }
}

#[test]
fn a_bus_is_private_to_its_owner() {
    let sandbox = Sandbox::new();
    sandbox.publish([task("m1", 1)]);
    for path in
        [".tapebus", ".tapebus/log", ".tapebus/index.redb", ".tapebus/log/0000000000001000.seg"]
    {
        assert_eq!(
            sandbox.path(path).metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{path}"
        );
    }
}

#[test]
fn settings_come_from_the_file_and_a_mistake_names_its_key() {
    let sandbox = Sandbox::new();
    sandbox.write(".tapebus/tapebus.toml", "priority = 8\n");
    sandbox.publish([task("m1", 1)]);
    assert_eq!(sandbox.json("show m1")["message"]["priority"], 8);
    sandbox.write(".tapebus/tapebus.toml", "\nmax_retry = 1\n");
    sandbox.run("status").refused("tapebus.toml: line 2: max_retry: unknown field `max_retry`; the nearest known one is `max_retries`");
}

#[test]
fn dead_letters_are_listed_and_redriven_by_id_or_by_filter() {
    let sandbox = Sandbox::new();
    let tagged = |id, env| json!({"id": id, "target": {"type": "agent", "name": "w"}, "payload": "fail", "tags": {"env": env}});
    sandbox.publish([
        tagged("a", "prod"),
        tagged("b", "test"),
        tagged("c", "test"),
        tagged("d", "dev"),
    ]);
    sandbox.lines("work --agent w --agent-version 1.2 --drain -- obedient.py");

    let letter = &sandbox.lines("dead list")[0];
    assert_eq!(letter["attempts"][0]["error"], "as told \x1b[31m");
    assert_eq!(
        (&letter["agent_state"]["version"], &letter["agent_state"]["state"]),
        (&json!("1.2"), &json!({"at": 3}))
    );
    assert_eq!((&letter["context"], &letter["call_chain"][0]["id"]), (&json!(null), &json!("a")));
    assert!(!sandbox.run("dead list").succeeded().out.contains('\x1b'));

    sandbox.run("dead redrive").refused("required");
    sandbox.lines("dead redrive a");
    sandbox.run("dead redrive a").refused("is queued, not dead");
    assert_eq!(sandbox.lines("dead redrive --tag env=test").len(), 2);
    sandbox.lines("dead discard --all");
    assert_eq!(sandbox.json("cancel b"), json!({"cancelled": 1}));
    assert_eq!(sandbox.counts(), json!({"queued": 2, "cancelled": 2}));
}

#[test]
fn bench_counts_what_the_bus_holds() {
    for (workload, state) in [("publish", "queued"), ("task", "done")] {
        let sandbox = Sandbox::new();
        let measured = sandbox
            .json(&format!("bench --bus .tapebus --workload {workload} --callers 4 --seconds 0.2"));
        assert_eq!(sandbox.counts(), json!({state: measured["operations"]}));
        assert!(
            measured["p50_us"].as_u64() <= measured["p99_us"].as_u64()
                && measured["per_second"].as_f64() > Some(0.0)
        );
    }
}

use serde_json::json;

use crate::sandbox::{Ran, Sandbox, task};

#[test]
fn a_pause_holds_across_commands_and_namespaces_keep_their_own_messages() {
    let sandbox = Sandbox::new();
    sandbox.publish([task("m1", 1)]);
    sandbox.lines("publish messages.jsonl --namespace other");
    sandbox.lines("pause --capability work");
    assert_eq!(
        sandbox.json("status")["problems"][0],
        "1 message waits for capability work; capability work is paused"
    );
    sandbox.lines("work --namespace other --agent w --capability work --drain -- echo.py");
    assert_eq!(
        (sandbox.counts(), &sandbox.json("show m1 --namespace other")["state"]),
        (json!({"queued": 1}), &json!("done"))
    );
    sandbox.lines("terminate --capability work");
    sandbox.run("publish messages.jsonl --json").succeeded();
    assert_eq!(sandbox.counts(), json!({"cancelled": 1}));
}

#[test]
fn a_subscriber_and_a_scope_member_get_their_copies_which_record_and_replay() {
    let sandbox = Sandbox::new();
    let work =
        "work --agent w --role critic --label pool=gpu --subscribe news.* --drain -- echo.py";
    sandbox.lines(work);
    assert_eq!(
        sandbox.run("agents --offering critic").succeeded().out,
        "w  offline  roles: critic  subscribes: news.*  labels: pool=gpu\n"
    );
    assert_eq!(sandbox.json("scope open review --member w")["members"], json!(["w"]));
    sandbox.lines("say review hello");
    sandbox.publish([
        json!({"id": "n", "target": {"type": "topic", "name": "news.tides"}, "payload": "high"}),
        json!({"target": {"type": "role", "name": "critic", "labels": {"pool": "gpu"}}, "scope_id": "review", "after": "n"}),
    ]);
    sandbox.lines(work);
    assert_eq!(sandbox.json("scope close review"), json!({"cancelled": 0}));
    sandbox.lines("record -o c.jsonl");
    assert!(sandbox.read("c.jsonl").contains(r#""handled_by":"w","result":{"text":"hello"}"#));
    assert_eq!(sandbox.json("replay c.jsonl --agent w -- echo.py")["passed"], 3);
}

#[test]
fn an_artifact_of_several_parts_comes_back_whole_is_stored_once_and_travels_with_a_corpus() {
    let (sandbox, mut random) = (Sandbox::new(), fastrand::Rng::with_seed(1));
    let content: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(2_500_000).collect();
    sandbox.write("file", &content);
    assert_eq!(sandbox.json("artifact put ../../etc/name file")["bytes"], 2_500_000);
    sandbox.lines("artifact put again file");
    assert!(
        sandbox.command("artifact get store://artifacts/../../etc/name").output().unwrap().stdout
            == content
    );
    let stored: usize = crate::upkeep::files(&sandbox.path(""))
        .values()
        .map(|bytes| memchr::memmem::find_iter(bytes, &content[..32]).count())
        .sum();
    assert_eq!(stored, 2, "once in the file, and once in the log");

    sandbox.publish([task("m1", json!({"data_ref": "store://artifacts/again"}))]);
    sandbox.lines("artifact delete again");
    sandbox.run("artifact get again").refused("was not found");
    sandbox.lines("work --agent w --capability work --drain -- obedient.py");
    assert_eq!(sandbox.json("show m1")["result"], crc32fast::hash(&content));
    sandbox.lines("record -o c.jsonl");
    Ran::from(&mut sandbox.command("replay c.jsonl --agent w -- obedient.py")).succeeded();
}

#[test]
fn the_dictionary_limits_and_bridges_come_from_the_settings_file() {
    let sandbox = Sandbox::new();
    sandbox.write(
        ".tapebus/tapebus.toml",
        r#"
        capabilities.labour = { synonyms = ["work"] }
        limits = [{ target = { type = "capability", name = "labour" }, max_unfinished = 1 }]
        bridges = [{ from = "other", to = "default", target = { type = "agent", name = "w" } }]
        "#,
    );
    sandbox.publish([task("m1", 1)]);
    sandbox.write("more", task("m2", 1).to_string());
    sandbox.run("publish more").refused("capability labour has too much unfinished; retry in");
    sandbox.write(
        "across",
        json!({"id": "x", "target": {"type": "agent", "name": "w", "namespace": "default"}})
            .to_string(),
    );
    sandbox.lines("publish across --namespace other");
    sandbox
        .run("work --agent w --capability labor --drain -- echo.py")
        .refused("the nearest is `labour`");
    sandbox.lines("work --agent w --capability work --drain -- echo.py");
    assert_eq!(
        (sandbox.counts(), &sandbox.json("show x --namespace other")["state"]),
        (json!({"done": 1}), &json!("done"))
    );
}

#[test]
fn recording_a_scope_takes_those_nested_in_it_whether_open_or_closed() {
    let sandbox = Sandbox::new();
    for scope in ["outer", "inner --parent outer", "core --parent inner", "apart"] {
        sandbox.lines(&format!("scope open {scope} --member w"));
    }
    let message = |scope: &str, parent: Option<&str>| {
        let mut message = task(scope, 1);
        (message["scope_id"], message["parent_id"]) = (json!(scope), json!(parent));
        message
    };
    sandbox.publish([
        message("outer", None),
        message("inner", None),
        message("core", Some("inner")),
        message("apart", Some("outer")),
    ]);
    sandbox.lines("work --agent w --capability work --drain -- echo.py");
    let recorded =
        |scope| sandbox.json(&format!("record --scope {scope} -o c.jsonl"))["messages"].take();
    assert_eq!([recorded("outer"), recorded("core")], [3, 1]);
    sandbox.lines("scope close outer");
    assert_eq!(recorded("inner"), 2);
}

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, json_lines, task};

#[test]
fn a_file_as_people_save_it_gives_the_same_messages_as_a_clean_one() {
    let messages = [task("a", json!({"text": "é\n"})), task("b", [1, 2])];
    let clean = json_lines(messages.clone());
    let pretty: String = messages.iter().map(|message| format!("{message:#}\n")).collect();
    let stored = |text: &str| {
        let sandbox = Sandbox::new();
        sandbox.write("in", text);
        let receipts = sandbox.lines("publish in");
        (
            receipts,
            ["a", "b"].map(|id| sandbox.json(&format!("show {id}"))["message"]["payload"].take()),
        )
    };
    let expected = stored(&clean);
    assert_eq!(
        expected.0,
        [
            json!({"id": "a", "seq": 1, "duplicate": false}),
            json!({"id": "b", "seq": 2, "duplicate": false})
        ]
    );
    for saved in [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        format!("\n \n{}", clean.replace('\n', "\n\n")),
        clean.trim_end().to_owned(),
        format!("\u{feff}{}", pretty.replace('\n', "\r\n")),
        format!("{:#}", json!(messages)),
    ] {
        assert_eq!(stored(&saved), expected, "{saved:?}");
    }
}

#[test]
fn publishing_stops_at_a_bad_message_names_its_line_and_field_and_keeps_what_came_before() {
    let with = |name: &str, value: Value| {
        let mut message = task("bad", 0);
        message[name] = value;
        message.to_string()
    };
    let deep = format!(
        r#"{{"target":{{"type":"agent","name":"w"}},"payload":{}{}}}"#,
        "[".repeat(50_000),
        "]".repeat(50_000)
    );
    for (bad, words) in [
        (
            with("priorty", json!(1)),
            "priorty: unknown field `priorty`; the nearest known one is `priority`",
        ),
        (with("priority", json!(10)), "priority: expected 0 to 9, found 10"),
        (with("priority", json!("high")), "priority: invalid type: string"),
        (with("ttl_seconds", json!(-1)), "ttl_seconds: expected a positive number of seconds"),
        (with("deliver_at", json!("tomorrow")), "deliver_at: "),
        (
            with("target", json!("writer")),
            "target: invalid type: string \"writer\", expected a target such as",
        ),
        (
            with("target", json!({"type": "capabilty", "name": "x"})),
            "target.type: unknown variant `capabilty`; the nearest known one is `capability`",
        ),
        (with("id", json!("")), "id: cannot be empty"),
        (with("id", json!("x".repeat(257))), "the length of id is 257, past the limit of 256"),
        (with("id", json!("first")), "id: \"first\" is already used, with another payload"),
        (
            with("tags", (0..65).map(|n| (n.to_string(), "x")).collect()),
            "the number of tags is 65, past the limit of 64",
        ),
        (
            with("payload", json!("x".repeat(8 << 20))),
            "the size of payload is 8388610, past the limit of 8388608",
        ),
        (
            with("context_ref", json!({"conversation_id": "c", "snapshot_version": 3})),
            "snapshot_version 3 of conversation \"c\" was not found",
        ),
        (deep, "the nesting of payload is 50000, past the limit of 100"),
        (r#"{"payload": 1}"#.into(), "missing field `target`"),
        (r#"{"id": "cut", "payload": [1"#.into(), "not valid JSON"),
        ("hello".into(), "not valid JSON"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("in", format!("{}\n\n{bad}\n{}\n", task("first", 1), task("last", 1)));
        let ran = sandbox.run("publish in --json").refused(&format!("line 3: {words}"));
        assert_eq!((ran.lines().len(), sandbox.counts()), (1, json!({"queued": 1})), "{words}");
    }
}

#[test]
fn key_order_and_number_spelling_come_back_as_sent_and_the_bus_sets_its_own_fields() {
    let (sandbox, payload) =
        (Sandbox::new(), r#"{"z":1.50,"a":1E400,"n":123456789012345678901234567890,"s":"\ud83d"}"#);
    sandbox.write("in", format!(r#"{{"id":"m","seq":"x","created_at":7,"tags":null,"target":{{"type":"agent","name":"w"}},"payload":{payload}}}"#));
    sandbox.lines("publish in");
    sandbox.lines("work --agent w --drain --exec -- cat");
    let shown = sandbox.run("show m --json").succeeded().out;
    assert!(shown.contains(r#""seq":1,"created_at":"2"#), "{shown}");
    assert_eq!(shown.matches(payload).count(), 2, "{shown}");
}

#[test]
fn each_message_on_a_pipe_is_confirmed_without_waiting_for_the_next() {
    let sandbox = Sandbox::new();
    let mut publish =
        sandbox.command("publish").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut receipts) =
        (publish.stdin.take().unwrap(), BufReader::new(publish.stdout.take().unwrap()).lines());
    for (id, receipt) in
        [("a", "a  seq 1"), ("a", "a  seq 1  duplicate, queued"), ("\x1b[2J", "\\u{1b}[2J  seq 2")]
    {
        write!(input, "{:#}", task(id, 1)).unwrap();
        assert_eq!(receipts.next().unwrap().unwrap(), receipt);
    }
    drop(input);
    assert!(publish.wait().unwrap().success());
}

#[test]
fn a_transcript_with_an_unknown_role_is_refused_and_not_thinned() {
    let sandbox = Sandbox::new();
    let turns =
        ["user", "Assistant", "assistant"].map(|role| json!({"role": role, "content": "x"}));
    sandbox.write("chat.json", json!(turns).to_string());
    sandbox.run("import openai-chat chat.json -o out.jsonl").refused("unknown variant `Assistant`");
}

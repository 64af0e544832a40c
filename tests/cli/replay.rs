use serde_json::{Value, json};

use crate::sandbox::{Ran, Sandbox, json_lines, task};

fn corpus(cases: impl IntoIterator<Item = (&'static str, Value)>) -> Sandbox {
    let lines = cases.into_iter().map(|(payload, result)| json!({"message": task(payload, payload), "handled_by": "w", "result": result}));
    let sandbox = Sandbox::new();
    sandbox.write("c.jsonl", json_lines([json!({"tapebus_corpus": 1})].into_iter().chain(lines)));
    sandbox
}

#[test]
fn a_difference_is_status_1_and_reads_well_and_can_be_ignored() {
    let sandbox = corpus([("same", json!("same")), ("new", json!("old"))]);
    let ran = sandbox.run("replay c.jsonl --agent w -- echo.py");
    assert_eq!(ran.status, 1);
    assert_eq!(
        ran.out,
        "FAILED new\n  $.result\n    recorded  \"old\"\n    replayed  \"new\"\n2 cases: 1 passed, 1 failed\n"
    );
    assert_eq!(sandbox.json("replay c.jsonl --agent w --ignore $.result -- echo.py")["passed"], 2);
    assert!(!sandbox.path(".tapebus").exists());
}

#[test]
fn what_cannot_be_replayed_is_status_2_with_the_cause() {
    let sandbox = corpus([("m", json!(1))]);
    sandbox
        .run("replay c.jsonl --agent writer -- echo.py")
        .refused(r#"no cases: "writer" handled no message in the corpus, whose agents are ["w"]"#);
    sandbox.run("replay c.jsonl --agent w --ignore result -- echo.py").refused("is no JSONPath");
    sandbox.run("replay c.jsonl --agent w -- false").refused("before reading its input");
    sandbox.write("bad.jsonl", sandbox.read("c.jsonl").replace("handled_by", "handled"));
    sandbox.run("replay bad.jsonl --agent w -- echo.py").refused("bad.jsonl: line 2: handled: unknown field `handled`; the nearest known one is `handled_by`");
    sandbox.write("bad.jsonl", task("m", 1).to_string());
    sandbox.run("replay bad.jsonl --agent w -- echo.py").refused("line 1: a corpus starts with");
}

#[test]
fn an_agent_that_crashes_or_hangs_fails_that_case_only() {
    let sandbox = corpus([
        ("a", json!("a")),
        ("abort", json!(1)),
        ("b", json!("b")),
        ("hang", json!(1)),
        ("c", json!("c")),
    ]);
    for concurrency in [1, 5] {
        let verdict = sandbox.run(&format!("replay c.jsonl --agent w --timeout 1 --concurrency {concurrency} --json -- obedient.py")).lines().remove(0);
        let passed: Vec<&Value> =
            verdict["results"].as_array().unwrap().iter().map(|result| &result["passed"]).collect();
        assert_eq!(passed, [true, false, true, false, true], "{verdict}");
    }
}

#[test]
fn an_agent_that_takes_five_seconds_to_start_loses_no_case_to_a_shorter_timeout() {
    let sandbox = corpus([("a", json!("a")), ("b", json!("b"))]);
    let mut replay = sandbox.command("replay c.jsonl --agent w --timeout 1 -- sh -c");
    let agent = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/agents/echo.py");
    Ran::from(replay.args(["sleep 5; exec python3 -B \"$0\"", agent])).succeeded();
}

#[test]
fn markup_stays_text_and_a_credential_stays_out_of_every_report() {
    let (markup, key) = (
        "<script>alert(1)</script>]]>&\"'\u{1b}[31m\u{0}\u{ffff}",
        format!("sk-{}", "k3y".repeat(12)),
    );
    let sandbox = Sandbox::new();
    let case = json!({"message": task(markup, json!({markup: markup, "key": key})), "handled_by": "w", "result": {markup: "old"}});
    sandbox.write("c.jsonl", json_lines([json!({"tapebus_corpus": 1}), case]));
    let ran = sandbox.run("replay c.jsonl --agent w --junit r.xml --html r.html -- echo.py");
    let json = sandbox.run("replay c.jsonl --agent w --json -- echo.py").out;
    for report in [&ran.out, &sandbox.read("r.xml"), &sandbox.read("r.html")] {
        assert!(
            report.contains("alert(1)")
                && report.contains("redacted:")
                && !report.contains(['\u{1b}', '\0']),
            "{report}"
        );
        assert!(!report.contains(&key) && !json.contains(&key));
    }
    assert!(!sandbox.read("r.html").contains("<script"));
    let read = "import sys, xml.etree.ElementTree as tree; case = tree.parse(sys.argv[1]).find('*/testcase'); print(case.get('name'), len(case))";
    let parsed = Ran::from(
        std::process::Command::new("python3").args(["-c", read]).arg(sandbox.path("r.xml")),
    )
    .succeeded();
    assert_eq!(parsed.out, "<script>alert(1)</script>]]>&\"'\\u{1b}[31m\\0\\u{ffff} 1\n");
    sandbox
        .run("replay c.jsonl --agent w --html c.jsonl -- echo.py")
        .refused("would replace the input");
}

#[test]
fn a_review_writes_back_only_what_is_accepted_and_the_rules_beside_a_corpus_apply() {
    let sandbox = corpus([("a", json!("old")), ("b", json!("old")), ("c", json!("old"))]);
    sandbox.write("answers", "n\nwhat\ny\n");
    let mut review = sandbox.command("replay c.jsonl --agent w --review -- echo.py");
    assert_eq!(
        Ran::from(review.stdin(std::fs::File::open(sandbox.path("answers")).unwrap())).status,
        1
    );
    sandbox.run("replay c.jsonl --agent w --case b -- echo.py").succeeded();
    assert_eq!(sandbox.read("c.jsonl").matches("old").count(), 2);

    sandbox.write("c.rules.toml", "\u{feff}shape = '$.result'\r\nignore = '$.nothing'\r\n");
    assert!(
        sandbox
            .run("replay c.jsonl --agent w -- echo.py")
            .succeeded()
            .err
            .contains("matched nothing: ignore $.nothing")
    );
    sandbox.write("c.rules.toml", "judge = 'touch x'");
    sandbox
        .run("replay c.jsonl --agent w -- echo.py")
        .refused("c.rules.toml: line 1: judge: unknown field");
}

#[test]
fn a_compressed_recording_is_stable_and_replays_clean_with_the_users_own_secrets_masked() {
    let sandbox = Sandbox::new();
    sandbox.publish([task(
        "for-ann@example.org",
        json!({"to": "ann@example.org", "pay": "card 4111"}),
    )]);
    // It sends a secret that it was not given.
    sandbox
        .run("work --agent w --capability work --drain --exec -- sed s/card./bob@example.org,/")
        .succeeded();
    let record = |file| {
        sandbox.json(&format!(r"record --redact \w+@example\.org --redact \d{{4}} -o {file}"))
    };
    assert!(record("c.jsonl.zst")["redacted"].as_u64() > Some(4));
    record("again.jsonl.zst");
    assert_eq!(
        std::fs::read(sandbox.path("c.jsonl.zst")).unwrap(),
        std::fs::read(sandbox.path("again.jsonl.zst")).unwrap()
    );
    record("plain.jsonl");
    assert!(
        !sandbox.read("plain.jsonl").contains("example.org")
            && !sandbox.read("plain.jsonl").contains("card 4111")
    );

    let replay = |options: &str, name: &str| {
        sandbox.run(&format!(
            "replay c.jsonl.zst --agent w {options} --exec -- sed s/card./{name}@example.org,/"
        ))
    };
    replay("", "bob").succeeded();
    assert_eq!(replay("", "eve").status, 1);
    assert!(replay("--accept", "eve").err.contains("give the same patterns"));
    assert!(!replay(r"--accept --redact \w+@example\.org", "eve").succeeded().out.contains("eve@"));
    replay("", "eve").succeeded();
}

#[test]
fn import_filters_and_tags_transcripts_by_their_records_and_reads_content_parts() {
    let sandbox = Sandbox::new();
    let parts =
        json!([{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "x"}}]);
    let run = |reward| json!({"reward": reward, "messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": null}]});
    sandbox.write("runs.jsonl", json_lines([run(0), run(1)]));
    let import = |options| sandbox.run(&format!("import openai-chat runs.jsonl -o - {options}"));
    let lines = import("--where @.reward==1 --tag reward=$.reward").succeeded().lines();
    let case = &lines[2]["message"];
    assert_eq!(
        (lines.len(), &case["tags"], &case["payload"]["content"]),
        (3, &json!({"reward": "1"}), &parts)
    );
    assert_eq!(case["id"], import("").lines()[4]["message"]["id"]);
    import("--where @.reward==2").refused("none of the 2 transcripts passes");
    import("--tag reward=$.rewrad").refused("no record has anything");
}

#[test]
fn the_agent_gets_only_the_variables_that_are_named() {
    let sandbox =
        corpus([("environment", json!({"A": "shared", "B": null, "TAPEBUS_REPLAY": "1"}))]);
    Ran::from(
        sandbox
            .command("replay c.jsonl --agent w --env A -- obedient.py")
            .env("A", "shared")
            .env("B", "secret"),
    )
    .succeeded();
}

#[test]
fn import_pairs_parallel_calls_and_reused_ids_with_their_own_results() {
    let call = |id, city| json!({"id": id, "type": "function", "function": {"name": "weather", "arguments": json!({"city": city}).to_string()}});
    let result = |id, content| json!({"role": "tool", "tool_call_id": id, "content": content});
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "unanswered"},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": null, "tool_calls": [call("1", "Oslo"), call("2", "Rome")]},
        result("2", "hot"),
        result("1", "cold"),
        {"role": "assistant", "content": null, "tool_calls": [call("1", "Lima")]},
        result("1", "mild"),
        {"role": "assistant", "content": "It varies."},
    ]);
    let sandbox = Sandbox::new();
    let import = |text: String| {
        sandbox.write("chat.json", text);
        sandbox.run("import openai-chat chat.json -o -").succeeded().lines()
    };
    let lines = import(messages.to_string());
    assert_eq!(
        lines[1]["context"]["state"],
        json!({"system": "Be brief.", "messages": [messages[1]]})
    );
    assert_eq!(
        (&lines[2]["message"]["payload"], &lines[2]["result"]),
        (&messages[2], &messages[8])
    );
    let calls: Vec<_> = lines[3..]
        .iter()
        .map(|line| json!([line["message"]["payload"]["city"], line["result"]]))
        .collect();
    assert_eq!(json!(calls), json!([["Oslo", "cold"], ["Rome", "hot"], ["Lima", "mild"]]));
    assert_eq!(import(format!("\u{feff}{:#}\r\n", json!([{"messages": messages}]))), lines);

    sandbox.write("chat.json", json!([{"traj": messages}]).to_string());
    sandbox.run("import openai-chat chat.json -o out.jsonl").refused("--messages-at");
    assert!(!sandbox.path("out.jsonl").exists());
}

#[test]
fn neither_a_broken_agent_nor_a_mistyped_filter_replaces_a_corpus() {
    let sandbox = Sandbox::new();
    sandbox.publish([task("m1", 1)]);
    sandbox.lines("work --agent w --capability work --drain --exec -- cat");
    sandbox.lines("record --output c.jsonl");
    let before = sandbox.read("c.jsonl");
    let ran = sandbox.run("replay c.jsonl --agent w --exec --accept -- false");
    assert!(ran.status == 1 && ran.err.contains("accept it with --review"), "{}", ran.err);
    sandbox.run("record --agent typo --output c.jsonl").refused("left as it was");
    assert_eq!(sandbox.read("c.jsonl"), before);
}

#[test]
fn a_replayed_program_reaches_no_real_bus_unless_it_is_named() {
    let sandbox = Sandbox::new();
    sandbox.publish([task("m1", 1)]);
    sandbox.lines("work --agent w --capability work --drain --exec -- cat");
    sandbox.lines("record --output c.jsonl");
    sandbox.write("pay.json", task("pay", 40).to_string());
    sandbox.write(
        "agent.sh",
        format!("'{}' publish pay.json >&2 && cat", env!("CARGO_BIN_EXE_tapebus")),
    );
    let ran = sandbox.run("replay c.jsonl --agent w --exec -- sh agent.sh");
    assert!(ran.status == 1 && ran.out.contains("is being replayed"), "{}", ran.out);
    sandbox.run("show pay").refused("pay");
    sandbox
        .run("replay c.jsonl --agent w --exec --env TAPEBUS_BUS=.tapebus -- sh agent.sh")
        .succeeded();
    assert_eq!(sandbox.json("show pay")["state"], "queued");
}

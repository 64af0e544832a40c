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
    let verdict =
        sandbox.run("replay c.jsonl --agent w --timeout 2 --json -- obedient.py").lines().remove(0);
    let passed: Vec<&Value> =
        verdict["results"].as_array().unwrap().iter().map(|result| &result["passed"]).collect();
    assert_eq!(passed, [true, false, true, false, true]);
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

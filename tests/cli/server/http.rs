use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::{Running, Served};
use crate::sandbox::{Ran, Sandbox, task};

/// Runs the commands under the manual's first heading as they stand, but for the port.
#[test]
fn a_task_goes_from_curl_to_an_agent_in_another_process_and_back_as_the_docs_show() {
    let sandbox = Sandbox::new();
    let served = Served::start(&sandbox);
    assert_eq!(
        sandbox.path(".tapebus/server.json").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    sandbox.write("examples/shout.py", include_str!("../../../examples/shout.py"));
    let blocks: Vec<&str> = include_str!("../../../docs/server.md")
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap())
        .collect();
    let shell = |block: &str| {
        let binaries = std::path::Path::new(env!("CARGO_BIN_EXE_tapebus")).parent().unwrap();
        let mut shell = Command::new("bash");
        shell
            .args(["-e", "-c", &block.replace("127.0.0.1:7411", served.host())])
            .current_dir(sandbox.path(""));
        shell
            .env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()))
            .env("no_proxy", "127.0.0.1");
        shell
    };
    assert_eq!(blocks[0], "tapebus serve\n");
    let _agent =
        Running(shell(&blocks[1].replace("tapebus work", "exec tapebus work")).spawn().unwrap());
    let answers = Ran::from(&mut shell(blocks[2])).succeeded().lines();
    assert_eq!((&answers[0]["duplicate"], &answers[1]["result"]), (&json!(false), &json!("HELLO")));
}

#[test]
fn errors_have_the_fitting_status() {
    let sandbox = Sandbox::new();
    sandbox.write(".tapebus/tapebus.toml", "max_unfinished = 1");
    let served = Served::start(&sandbox);
    served.ok("POST /v1/messages", task("a/b c", 1));
    assert_eq!(served.ok("GET /v1/messages/a%2Fb%20c?wait=0.01", Value::Null)["state"], "queued");
    for (request, body, status, code) in [
        ("POST /v1/messages", task("a/b c", 2), 409, "conflict"),
        ("POST /v1/messages", json!({"traget": 1}), 400, "invalid"),
        ("POST /v1/messages", task("big", "x".repeat(8 << 20)), 413, "too_large"),
        ("GET /v1/messages/none", Value::Null, 404, "not_found"),
        ("GET /v1/messages/none?wiat=1", Value::Null, 400, "invalid"),
        ("GET /v1/messages/a%2Fb%20c/outcome?timeout_seconds=0.01", Value::Null, 408, "timeout"),
        ("GET /v1/events?after=7", Value::Null, 404, "not_found"),
        ("GET /v2", Value::Null, 404, "not_found"),
        ("DELETE /v1/status", Value::Null, 405, "invalid"),
    ] {
        let (found, answer) = served.call(&served.admin, request, body);
        assert_eq!((found, &answer["error"]["code"]), (status, &json!(code)), "{request}");
    }
    let busy = served.fetch(
        &[("authorization", &format!("Bearer {}", served.admin))],
        "POST /v1/messages",
        task("more", 1).to_string(),
    );
    assert_eq!(
        (busy.status().as_u16(), busy.headers()["retry-after"].to_str().unwrap()),
        (429, "1")
    );
}

#[test]
fn an_artifact_is_streamed_both_ways_and_is_never_served_as_a_page() {
    let sandbox = Sandbox::new();
    let (served, content) = (Served::start(&sandbox), "<script>".repeat(400_000));
    let authorization = format!("Bearer {}", served.admin);
    assert!(
        served
            .fetch(
                &[("authorization", &authorization)],
                "PUT /v1/artifacts/site/page.html",
                &content
            )
            .status()
            .is_success()
    );
    let fetched =
        served.fetch(&[("authorization", &authorization)], "GET /v1/artifacts/site/page.html", "");
    assert!(fetched.body() == content.as_bytes());
    assert_eq!(
        [&fetched.headers()["content-type"], &fetched.headers()["x-content-type-options"]],
        ["application/octet-stream", "nosniff"]
    );
}

#[test]
fn the_feed_is_live_and_resumes_from_a_cursor_across_a_restart() {
    let sandbox = Sandbox::new();
    let follow = |served: &Served, last_seen: &str| {
        let request = ureq::Agent::config_builder()
            .proxy(None)
            .build()
            .new_agent()
            .get(format!("{}/v1/events", served.url));
        let response = request
            .header("authorization", format!("Bearer {}", served.admin))
            .header("last-event-id", last_seen)
            .call();
        let lines = BufReader::new(response.unwrap().into_body().into_reader()).lines();
        lines.filter_map(|line| {
            serde_json::from_str::<Value>(line.unwrap().strip_prefix("data: ")?).ok()
        })
    };
    let served = Served::start(&sandbox);
    let mut live = follow(&served, "");
    served.ok("POST /v1/messages", task("m1", "unseen"));
    let first = live.next().unwrap();
    assert_eq!((&first["event"], &first["id"]), (&json!("published"), &json!("m1")));
    drop(served);

    sandbox.lines("work --agent w --capability work --drain -- echo.py");
    let served = Served::start(&sandbox);
    let resumed: Vec<Value> = follow(&served, &first["cursor"].to_string())
        .take(5)
        .map(|mut event| event["event"].take())
        .collect();
    assert_eq!(resumed, ["online", "delivered", "received", "done", "offline"]);
    let tail = sandbox
        .command("tail --after 0 --no-follow")
        .stderr(Stdio::inherit())
        .output()
        .unwrap()
        .stdout;
    assert!(
        String::from_utf8(tail).unwrap().contains("done        m1  to capability work  agent w")
    );
}

#[test]
fn every_command_works_against_a_url() {
    let (home, away) = (Sandbox::new(), Sandbox::new());
    let served = Served::start(&home);
    away.write(
        "in",
        crate::sandbox::json_lines([
            task("good", 1),
            task("bad", "fail"),
            task("nothing", Value::Null),
        ]),
    );
    away.write("file", "content");
    let copy = away.path("copy");
    for (command, words) in [
        ("publish in", "good  seq 1"),
        ("work --agent w --capability work --drain -- obedient.py", ""),
        ("publish in", "duplicate, done"),
        ("show good", "result    1"),
        ("status", "1 dead,"),
        ("agents", "w  offline"),
        ("dead list", "as told"),
        ("record -o -", r#""handled_by":"w","result":null"#),
        ("dead redrive bad", "redriven"),
        ("pause --agent w", "pause: agent w"),
        ("cancel bad", "cancelled 1 message"),
        ("scope open s --member w", "members: w"),
        ("say s hello", "seq"),
        ("context c", "version 0"),
        ("artifact put a file", "7 bytes"),
        ("artifact get a", "content"),
        ("token create --agent w", "tpb_"),
        ("token list", "agent w in default"),
        ("tail --after 0 --no-follow", "cancelled"),
        ("status --namespace other", "0 done"),
        ("trace good", "capability work  done"),
        ("list --state done", "good"),
        ("count", "total"),
        ("stats", "agent w"),
        ("panel", &format!("{}/#sign-in/", served.url)),
        ("erase --trace good", "erased 1 message"),
        ("verify", "no damage"),
        (&format!("backup {}", copy.display()), "copied"),
        ("bench --callers 2 --seconds 0.1", "a second"),
    ] {
        let ran = Ran::from(
            away.command(command)
                .env("TAPEBUS_BUS", &served.url)
                .env("TAPEBUS_TOKEN", &served.admin),
        )
        .succeeded();
        assert!(ran.out.contains(words), "{command}: {}", ran.out);
    }
    assert!(!away.path(".tapebus").exists());
    assert_eq!(away.json("show bad --bus copy")["state"], "cancelled");
    away.run(&format!("status --bus {}", served.url)).refused("set TAPEBUS_TOKEN");
}

use serde_json::json;

use crate::sandbox::{Ran, Sandbox, task};

const WORK: &str = "work --agent w --capability work --drain";

fn impatient() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write(".tapebus/tapebus.toml", "retry_backoff = \"1ms\"");
    sandbox
}

#[test]
fn a_stray_print_is_shown_as_text_and_otherwise_ignored() {
    let sandbox = Sandbox::new();
    sandbox.publish([task("m1", "hello")]);
    let ran = sandbox.run(&format!("{WORK} -- obedient.py")).succeeded();
    assert!(ran.err.contains("w: a stray print \\u{1b}[2J") && ran.out.is_empty(), "{}", ran.err);
    let shown = sandbox.json("show m1");
    assert_eq!((&shown["state"], &shown["result"]), (&json!("done"), &json!("hello")));
}

#[test]
fn a_message_that_aborts_its_process_is_dead_and_its_neighbours_finish() {
    let sandbox = impatient();
    sandbox.publish([task("poison", "abort"), task("a", 1), task("b", 2), task("c", 3)]);
    sandbox.lines(&format!("{WORK} -- obedient.py"));
    assert_eq!(sandbox.counts(), json!({"done": 3, "dead": 1}));
    let letter = sandbox.json("dead list");
    assert_eq!(
        (&letter["message"]["id"], &letter["error"]["code"]),
        (&json!("poison"), &json!("crashed"))
    );
    assert!(letter["attempts"].as_array().unwrap().len() >= 4);
}

#[test]
fn a_program_that_cannot_start_costs_no_message_an_attempt() {
    let sandbox = impatient();
    sandbox.publish([task("m1", 1)]);
    sandbox.run(&format!("{WORK} --max-retries 0 -- false")).refused("before reading its input");
    sandbox
        .run(&format!("{WORK} --max-retries 0 -- no-such-program"))
        .refused("cannot run no-such-program");
    sandbox
        .run(&format!("{WORK} --max-retries 0 --exec -- no-such-program"))
        .refused("cannot run no-such-program");
    assert_eq!(sandbox.counts(), json!({"queued": 1}));
}

#[test]
fn a_hung_program_is_started_again() {
    let sandbox = impatient();
    let mut stuck = task("stuck", "hang");
    (stuck["ttl_seconds"], stuck["max_retries"]) = (json!(0.3), json!(0));
    sandbox.publish([stuck, task("next", 1)]);
    sandbox.lines(&format!("{WORK} --concurrency 1 -- obedient.py"));
    assert_eq!(sandbox.counts(), json!({"done": 1, "dead": 1}));
}

#[test]
fn an_answer_that_is_not_json_fails_its_attempt_at_once_with_the_cause() {
    let sandbox = impatient();
    sandbox.publish([task("m1", "nan")]);
    sandbox.lines(&format!("{WORK} -- obedient.py"));
    assert!(
        sandbox.json("show m1")["error"]["message"]
            .as_str()
            .unwrap()
            .contains("the complete frame is not valid JSON")
    );
}

#[test]
fn an_error_comes_back_under_the_frames_ref() {
    let sandbox = Sandbox::new();
    sandbox.publish([task("m1", "ask")]);
    sandbox.lines(&format!("{WORK} -- obedient.py"));
    let reply = &sandbox.json("show m1")["result"];
    assert_eq!(
        (&reply["op"], &reply["ref"], &reply["error"]["code"]),
        (&json!("reply"), &json!(1), &json!("timeout"))
    );
}

#[test]
fn exec_runs_any_program_once_for_each_message() {
    let sandbox = impatient();
    sandbox.publish([
        task("json", 1),
        task("text", 2),
        task("fails", 3),
        task("$(touch owned)", "; touch owned"),
    ]);
    let script = r#"read -r it; case $it in 1) echo '{ "a": 1 }';; 2) echo two words;; 3) echo broke >&2; exit 9;; *) echo "$TAPEBUS_MESSAGE_ID";; esac"#;
    let ran =
        Ran::from(sandbox.command(&format!("{WORK} --exec -- sh -c")).arg(script)).succeeded();
    assert_eq!(ran.err.matches("fails failed: sh ended with exit status: 9").count(), 4);
    assert_eq!(
        [sandbox.json("show json")["result"].take(), sandbox.json("show text")["result"].take()],
        [json!({"a": 1}), json!("two words")]
    );
    let failed = sandbox.json("show fails");
    assert_eq!(failed["error"]["message"], "sh ended with exit status: 9: broke");
    assert_eq!(failed["attempts"].as_array().unwrap().len(), 4);
    assert!(!sandbox.path("owned").exists());
}

#[test]
fn a_programs_status_can_mark_an_outage_or_a_permanent_failure() {
    let sandbox = impatient();
    sandbox.write("script", "[ -e tried ] && exit 65; touch tried; exit 75");
    sandbox.publish([task("m1", 1)]);
    sandbox.lines(&format!("{WORK} --exec -- sh script"));
    let letter = sandbox.json("dead list");
    let attempts = letter["attempts"].as_array().unwrap().iter();
    assert_eq!(Vec::from_iter(attempts.map(|it| &it["outcome"])), ["unavailable", "failed"]);
}

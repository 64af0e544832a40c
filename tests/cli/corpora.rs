//! Real conversations, from the folder that `TAPEBUS_CORPORA` names. `tools/check` runs these
//! whenever it is set.

use std::fs;
use std::path::PathBuf;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::sandbox::{Ran, Sandbox};

fn corpora() -> PathBuf {
    PathBuf::from(std::env::var_os("TAPEBUS_CORPORA").expect("TAPEBUS_CORPORA is not set"))
        .canonicalize()
        .unwrap()
}

#[test]
#[ignore = "needs TAPEBUS_CORPORA"]
fn the_airline_transcripts_replay_clean_and_one_changed_argument_fails_its_case_alone() {
    let (sandbox, transcripts) =
        (Sandbox::new(), corpora().join("tau-bench-airline/gpt-4o-airline.json"));
    let imported = Ran::from(
        sandbox
            .command("import openai-chat --json --messages-at $[*].traj -o air.jsonl")
            .arg(&transcripts),
    );
    assert_eq!(
        imported.succeeded().lines(),
        [json!({"conversations": 200, "cases": 1341, "tool_calls": 1164, "redacted": 0})]
    );

    let replay = |changed: &[&str]| {
        let ran = Ran::from(
            sandbox
                .command("replay air.jsonl --agent assistant --json -- airline.py")
                .arg(&transcripts)
                .args(changed),
        );
        (ran.status, ran.lines().remove(0))
    };
    let (status, same) = replay(&[]);
    assert_eq!((status, &same["cases"], &same["passed"]), (0, &json!(1341), &json!(1341)));

    // The third turn of the first conversation looks up the user, and then searches for flights.
    let id = same["results"][2]["id"].as_str().unwrap();
    let (status, changed) = replay(&[id]);
    assert_eq!((status, &changed["passed"], &changed["failed"]), (1, &json!(1340), &json!(1)));
    let difference = json!({"path": "$.sent[0].payload.user_id", "expected": "mia_li_3668", "actual": "someone_else"});
    assert_eq!(
        changed["results"][2],
        json!({"id": id, "passed": false, "differences": [difference]})
    );
}

#[test]
#[ignore = "needs TAPEBUS_CORPORA"]
fn the_negotiations_go_through_publish_work_record_and_replay_unchanged() {
    #[derive(serde::Deserialize)]
    struct History {
        rounds: Vec<Box<RawValue>>,
    }
    #[derive(serde::Deserialize)]
    struct Recorded {
        message: Envelope,
        result: Value,
    }
    #[derive(serde::Deserialize)]
    struct Envelope {
        payload: Box<RawValue>,
    }
    let files = fs::read_dir(corpora().join("llm-deliberation/all_coop_temp1_base_gpt4")).unwrap();
    let history = |file: fs::DirEntry| {
        serde_json::from_slice::<History>(&fs::read(file.path()).unwrap()).unwrap()
    };
    let rounds: Vec<Box<RawValue>> =
        files.flatten().flat_map(|file| history(file).rounds).collect();
    assert_eq!(rounds.len(), 834);

    let sandbox = Sandbox::new();
    let message = |round| {
        format!(
            "{{\"target\": {{\"type\": \"capability\", \"name\": \"negotiate\"}}, \"payload\": {round}}}\n"
        )
    };
    sandbox.write("in", rounds.iter().map(message).collect::<String>());
    assert_eq!(sandbox.lines("publish in").len(), 834);
    sandbox.lines("work --agent party --capability negotiate --drain -- echo.py");
    sandbox.lines("record -o out.jsonl");

    let corpus = sandbox.read("out.jsonl");
    assert_eq!(corpus.lines().count(), 1 + 834);
    for (line, round) in corpus.lines().skip(1).zip(&rounds) {
        let recorded: Recorded = serde_json::from_str(line).unwrap();
        assert_eq!(recorded.message.payload.get().replace(' ', ""), round.get().replace(' ', ""));
        let values = [recorded.message.payload.get(), round.get()]
            .map(|text| serde_json::from_str::<Value>(text).unwrap());
        assert!(values[0] == values[1] && recorded.result == values[1]);
    }
    assert_eq!(sandbox.json("replay out.jsonl --agent party -- echo.py")["passed"], 834);
}

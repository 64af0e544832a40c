//! Real conversations, from the folder that `TAPEBUS_CORPORA` names. `tools/check` runs these
//! whenever it is set.

use std::collections::BTreeSet;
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
fn a_reworded_airline_agent_passes_and_each_changed_booking_call_fails_its_own_case_alone() {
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

    let failed = |options: &[String]| {
        let mut replay = sandbox.command("replay air.jsonl --agent assistant --json -- airline.py");
        let verdict = Ran::from(replay.arg(&transcripts).args(options)).lines().remove(0);
        assert_eq!((&verdict["cases"], &verdict["unmatched_rules"]), (&json!(1341), &json!([])));
        let results = verdict["results"].as_array().unwrap().iter();
        results
            .filter(|result| result["passed"] == false)
            .map(|result| result["id"].as_str().unwrap().to_owned())
            .collect::<BTreeSet<_>>()
    };
    assert_eq!(failed(&[]).len(), 0);
    let mut options = vec!["reword".to_owned()];
    assert!(failed(&options).len() > 1300);
    sandbox.write("air.rules.toml", include_str!("../../fixtures/airline.rules.toml"));
    assert_eq!(failed(&options).len(), 0);

    let changes_a_booking = regex::Regex::new(r#""name":"(?:book_|cancel_|update_|send_certificate)[^}]*},"source".*?"parent_id":"([^"]+)""#).unwrap();
    let corpus = sandbox.read("air.jsonl");
    let candidates: BTreeSet<String> =
        changes_a_booking.captures_iter(&corpus).map(|call| call[1].to_owned()).collect();
    let seeded: BTreeSet<String> =
        fastrand::Rng::with_seed(7).choose_multiple(candidates, 50).into_iter().collect();
    options.extend(
        seeded
            .iter()
            .zip(["drop", "add", "wrong"].iter().cycle())
            .map(|(case, change)| format!("{case}={change}")),
    );
    assert_eq!((seeded.len(), failed(&options)), (50, seeded));

    let successful = Ran::from(sandbox.command("import openai-chat --json --messages-at $[*].traj --where @.reward==1 -o good.jsonl").arg(&transcripts));
    assert_eq!(successful.succeeded().lines()[0]["cases"], 1341 - 824);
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

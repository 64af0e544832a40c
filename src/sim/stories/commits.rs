//! Under load a helper writes one group while the engine decides the next.

use std::time::Duration;

use super::Script;
use crate::engine::{Lane, Pace, PendingReply};
use crate::message::{Caller, Command, Error, Json, Message};
use crate::sim::Mishap;

fn busy() -> Script {
    let mut script = Script::new();
    script.say("advance 1s");
    script.rig.pace = Pace::Busy;
    script
}

/// Has the engine decide a publish, and gives the helper no turn.
fn publish(script: &mut Script, id: &str) -> PendingReply {
    let message = Box::new(Message::to("work", Json::default()).with_id(id));
    let answer =
        script.rig.submit(&Caller::admin().into(), Command::Publish { message, lease: None });
    script.rig.turn();
    answer
}

fn write_group(script: &mut Script) {
    assert!(script.rig.crew.run_one(Lane::Log), "a group is being written");
    script.rig.turn();
}

#[test]
fn each_answer_waits_for_its_own_group() {
    let mut script = busy();
    let mut answers = ["first", "second", "second"].map(|id| publish(&mut script, id));
    let mut answered = || answers.each_mut().map(|answer| answer.try_take().is_some());
    assert_eq!(answered(), [false; 3]);
    write_group(&mut script);
    assert_eq!(answered(), [true, false, false]);
    write_group(&mut script);
    assert_eq!(answered(), [false, true, true]);
}

#[test]
fn a_duplicate_waits_for_the_group_that_holds_the_original() {
    let mut script = busy();
    let [_, mut duplicate] = ["m", "m"].map(|id| publish(&mut script, id));
    assert!(duplicate.try_take().is_none());
    write_group(&mut script);
    assert!(duplicate.try_take().is_some());
}

#[test]
fn a_failed_group_takes_the_next_with_it() {
    let mut script = busy();
    let answers = ["first", "second"].map(|id| publish(&mut script, id));
    script.rig.disk.plan(0, Mishap::Error);
    write_group(&mut script);
    for mut answer in answers {
        assert!(matches!(answer.try_take(), Some(Err(Error::OutcomeUnknown(_)))));
    }
}

#[test]
fn the_engine_waits_for_a_slow_group_so_that_no_lease_runs_out_meanwhile() {
    let mut script = busy();
    let mut answer = publish(&mut script, "m");
    let sleep = script.rig.turn().unwrap();
    assert!(sleep < Duration::from_millis(100) && answer.try_take().is_none());
    script.rig.clock.pass(sleep);
    script.rig.turn();
    assert!(answer.try_take().is_some());
}

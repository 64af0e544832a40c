//! Under load a helper writes one group while the engine decides the next.

use std::time::Duration;

use super::Script;
use crate::engine::{Crew, Lane, Pace, PendingReply};
use crate::message::{Caller, Command, Error, Json, Message, Reply};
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

#[test]
fn each_group_on_a_slow_disk_gets_as_long_to_fill() {
    let mut script = busy();
    let clock = script.rig.clock.clone();
    script.rig.crew.start(Lane::Log, Box::new(move || clock.pass(Duration::from_millis(100))));
    publish(&mut script, "first");
    publish(&mut script, "second");
    let patience = script.rig.turn().unwrap();
    script.rig.clock.pass(patience);
    assert_eq!(script.rig.turn(), Some(patience));
}

#[test]
fn calls_that_write_nothing_do_not_put_off_the_marker() {
    let mut script = busy();
    script.rig.pace = Pace::Quiet;
    publish(&mut script, "m");
    let head = |script: &mut Script| {
        let mut answer =
            script.rig.submit(&Caller::admin().into(), Command::Events { after: None });
        script.rig.turn();
        while script.rig.crew.run_one(Lane::Reads) {}
        let Some(Ok(Reply::Happenings(head))) = answer.try_take() else { panic!("no answer") };
        head.cursor
    };
    let before = head(&mut script);
    script.rig.clock.pass(script.rig.settings.marker_delay);
    head(&mut script);
    assert!(head(&mut script) > before);
}

use std::time::Duration;

use super::*;
use crate::broker::Push;
use crate::message::{Failure, Json, Message, Registration};

#[test]
fn a_twenty_minute_outage_with_5000_tasks_queued_leaves_no_dead_letter() {
    let mut script = Script::with(|settings| settings.checkpoint_bytes = 1 << 20);
    script.run("status");
    let rig = &mut script.rig;
    let messages =
        (0..5000).map(|n| Message::to("work", Json::default()).with_id(format!("m{n}"))).collect();
    rig.call(Command::PublishAll { messages }).unwrap();
    let (agent, mut pushes) = rig.session("default", "w");
    rig.submit(
        &agent,
        Command::Register(Box::new(Registration::new("w").capability("work").concurrency(50))),
    );

    let mut deliveries_while_down = 0;
    for second in 0..30 * 60 {
        rig.advance(Duration::from_secs(1));
        while let Ok(Push::Deliver { lease, attempt, .. }) = pushes.try_recv() {
            assert_eq!(attempt, 1);
            if second < 20 * 60 {
                deliveries_while_down += 1;
                rig.submit(&agent, Command::fail(lease, Failure::unavailable("503")));
            } else {
                rig.submit(&agent, Command::complete(lease, Json::default().into()));
            }
        }
    }
    // The 50 that it held, and then about one probe a minute.
    assert!(deliveries_while_down < 50 + 35, "{deliveries_while_down}");
    script.run("status -> done=5000");
}

#[test]
fn repeated_outages_hold_the_agents_work_then_probe_and_resume_gradually() {
    let mut script = Script::new();
    script.run("register w can=work slots=4");
    (1..=13).for_each(|n| drop(script.say(&format!("publish m{n} to=work"))));
    script.run(
        "
        fail w m1 unavailable=true -> deliver m5 w
        fail w m2 unavailable=true -> deliver m6 w
        fail w m3 unavailable=true error=overloaded retry_after_seconds=30
    ",
    );
    assert_eq!(
        script.status().problems,
        ["agent w reported an outage (overloaded); its work is held, with a probe in 30 s"]
    );
    script.run(
        "
        fail w m4 unavailable=true
        fail w m5 unavailable=true
        fail w m6 unavailable=true
        advance 29s
        advance 1s                 -> deliver m7 w
        fail w m7 unavailable=true retry_after_seconds=10
        advance 9s
        advance 1s                 -> deliver m8 w
        complete w m8              -> deliver m9 w; deliver m10 w
        complete w m9              -> deliver m11 w; deliver m12 w
    ",
    );
    assert_eq!(script.say("complete w m10").len(), 2);
    assert!(script.status().problems.is_empty());
}

#[test]
fn an_outage_costs_attempts_once_it_has_lasted_a_day() {
    check(
        "
        register w can=work max_retries=0 ttl=2days
        publish m1 to=work         -> deliver m1 w
        fail w m1 unavailable=true
        advance 25h                -> deliver m1 w
        fail w m1 unavailable=true
        show m1                    -> dead (failed) w:unavailable w:failed
    ",
    );
}

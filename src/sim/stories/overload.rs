use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::broker::Push;
use crate::message::{
    Caller, Control, Error, Json, LeaseId, Limit, Location, Message, Registration, Target,
};

const TICK: Duration = Duration::from_millis(100);

fn tasks(source: &str, count: usize) -> Command {
    let task = |n| Message {
        source: Some(source.into()),
        ttl_seconds: Some(15.0),
        ..Message::to("work", Json::default()).with_id(format!("{source}{n}"))
    };
    Command::PublishAll { messages: (0..count).map(task).collect() }
}

/// Tasks take 0.1 to 1 s, and then ten times as long. One in fifty takes twice that, and so times out.
#[test]
fn a_retry_storm_evicts_no_agent_wastes_few_deliveries_obeys_a_pause_and_finishes() {
    let mut script = Script::with(|settings| {
        (settings.checkpoint_bytes, settings.max_segment_bytes) = (4 << 20, 1 << 20)
    });
    script.run("status");
    let (rig, mut random) = (&mut script.rig, fastrand::Rng::with_seed(1));
    let mut agents = Vec::new();
    for name in (0..20).map(|n| format!("w{n}")) {
        let (caller, pushes) = rig.session("default", &name);
        let registration = Registration {
            location: Location::Remote,
            ..Registration::new(name).capability("work").concurrency(10)
        };
        rig.submit(&caller, Command::Register(Box::new(registration)));
        agents.push((caller, pushes, Vec::<(u64, LeaseId)>::new()));
    }
    rig.call(tasks("flood", 50_000)).unwrap();

    let (mut deliveries, mut timeouts, admin, paused) =
        (0, 0, Arc::new(Caller::admin()), 1000..1200);
    for tick in 0.. {
        let was_paused = paused.contains(&(tick.max(1) - 1));
        for (caller, pushes, running) in &mut agents {
            assert!(!pushes.is_closed(), "an agent was evicted");
            while let Ok(push) = pushes.try_recv() {
                let Push::Deliver { lease, .. } = push else {
                    timeouts += 1;
                    continue;
                };
                assert!(!was_paused, "a delivery followed the pause");
                let slowdown = if tick < 100 { 1 } else { 10 };
                running.push((
                    tick + slowdown * if random.u8(..50) == 0 { 20 } else { random.u64(1..=10) },
                    lease,
                ));
                deliveries += 1;
            }
            for (_, lease) in running.extract_if(.., |(ends, _)| *ends <= tick) {
                rig.submit(caller, Command::complete(lease, Json::default().into()));
            }
            if tick % 50 == 0 {
                rig.submit(caller, Command::Heartbeat { state: None });
            }
        }
        // The pause comes in the same group as completions that free slots.
        for (_, action) in [(paused.start, Control::Pause), (paused.end, Control::Resume)]
            .into_iter()
            .filter(|(at, _)| *at == tick)
        {
            rig.submit(&admin, Command::Control { action, target: Target::capability("work") });
        }
        rig.advance(TICK);
        if tick % 100 == 0
            && matches!(rig.call(Command::Status {}), Ok(Reply::Status(status)) if status.messages.unfinished() == 0)
        {
            break;
        }
    }
    println!("{deliveries} deliveries, {timeouts} timeouts");
    assert!(timeouts > 500 && deliveries < 60_000, "{deliveries} deliveries, {timeouts} timeouts");
    script.run("status -> done=50000");
}

#[test]
fn with_a_limit_of_5000_the_flooding_sender_is_busy_and_a_quiet_one_is_still_served() {
    for is_for_target in [false, true] {
        let mut script = Script::with(|settings| match is_for_target {
            true => {
                settings.limits =
                    vec![Limit { target: Target::capability("work"), max_unfinished: 5000 }]
            }
            false => settings.max_unfinished = 5000,
        });
        script.run("register w can=work slots=1");
        let Ok(Reply::Published(flood)) = script.rig.call(tasks("flood", 50_000)) else { panic!() };
        assert!(
            flood.receipts.len() == 4500
                && matches!(flood.refused, Some(Error::Busy { retry_after, .. }) if !retry_after.is_zero())
        );
        script.run(
            "
            publish more to=work source=flood             -> more busy; deliver flood0 w
            publish flood9 to=work source=flood           -> duplicate queued
            publish quiet to=work source=quiet priority=9
            complete w flood0 send=next:work              -> deliver quiet w
        ",
        );
        assert_eq!(script.say("publish elsewhere to=other source=flood").is_empty(), is_for_target);
    }
}

#[test]
fn a_retry_is_held_back_behind_the_backlog_and_an_agent_can_ask_for_a_pause() {
    check(
        "
        register w can=work slots=1
        publish m1 to=work       -> deliver m1 w
        publish m2 to=work
        publish m3 to=work
        fail w m1                -> deliver m2 w
        backoff as=w seconds=30
        complete w m2
        advance 29s
        advance 1s               -> deliver m3 w
        complete w m3            -> deliver m1 w attempt=2
    ",
    );
}

#[test]
fn a_control_signal_passes_a_full_bus_and_goes_ahead_of_all_that_waits() {
    Script::with(|settings| settings.max_unfinished = 1).run(
        "
        publish m1 to=agent/w priority=9
        advance 1h
        publish m2 to=agent/w                       -> m2 busy
        publish stop to=agent/w type=control_signal
        register w slots=1                          -> deliver stop w
    ",
    );
}

//! Retention, compaction, erasing and a full disk.

use super::*;
use crate::index;

impl Script {
    /// Runs messages `{prefix}0` and up through agent `w`, each with about 1 KB of payload.
    fn work_through(&mut self, prefix: &str, count: usize) -> &mut Self {
        let payload = "x".repeat(1000);
        for id in (0..count).map(|n| format!("{prefix}{n}")) {
            self.run(&format!("publish {id} to=work payload={payload} -> deliver {id} w \n complete w {id} result={id}"));
        }
        self
    }

    fn lose_index(&mut self) -> &mut Self {
        self.rig.close().unwrap();
        self.rig.disk.remove(index::FILE).unwrap();
        self.run("restart")
    }

    fn log_bytes(&self) -> u64 {
        self.rig.disk.used()
            - self.rig.disk.open(index::FILE).map_or(0, |file| file.size().unwrap())
    }
}

#[test]
fn seq_goes_on_after_retention_has_removed_everything() {
    let mut script = Script::new();
    script.run("register w can=work").work_through("m", 100).run(
        "
        advance 7days
        status   -> done=100
        advance 1day
        status
        show m99 -> m99 not_found
        crash
    ",
    );
    script.lose_index().run("publish m0 to=work");
    assert_eq!(script.report("m0").message.seq.unwrap().0, 101);
}

#[test]
fn a_completed_id_is_still_a_duplicate_after_compaction_and_a_restart() {
    let mut script = Script::new();
    script.run(
        "
        register w can=work
        publish m1 to=work deliver_in=6days
        advance 6days           -> deliver m1 w
        complete w m1 result=first
        advance 3days
        purge
        crash
        publish m1 to=work      -> duplicate done \"first\"
    ",
    );
    script.lose_index().run("publish m1 to=work -> duplicate done \"first\"");
}

#[test]
fn after_compaction_the_log_alone_gives_the_same_messages_results_dead_letters_and_contexts() {
    let mut script = Script::new();
    script.run(
        r#"
        write_context conversation_id=c expected_version=0 change={"state":["a"]}  -> 1
        register w can=work
        publish dead to=work in=c                                                  -> deliver dead w
        request step to=work by=w/dead                                             -> deliver step w
        complete w step result=1                                                   -> step result 1
        extend w dead progress=nearly
        fail w dead retry=false state=broken
        write_context conversation_id=c expected_version=1 change={"state":["b"]}  -> 2
        write_context conversation_id=c expected_version=2 change={"state":["c"]}  -> 3
        write_context conversation_id=c expected_version=3 change={"append":["d"]} -> 4
        publish waiting to=nobody
    "#,
    );
    let letter = script.letter("dead");
    script.work_through("old", 100).run("advance 20days").work_through("new", 3);
    assert_eq!(script.copies_of("old50"), 0);
    let expected = r#"
        list                                              -> dead step waiting new0 new1 new2
        status                                            -> dead=1 done=4 queued=1
        show new1                                         -> done "new1" w:done
        read_context conversation_id=c                    -> v4 ["c","d"]
        read_context conversation_id=c snapshot_version=2 -> read_context not_found
    "#;
    assert_eq!(script.run(expected).letter("dead"), letter);
    assert_eq!(script.lose_index().run(expected).letter("dead"), letter);
    script.run(
        "
        register w can=work
        redrive dead                   -> deliver dead w
        request step to=work by=w/dead -> step result 1
    ",
    );
}

#[test]
fn a_stuck_message_keeps_its_call_chain_but_not_its_finished_siblings() {
    check(
        "
        register w can=work
        publish root to=work                           -> deliver root w
        complete w root send=middle:work,sibling:work  -> deliver middle w; deliver sibling w
        complete w middle send=stuck:nobody
        complete w sibling
        advance 30days
        list                                           -> root middle stuck
        cancel stuck                                   -> 1
        advance 30days
        list
    ",
    );
}

#[test]
fn one_held_message_pins_only_its_own_bytes_while_a_hundred_segments_drain() {
    let mut script =
        Script::with(|settings| settings.retention = std::time::Duration::from_secs(60));
    script.run(
        "register w can=work \n publish held to=work payload=precious ttl=1year -> deliver held w",
    );
    let mut most = 0;
    for round in 0..80 {
        script.work_through(&format!("r{round}-"), 10).run("advance 30s");
        most = most.max(script.log_bytes());
    }
    // 900 KB have passed through segments of 8 KiB, and 30 KB are within retention at a time.
    assert!(most < 160 << 10, "{most}");
    script.run("crash \n register w can=work -> deliver held w attempt=2");
    assert_eq!(script.report("held").message.payload.as_str(), "\"precious\"");
}

#[test]
fn space_comes_back_after_a_burst_with_no_further_calls() {
    let mut script = Script::with(|settings| settings.max_segment_bytes = 1 << 20);
    script.run("register w can=work").work_through("m", 3000);
    let (log, all) = (script.log_bytes(), script.rig.disk.used());
    script.run("advance 8days");
    assert!(log > 3 << 20 && script.log_bytes() < 160 << 10, "{log} to {}", script.log_bytes());
    assert!(
        script.rig.disk.used() - script.log_bytes() < (all - log) / 4,
        "{all} to {}",
        script.rig.disk.used()
    );
}

#[test]
fn a_size_limit_lets_the_oldest_finished_work_go_early_and_nothing_else() {
    let mut script = Script::with(|settings| settings.max_log_bytes = Some(100 << 10));
    script.run("register w can=work \n publish waiting to=nobody").work_through("m", 1000).run(
        "
        show m0      -> m0 not_found
        show m950    -> done \"m950\" w:done
        show waiting -> queued
    ",
    );
    assert!(script.log_bytes() < 250 << 10, "{}", script.log_bytes());
    // With more unfinished work than the limit, the bus still comes to rest.
    (0..300).for_each(|n| {
        drop(script.say(&format!("publish q{n} to=nobody payload={}", "x".repeat(1000))))
    });
    script.run("status -> queued=301");
}

#[test]
fn a_full_disk_refuses_new_work_lets_the_rest_drain_and_resumes_by_itself() {
    let (mut script, payload) = (Script::new(), "x".repeat(3000));
    script.run("status");
    script.rig.disk.set_capacity(script.rig.disk.used() + (150 << 10));
    let stored = (0..)
        .take_while(|n| script.say(&format!("publish m{n} to=work payload={payload}")).is_empty())
        .count();
    assert!(stored > 10);
    script.run(&format!(
        "
        publish more to=work payload={payload} -> more disk_full
        crash
        publish more to=work payload={payload} -> more disk_full
        register w can=work slots=1            -> deliver m0 w
    "
    ));
    assert!(script.status().problems[0].starts_with("the disk is full; new work"));
    (1..stored).for_each(|n| _ = script.run(&format!("complete w m{} -> deliver m{n} w", n - 1)));
    script.rig.disk.set_capacity(u64::MAX);
    script.run("advance 1s \n publish more to=nobody");
    assert_eq!(script.status().messages.done as usize, stored - 1);
}

#[test]
fn once_the_reserve_is_spent_deliveries_and_lease_clocks_stop_and_no_completion_is_lost() {
    let (mut script, result) = (Script::new(), "x".repeat(100_000));
    script.run(
        "
        register w can=work slots=2
        publish m1 to=work ttl=30s -> deliver m1 w
        publish m2 to=work ttl=30s -> deliver m2 w
        publish m3 to=work
    ",
    );
    script.rig.disk.set_capacity(script.rig.disk.used());
    script.run(&format!(
        "complete w m1 result={result} \n advance 1h \n status -> in_flight=2 queued=1"
    ));
    script.rig.disk.set_capacity(u64::MAX);
    script.run("advance 1s -> deliver m3 w \n complete w m2 \n status -> done=2 in_flight=1");
}

#[test]
fn retention_frees_a_full_disk() {
    let mut script = Script::new();
    script.run("register w can=work").work_through("m", 200);
    script.rig.disk.set_capacity(script.rig.disk.used());
    let big = format!("publish big to=nobody payload={}", "x".repeat(50_000));
    script.run(&format!("{big} -> big disk_full \n advance 8days \n {big}"));
}

#[test]
fn a_failed_sync_stops_the_bus_and_its_callers_learn_that_the_outcome_is_unknown() {
    let mut script = Script::new();
    script.run("publish m1 to=work \n advance 1s");
    script.rig.disk.plan(1, crate::sim::disk::Mishap::Error);
    script.run(
        "
        publish m2 to=work -> m2 outcome_unknown
        publish m3 to=work -> m3 stopped
        crash
        show m1            -> queued
        show m3            -> m3 not_found
    ",
    );
}

#[test]
fn a_purge_that_a_crash_interrupts_goes_on_by_itself() {
    let mut script = Script::new();
    script.run("register w can=work").work_through("m", 50).run(
        "
        publish secret to=nobody payload=classified
        forget ids=[\"secret\"] -> 1
    ",
    );
    let _unanswered = script.rig.submit(&crate::message::Caller::admin().into(), Command::Purge {});
    script.rig.turn();
    assert_eq!(script.copies_of("classified"), 1);
    script.run("crash \n status -> done=50");
    assert_eq!(script.copies_of("classified") + script.copies_of("secret"), 0);
}

#[test]
fn a_jump_of_the_wall_clock_wipes_no_history_even_across_a_restart() {
    let mut script = Script::new();
    script.run("register w can=work").work_through("m", 3).run(
        "
        wall forward 1year
        advance 1h
        restart
        status -> done=3
    ",
    );
}

#[test]
fn cancelling_works_on_a_disk_too_full_for_deliveries() {
    let mut script = Script::new();
    script.run("register w can=work \n publish m1 to=work -> deliver m1 w \n publish m2 to=work -> deliver m2 w");
    script.rig.disk.set_capacity(script.rig.disk.used());
    script.run(&format!(
        "complete w m1 result={} \n cancel m2 -> 1; stop m2 w cancelled",
        "x".repeat(100_000)
    ));
    assert_eq!(
        script.status().problems,
        ["the disk is full; deliveries and lease clocks have stopped"]
    );
}

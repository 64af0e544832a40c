use super::*;

#[test]
fn versions_are_immutable_and_written_by_compare_and_set() {
    check(
        r#"
        read_context conversation_id=c                                                 -> v0 {}
        write_context conversation_id=c expected_version=0 change={"append":{"h":[1]}} -> 1
        write_context conversation_id=c expected_version=1 change={"append":{"h":[2]}} -> 2
        write_context conversation_id=c expected_version=1 change={"state":0}          -> write_context stale_context
        write_context conversation_id=c expected_version=2 change={"append":[3]}       -> write_context invalid
        write_context conversation_id=c expected_version=2 change={"state":[9]}        -> 3
        crash
        read_context conversation_id=c                                                 -> v3 [9]
        read_context conversation_id=c snapshot_version=2                              -> v2 {"h":[1,2]}
        publish m1 to=work in=c@4                                                      -> m1 not_found
    "#,
    );
}

#[test]
fn the_latest_version_is_pinned_at_first_delivery_and_retries_read_it() {
    check(
        r#"
        publish m1 to=work in=c
        write_context conversation_id=c expected_version=0 change={"state":1} -> 1
        register w can=work                                                   -> deliver m1 w
        write_context conversation_id=c expected_version=1 change={"state":2} -> 2
        crash
        register w can=work                                                   -> deliver m1 w attempt=2
        context w m1                                                          -> v1 1
    "#,
    );
}

#[test]
fn a_completion_that_loses_the_race_stores_nothing_and_runs_again_on_the_latest_for_free() {
    check(
        r#"
        register w can=work max_retries=0
        publish m1 to=work in=c                               -> deliver m1 w
        publish m2 to=work in=c                               -> deliver m2 w
        complete w m1 context={"append":["one"]}
        complete w m2 context={"append":["two"]} send=f:next  -> m2 stale_context; deliver m2 w
        show f                                                -> f not_found
        context w m2                                          -> v1 ["one"]
        complete w m2 context={"append":["two"]}
        read_context conversation_id=c                        -> v2 ["one","two"]
    "#,
    );
}

#[test]
fn appending_stores_the_addition_and_not_the_history_again() {
    let (mut script, turn) = (Script::new(), "x".repeat(1000));
    for version in 0..200 {
        script.run(&format!(r#"write_context conversation_id=c expected_version={version} change={{"append":["{turn}"]}} -> {}"#, version + 1));
    }
    // Whole states would take 20 MB.
    assert!(script.rig.disk.used() < 1 << 20, "{}", script.rig.disk.used());
}

#[test]
fn new_versions_can_be_subscribed_to_and_a_repeated_write_adds_nothing() {
    check(
        r#"
        register watcher subscriptions=["$context.c"]
        register w can=work
        write_context conversation_id=c expected_version=0 change={"append":[1]} id=once -> 1; deliver .event_notify watcher
        write_context conversation_id=c expected_version=0 change={"append":[1]} id=once -> 1
        publish m1 to=work in=c              -> deliver m1 w
        complete w m1 context={"append":[2]} -> deliver .event_notify watcher
        context watcher .event_notify        -> v2 [1,2]
    "#,
    );
}

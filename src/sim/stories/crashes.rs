use super::*;

#[test]
fn what_another_agent_completed_after_a_timeout_is_not_redelivered_after_a_crash() {
    check(
        "
        register a can=work
        publish m1 to=work ttl=30s -> deliver m1 a
        register b can=work
        advance 31s                -> stop m1 a timeout; deliver m1 b attempt=2
        complete b m1
        crash
        register a can=work
        advance 1h
        status                     -> done=1
    ",
    );
}

#[test]
fn a_crash_frees_local_leases_at_once_and_costs_an_attempt_but_a_clean_stop_costs_none() {
    check(
        "
        register w can=work
        publish m1 to=work  -> deliver m1 w
        restart
        register w can=work -> deliver m1 w
        leave w
        register w can=work -> deliver m1 w
        crash
        register w can=work -> deliver m1 w attempt=2
        show m1             -> delivered w:released w:released w:crashed
    ",
    );
}

#[test]
fn a_remote_agent_keeps_the_leases_it_lists_and_is_sent_the_others_again() {
    check(
        "
        register w remote can=work
        publish m1 to=work                -> deliver m1 w
        publish m2 to=work                -> deliver m2 w
        crash
        register w remote can=work keep=m1 -> deliver m2 w
        complete w m1
        show m1                           -> done null w:done
    ",
    );
}

#[test]
fn a_message_that_kills_its_process_is_dead_and_its_neighbours_finish() {
    check(
        "
        publish poison to=work max_retries=1 priority=9
        publish near to=work max_retries=1
        register w child can=work -> deliver poison w; deliver near w
        kill w
        register w child can=work -> deliver poison w attempt=2; deliver near w attempt=2
        kill w
        advance 1s
        # Both are out of attempts, and neither ran alone.
        publish fresh to=work
        register w child can=work -> deliver poison w attempt=3
        kill w
        show poison               -> dead (crashed) w:crashed w:crashed w:crashed
        register w child can=work -> deliver near w attempt=3
        complete w near           -> deliver fresh w
    ",
    );
}

#[test]
fn running_alone_clears_the_whole_process_but_lets_the_messages_own_calls_through() {
    check(
        "
        register planner can=plan max_retries=0
        register tool can=look max_retries=0
        publish m1 to=plan                -> deliver m1 planner
        publish m2 to=look                -> deliver m2 tool
        crash
        register tool can=look            -> deliver m2 tool attempt=2
        register planner can=plan
        publish m3 to=look
        complete tool m2                  -> deliver m1 planner attempt=2
        request step to=look by=planner/m1 -> deliver step tool
        complete tool step result=1       -> step result 1
        complete planner m1               -> deliver m3 tool
    ",
    );
}

#[test]
fn ancestors_and_descendants_do_not_count_as_neighbours() {
    check(
        "
        register w can=work max_retries=0
        publish m1 to=work           -> deliver m1 w
        request step to=work by=w/m1 -> deliver step w
        crash
        status                       -> dead=2
    ",
    );
}

#[test]
fn another_process_is_no_neighbour() {
    check(
        "
        register a child can=work max_retries=0
        register b child can=work max_retries=0
        publish m1 to=work -> deliver m1 a
        publish m2 to=work -> deliver m2 b
        kill a
        status             -> dead=1 in_flight=1
    ",
    );
}

#[test]
fn a_wall_clock_that_jumps_a_day_each_way_moves_no_lease_order_or_history() {
    check(
        "
        register w can=work slots=1
        publish m0 to=work          -> deliver m0 w
        complete w m0 result=0
        publish m1 to=work ttl=30s  -> deliver m1 w
        publish m2 to=work
        wall forward 1day
        advance 10s
        publish m3 to=work
        wall back 2days
        publish m4 to=work
        publish m5 to=later deliver_in=1m
        advance 19s
        complete w m1               -> deliver m2 w
        complete w m2               -> deliver m3 w
        complete w m3               -> deliver m4 w
        complete w m4
        restart after 30s
        register l can=later
        advance 10s
        advance 1s                  -> deliver m5 l
        publish m0 to=work          -> duplicate done 0
    ",
    );
}

#[test]
fn a_remote_agents_extension_outlasts_a_restart() {
    Script::with(|settings| settings.missed_heartbeats = 9999).run(
        "
        register w remote can=work
        publish m1 to=work ttl=30s -> deliver m1 w
        extend w m1 seconds=3600
        crash
        register w remote can=work keep=m1
        advance 59m
        complete w m1
    ",
    );
}

use super::*;
use crate::message::{Filter, Paging, State, Trace};

impl Script {
    fn trace(&mut self, id: &str) -> Trace {
        match self.rig.call(Command::Trace { id: id.into() }) {
            Ok(Reply::Trace(trace)) => trace,
            other => panic!("{other:?}"),
        }
    }

    /// By pages of two.
    fn found(&mut self, filter: &Filter, newest_first: bool) -> Vec<String> {
        let (mut ids, mut page) =
            (Vec::new(), Paging { limit: Some(2), newest_first, ..Paging::default() });
        loop {
            let Ok(Reply::Page(found)) =
                self.rig.call(Command::Find { filter: Box::new(filter.clone()), page })
            else {
                panic!("no page");
            };
            ids.extend(found.reports.into_iter().map(|report| report.message.id));
            page.cursor = found.next;
            if page.cursor.is_none() {
                return ids;
            }
        }
    }
}

#[test]
fn a_trace_splits_each_hops_time_and_is_the_same_after_a_restart() {
    let mut script = Script::new();
    script.run(
        r#"
        publish job to=plan tags={"traceparent":"00-abc-def-01"}
        advance 1s
        register p can=plan           -> deliver job p
        advance 2s
        request sub to=search by=p/job
        advance 3s
        register s can=search         -> deliver sub s
        advance 4s
    "#,
    );
    script.say("complete s sub");
    script.run("advance 5s \n complete p job");
    let trace = script.trace("sub");
    let times = trace.hops.iter().map(|hop| {
        (hop.depth, [hop.queued_ms, hop.working_ms, hop.waiting_ms].map(|ms| (ms / 1e3).round()))
    });
    assert_eq!(times.collect::<Vec<_>>(), [(0, [1.0, 7.0, 7.0]), (1, [3.0, 4.0, 0.0])]);
    assert_eq!(trace.hops[1].report.message.tags["traceparent"], "00-abc-def-01");
    script.say("restart");
    assert_eq!(script.trace("job").hops, trace.hops);
}

#[test]
fn a_hang_is_laid_at_the_handler_that_is_silent_and_not_at_the_one_that_waits_for_it() {
    let mut script = Script::new();
    script.run(
        "
        register p can=plan
        register s can=search
        publish job to=plan          -> deliver job p
        request sub to=search by=p/job  -> deliver sub s
        advance 14s
    ",
    );
    assert!(script.status().problems.is_empty());
    script.run("advance 16s");
    let status = script.status();
    let hang =
        status.problems.iter().filter(|problem| problem.contains("hung")).collect::<Vec<_>>();
    assert_eq!(
        hang,
        ["agent s may be hung: no progress on capability search for 30 s; last ACK delivered"]
    );
    assert_eq!((&*status.examples[hang[0]], &*status.running[0].waiting_on[0].name), ("sub", "s"));
}

#[test]
fn pages_hold_each_match_once_in_either_order_in_memory_and_in_the_index() {
    let mut script = Script::new();
    script.run("register w can=work slots=1");
    for n in 0..9 {
        script.say(&format!(
            r#"publish m{n} to={} tags={{"third":"{}"}}"#,
            ["work", "absent"][n % 2],
            n % 3
        ));
        if n % 2 == 0 {
            script.say(&format!("complete w m{n}"));
        }
    }
    let cases = [
        (Filter::default(), "012345678"),
        (Filter { agent: Some("w".into()), ..Filter::default() }, "02468"),
        (Filter { states: vec![State::Queued], ..Filter::default() }, "1357"),
        (Filter { tags: vec![("third".into(), "0".into())], ..Filter::default() }, "036"),
        (
            Filter {
                target: Some("absent".into()),
                tags: vec![("third".into(), "1".into())],
                ..Filter::default()
            },
            "17",
        ),
        (Filter { trace_id: Some("m4".into()), ..Filter::default() }, "4"),
    ];
    for _ in 0..2 {
        for (filter, numbers) in &cases {
            let mut ids: Vec<String> = numbers.chars().map(|n| format!("m{n}")).collect();
            assert_eq!(script.found(filter, false), ids);
            ids.reverse();
            assert_eq!(script.found(filter, true), ids);
        }
        script.say("restart");
    }
}

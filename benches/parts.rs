//! The parts of the bus, each through the public API: `cargo bench --bench parts`.

#![allow(missing_docs)]

use std::hint::black_box;

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use tapebus::{Bus, ContextChange, Json, Message, Registration, Selection, Seq, json};
use tokio::runtime::Runtime;

const BATCH: usize = 1000;

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().build().unwrap()
}

fn message() -> Message {
    Message::to("work", json!({"text": "tide ".repeat(200)}))
}

/// Publishes and completes a batch of messages, with the ids `{round}-0` and up.
async fn work_through(bus: &Bus, round: usize) {
    let mut inbox = bus
        .connect(Registration::new("worker").capability("work").concurrency(BATCH as u32))
        .await
        .unwrap();
    bus.publish_all((0..BATCH).map(|n| message().with_id(format!("{round}-{n}"))).collect())
        .await
        .unwrap();
    let mut completions = tokio::task::JoinSet::new();
    for _ in 0..BATCH {
        let delivery = inbox.next_delivery().await.unwrap();
        completions.spawn(async move { delivery.complete(json!(1)).await.unwrap() });
    }
    completions.join_all().await;
}

fn parsing(criterion: &mut Criterion) {
    let text = serde_json::to_string(&message()).unwrap();
    criterion.bench_function("parse a 1 KiB message", |bencher| {
        bencher.iter(|| serde_json::from_str::<Message>(black_box(&text)).unwrap());
    });
    let dense = serde_json::to_string_pretty(
        &(0..100).map(|n| json!({"n": n, "of": [1.5, "x"]})).collect::<Vec<_>>(),
    )
    .unwrap();
    criterion.bench_function("compact pretty-printed JSON", |bencher| {
        bencher.iter(|| black_box(&dense).parse::<Json>().unwrap())
    });
}

fn writing(criterion: &mut Criterion) {
    let (runtime, mut group) = (runtime(), criterion.benchmark_group("a batch of 1,000"));
    let fresh = || {
        let directory = tempfile::tempdir().unwrap();
        (runtime.block_on(Bus::open(&directory)).unwrap(), directory)
    };
    group.throughput(Throughput::Elements(BATCH as u64)).sample_size(20);
    group.bench_function("publish to a new bus", |bencher| {
        let publish = |(bus, _): &mut (Bus, _)| {
            runtime.block_on(bus.publish_all(vec![message(); BATCH])).unwrap()
        };
        bencher.iter_batched_ref(fresh, publish, BatchSize::PerIteration);
    });
    group.bench_function("publish, deliver and complete", |bencher| {
        let ((bus, _directory), mut rounds) = (fresh(), 0..);
        bencher.iter(|| runtime.block_on(work_through(&bus, rounds.next().unwrap())));
    });
}

fn history(criterion: &mut Criterion) {
    let (runtime, directory) = (runtime(), tempfile::tempdir().unwrap());
    let open = || runtime.block_on(Bus::open(&directory)).unwrap();
    let bus = open();
    (0..100).for_each(|round| runtime.block_on(work_through(&bus, round)));
    for version in 0..100 {
        runtime
            .block_on(bus.write_context(
                "chat",
                version,
                ContextChange::Append(json!({"turns": [version]}).into()),
            ))
            .unwrap();
    }
    drop(bus);

    let mut group = criterion.benchmark_group("with 100,000 finished");
    group.sample_size(20).bench_function("open and close", |bencher| bencher.iter(open));
    let (bus, mut ids) = (open(), (0..).map(|n| format!("{}-{}", n * 7 % 100, n * 13 % BATCH)));
    group.bench_function("show", |bencher| {
        bencher.iter(|| runtime.block_on(bus.show(&ids.next().unwrap())).unwrap())
    });
    group.bench_function("publish a duplicate", |bencher| {
        bencher.iter(|| {
            runtime.block_on(bus.publish(message().with_id(ids.next().unwrap()))).unwrap()
        });
    });
    group.bench_function("list a page", |bencher| {
        bencher.iter(|| runtime.block_on(bus.list(Selection::All, Seq(50_000))).unwrap())
    });
    group.bench_function("read a context of 100 additions", |bencher| {
        bencher.iter(|| runtime.block_on(bus.context("chat", None)).unwrap())
    });
}

criterion_group!(parts, parsing, writing, history);
criterion_main!(parts);

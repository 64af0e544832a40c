//! Pins the bytes of everything that is stored. If one of these fails, released buses no longer
//! open: change the code, not `fixtures/records.txt`. A new variant gets a new line there.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::*;
use crate::message::{
    Ack, AgentStatus, AttemptOutcome, Fault, Json, Key, Lifecycle, Message, Name, Seq, Target,
    TargetKind, Time,
};

const KEY: Key = Key([0xab; 16]);
const EXTENT: Extent = Extent { address: 12, length: 300, crc: 0x0102_0304 };
const SEQ: Seq = Seq(7);
const TIME: Time = Time(1_800_000_000_000_000);
const PIN: Pin = Pin { version: 3, base: 2 };

#[derive(Default)]
struct Samples(BTreeMap<String, Vec<u8>>);

impl Samples {
    /// Names each value by its variant.
    fn add<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(
        &mut self,
        kind: &str,
        values: impl IntoIterator<Item = T>,
    ) {
        for value in values {
            let (bytes, shown) = (encode(&value), format!("{value:?}"));
            assert_eq!(decode::<T>(&bytes).as_ref(), Some(&value));
            let variant = shown.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
            assert!(
                self.0.insert(format!("{kind}.{variant}"), bytes).is_none(),
                "{kind}.{variant} has two samples"
            );
        }
        // The first byte is the variant, so one that decodes and has no sample has been overlooked.
        let sampled: Vec<u8> = self
            .0
            .iter()
            .filter(|(name, _)| name.starts_with(&format!("{kind}.")))
            .map(|(_, bytes)| bytes[0])
            .collect();
        for tag in (0..64).filter(|tag| !sampled.contains(tag)) {
            assert!(
                postcard::from_bytes::<T>(&[[tag].as_slice(), &[0; 256]].concat()).is_err(),
                "variant {tag} of {kind} has no sample"
            );
        }
    }
}

fn entry() -> Entry {
    let attempt = Attempt {
        delivery: 2,
        agent: "writer".into(),
        delivered: TIME,
        received: Some(Time(1)),
        accepted: Some(Time(2)),
        ended: Some((AttemptOutcome::Failed, Time(3))),
        failure: Some(EXTENT),
        progress: None,
        calls: vec![Seq(8)],
    };
    let route = Route {
        namespace: "team".into(),
        target: Target::capability("write").with_label("pool", "gpu").in_namespace("tools"),
        guard: Guard(vec![Rule::Admin]),
    }
    .into();
    let terms = [Term::Alone].into();
    Entry {
        seq: SEQ,
        id: KEY,
        route,
        priority: 5,
        published: TIME,
        envelope: EXTENT,
        phase: Phase::Queued,
        spent: 1,
        terms,
        attempts: vec![attempt],
    }
}

fn samples() -> Samples {
    let mut samples = Samples::default();
    let (seq, agent) = (
        SEQ,
        AgentRecord {
            namespace: "team".into(),
            name: "writer".into(),
            registration: "{}".into(),
            is_remote: true,
            is_admin: false,
            is_online: true,
            since: TIME,
        },
    );
    let (fact, snapshot) =
        (Fact::Agent(agent), Snapshot { pin: PIN, content: EXTENT, shape: b'[', write: Some(KEY) });
    let cancelling = Fact::Cancelling { what: Cancellation::Trace(KEY), since: SEQ };
    samples.add(
        "event",
        [
            Event::Stored(Box::new(entry())),
            Event::Delivered { seq, agent: "writer".into(), pin: Some(PIN) },
            Event::Acked { seq, stage: Ack::Accepted },
            Event::Progressed { seq, note: EXTENT },
            Event::Called { seq, child: Seq(8) },
            Event::AttemptEnded { seq, outcome: AttemptOutcome::Timeout, failure: Some(EXTENT) },
            Event::Requeued { seq, due: Some(TIME), alone: true },
            Event::Ended { seq, how: Ending::Dead, outcome: EXTENT },
            Event::Redriven { seq, turn: Seq(9) },
            Event::ContextWritten { conversation: KEY, snapshot, is_latest: true, is_copy: false },
            Event::Noted(fact.clone()),
            Event::Retracted(fact.key()),
            Event::ClockMoved { skew_micros: -5 },
            Event::Forgotten { seq, how: Ending::Cancelled, namespace: "team".into() },
            Event::ContextForgotten { conversation: KEY, versions: vec![2, 3], is_whole: true },
            Event::Trimmed(
                Totals { last_seq: SEQ, skew_micros: 3, log_start: 4, purge_through: 5 },
                vec![Finished { namespace: "team".into(), done: 1, cancelled: 2 }],
            ),
            Event::Purging { through: 4096 },
            Event::Spread { seq, awaited: vec![KEY] },
            Event::ChunkStored { chunk: KEY, content: EXTENT },
            Event::ChunkForgotten(KEY),
            Event::Extended { seq, until: TIME },
            Event::Unshared(Shared::Blob(KEY)),
            Event::Parked { seq },
        ],
    );
    samples.add(
        "term",
        [
            Term::Parent { seq, root: Seq(1), hops: 2 },
            Term::Trace(KEY),
            Term::TtlMicros(30_000_000),
            Term::MaxRetries(2),
            Term::NotBefore(TIME),
            Term::Expires(TIME),
            Term::Order(KEY),
            Term::Conversation(KEY),
            Term::Pinned(PIN),
            Term::WantsReply,
            Term::IsReply,
            Term::Redriven { at: TIME, turn: Seq(9) },
            Term::Alone,
            Term::OutageSince(TIME),
            Term::After(KEY),
            Term::Attaches(KEY),
            Term::CopyOf(KEY),
            Term::Spread,
            Term::IsControl,
            Term::IsStep,
            Term::IsEffect,
            Term::StartsTrace,
            Term::IsAwaited,
            Term::IsNotice,
            Term::OnTopic,
            Term::LeasedUntil(TIME),
            Term::Copies { first: Seq(8), last: Seq(9) },
        ],
    );
    samples.add(
        "phase",
        [
            Phase::Queued,
            Phase::Leased,
            Phase::Parked,
            Phase::Retrying { due: TIME },
            Phase::Ended { how: Ending::Done, at: TIME, outcome: EXTENT },
        ],
    );
    samples.add("ending", [Ending::Done, Ending::Dead, Ending::Cancelled]);
    samples.add("ack", [Ack::Received, Ack::Accepted]);
    {
        use AttemptOutcome::*;
        samples.add(
            "outcome",
            [
                Done,
                Failed,
                Timeout,
                Crashed,
                Unavailable,
                Released,
                StaleContext,
                Cancelled,
                Parked,
            ],
        );
    }
    {
        use TargetKind::*;
        samples.add("target", [Agent, Capability, Role, Topic, Scope, List]);
    }
    let (namespace, name, guard) =
        (Name::from("team"), Name::from("writer"), Guard(vec![Rule::Author(KEY)]));
    let (parent, owner, default_answer) = (Some(KEY), Some(name.clone()), Some("1".into()));
    let facts = [
        fact,
        cancelling,
        Fact::Scope(ScopeRecord {
            key: KEY,
            namespace: namespace.clone(),
            id: "s".into(),
            parent,
            owner,
            max_round_trips: Some(4),
            default_answer,
        }),
        Fact::InScope(KEY, Belonging::Subscope(KEY)),
        Fact::Trips { scope: KEY, from: KEY, to: name.clone(), count: 2 },
        Fact::Subscription {
            namespace: namespace.clone(),
            agent: name.clone(),
            pattern: "a.*".into(),
        },
        Fact::Hold(
            Addressee { namespace, kind: TargetKind::Role, name: name.clone() },
            HoldMode::Draining,
        ),
        Fact::ContextGuard(KEY, guard.clone()),
        Fact::Artifact { name: KEY, blob: KEY },
        Fact::ClosedScope { key: KEY, owner: Some(name.clone()), at: TIME },
        Fact::Token(KEY, "{}".into()),
        Fact::Returned(KEY, SEQ),
        Fact::Blob(Blob { key: KEY, name: KEY, bytes: 9, chunks: vec![KEY], guard, written: TIME }),
    ];
    samples.add("fact-key", facts.iter().map(Fact::key));
    samples.add("fact", facts);
    samples.add(
        "belonging",
        [Belonging::Member(name), Belonging::Subscope(KEY), Belonging::Artifact(KEY)],
    );
    samples.add("hold", [HoldMode::Paused, HoldMode::Draining, HoldMode::Terminated]);
    samples.add("shared", [Shared::Context(KEY, 2), Shared::Message(KEY), Shared::Blob(KEY)]);
    samples.add(
        "rule",
        [
            Rule::Author(KEY),
            Rule::Scope(KEY),
            Rule::Access(vec!["hr".into()]),
            Rule::Private(vec!["hr".into()]),
            Rule::Admin,
        ],
    );
    samples.add(
        "cancellation",
        [
            Cancellation::Tree { root: Seq(1), top: SEQ },
            Cancellation::Trace(KEY),
            Cancellation::Scope(KEY),
            Cancellation::Addressee { key: KEY, only_copies: true },
        ],
    );

    let message: Message = serde_json::from_str(
        r#"{"id":"m1","type":"tool_call","target":[{"type":"agent","name":"w"}],
            "after":["a"],"scope_id":"s","access_scope":["hr"],"attachments":[{"ref":"r","version":"v","bytes":9}],
            "source":"s","trace_id":"t","parent_id":"p",
            "ttl_seconds":1.5,"max_retries":2,"deliver_at":"2030-01-01T00:00:00Z","expires_at":"2031-01-01T00:00:00Z",
            "order_key":"k","reply_to":{"type":"capability","name":"r"},"context_ref":{"conversation_id":"c"},
            "tags":{"env":"prod"},"meta":[1.0],"payload":{"z":1,"a":2}}"#,
    )
    .unwrap();
    let mut body = Vec::new();
    Body::begin(&mut body, TIME);
    Body::push_content(&mut body, 8, |out| message.encode_into(TIME.on_wall(0), out));
    Body::push_event(&mut body, &Event::Purging { through: 1 });
    let mut read_only = Vec::new();
    Message::tool_call("t", Json::default())
        .with_id("m1")
        .read_only()
        .encode_into(TIME.on_wall(0), &mut read_only);
    let agent = AgentStatus {
        agent_id: "w".into(),
        lifecycle: Lifecycle::Running,
        load: 1,
        max_concurrency: 3,
        version: None,
        state: None,
        missed_heartbeats: 0,
    };
    samples.0.extend([
        ("body-with-envelope".into(), body),
        ("envelope-read-only".into(), read_only),
        (
            "failure-note".into(),
            Json::of(&FailureNote { error: "oops".into(), agent }).to_string().into_bytes(),
        ),
        ("fault".into(), Json::of(&Fault::new("failed", "oops")).to_string().into_bytes()),
        ("key".into(), Key::of(&["default", "m1"]).0.into()),
    ]);
    samples
}

#[test]
fn every_stored_record_keeps_its_bytes() {
    let mut listing = String::new();
    for (name, bytes) in samples().0 {
        writeln!(
            listing,
            "{name} {}",
            bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()
        )
        .unwrap();
    }
    let pinned = include_str!("../../fixtures/records.txt");
    assert!(listing == pinned, "the bytes are now:\n{listing}");
}

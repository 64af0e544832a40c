//! Makes doc tests of the manual's Rust blocks. A block that names no language counts as one.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/agents.md")]
struct Agents;

#[doc = include_str!("../docs/architecture.md")]
struct Architecture;

#[doc = include_str!("../docs/format.md")]
struct Format;

#[doc = include_str!("../docs/guarantees.md")]
struct Guarantees;

#[doc = include_str!("../docs/messages.md")]
struct Messages;

#[doc = include_str!("../docs/operations.md")]
struct Operations;

#[doc = include_str!("../docs/performance.md")]
struct Performance;

#[doc = include_str!("../docs/protocol.md")]
struct Protocol;

#[doc = include_str!("../docs/python.md")]
struct Python;

#[doc = include_str!("../docs/regression-tests.md")]
struct RegressionTests;

#[doc = include_str!("../docs/replay.md")]
struct Replay;

#[doc = include_str!("../docs/rust.md")]
struct Rust;

#[doc = include_str!("../docs/server.md")]
struct Server;

#[doc = include_str!("../docs/teams.md")]
struct Teams;

#[doc = include_str!("../docs/watching.md")]
struct Watching;

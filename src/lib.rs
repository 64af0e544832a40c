//! An embedded, durable message bus for teams of LLM agents.
//!
//! A call returns only once its change would survive a power cut. All that passes through is on
//! tape, so a crashed task resumes without repeating its finished steps, and last week's traffic is
//! a regression test for this week's agent.
//!
//! ```
//! use tapebus::{Agent, Bus, Delivery, Message, json};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! let bus = Bus::open(&directory).await?;
//! let greeter = Agent::new("greeter").capability("greet").handle(|task: Delivery| async move {
//!     let name: String = task.payload()?;
//!     Ok(json!(format!("Hello, {name}!")))
//! });
//! tokio::spawn(greeter.run(bus.clone()));
//!
//! let greeting = bus.request(Message::to("greet", json!("tides"))).await?;
//! assert_eq!(greeting.parse::<String>()?, "Hello, tides!");
//! # bus.close().await?; Ok(()) }
//! ```

// Some of the vocabulary serves only the optional features.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

// Each module imports only from those above it.
mod message;

mod stored;

mod disk;

mod log;

mod broker;

mod index;

mod engine;

pub mod upkeep;

#[cfg(feature = "client")]
mod client;

mod bus;

mod agent;

#[cfg(feature = "models")]
pub mod chat;

#[cfg(feature = "process")]
pub mod session;

#[cfg(feature = "replay")]
pub mod corpus;

#[cfg(feature = "replay")]
pub mod replay;

#[cfg(feature = "server")]
pub mod server;

#[cfg(any(test, feature = "simulator"))]
pub mod sim;

// It is here so that the binary and the Python package are one command. It uses only the public API.
#[cfg(feature = "cli")]
#[doc(hidden)]
#[path = "../tools/cli/mod.rs"]
pub mod cli;
#[cfg(feature = "cli")]
extern crate self as tapebus;

#[cfg(all(doctest, feature = "models", feature = "replay"))]
mod manual;

pub use agent::{Agent, Finish, Tool, Until};
pub use bus::{Begun, Builder, Bus, Delivery, Erasure, Inbox, Incoming, Interceptor, Scan};
pub use engine::PendingReply;
pub use jiff::Timestamp;
pub use message::*;
pub use serde_json::json;

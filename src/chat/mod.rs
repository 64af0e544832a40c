//! Chat models for handlers: one interface, a registry, the tool loop and memory.
//!
//! Each call to a model is a durable step, so no retry pays for it again, and replay answers it from
//! the tape.
//!
//! ```no_run
//! use tapebus::{Agent, Bus, Delivery, json};
//!
//! # async fn run() -> tapebus::Result<()> {
//! let writer = Agent::new("writer")
//!     .capability("write")
//!     .model("ollama/llama3.2")
//!     .system("You write one clear paragraph.")
//!     .handle(async |task: Delivery| {
//!         let topic: String = task.payload()?;
//!         Ok(json!(task.chat(format!("Write about {topic}.")).await?.text))
//!     });
//! writer.run(Bus::from_env().await?).await
//! # }
//! ```

// Each of these imports only from those above it.
mod turn;

mod model;

mod provider;

mod registry;

mod prompt;

mod voice;

mod conversation;

mod budget;

mod memory;

pub use budget::estimate_tokens;
pub use conversation::Answer;
pub use memory::Memory;
pub use model::{Model, ModelReply, ModelRequest, Watchers};
pub use prompt::Prompt;
pub use registry::Models;
pub use turn::{Role, ToolCall, Turn};

//! How agents and targets have done: latency, success and tokens.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::{Json, Target};

/// Tokens, as the provider counted them. Both are 0 where it gave no count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Usage {
    /// Those that the model read.
    pub input_tokens: u64,
    /// Those that it wrote.
    pub output_tokens: u64,
}

impl Usage {
    /// That in a step's result: the harness's own, or the whole answer of OpenAI's or Anthropic's SDK.
    pub(crate) fn of(result: &Json) -> Option<Self> {
        #[derive(Deserialize)]
        struct Answer {
            usage: Tokens,
        }
        #[derive(Deserialize)]
        struct Tokens {
            #[serde(alias = "prompt_tokens")]
            input_tokens: u32,
            #[serde(alias = "completion_tokens")]
            output_tokens: u32,
        }
        let Answer { usage } =
            serde_json::from_str(Some(result).filter(|result| result.is_object())?.as_str())
                .ok()?;
        Some(Self {
            input_tokens: usage.input_tokens.into(),
            output_tokens: usage.output_tokens.into(),
        })
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
    }
}

/// How agents and targets have done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Stats {
    /// Each agent, by name.
    pub agents: Vec<Performance>,
    /// Each capability and role, by name.
    pub targets: Vec<Performance>,
    /// Who has sent to whom.
    pub flows: Vec<Flow>,
}

/// The attempts of one agent, or at one target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Performance {
    /// The agent or the target.
    pub of: Target,
    /// How many completed.
    pub done: u64,
    /// How many failed, timed out or crashed.
    pub failed: u64,
    /// How many met an outage.
    pub unavailable: u64,
    /// The share of all those that completed, if there were any.
    pub success_rate: Option<f64>,
    /// The median time from delivery to the end of an attempt.
    pub p50_ms: f64,
    /// Nine in ten took at most this long.
    pub p90_ms: f64,
    /// Ninety-nine in a hundred did.
    pub p99_ms: f64,
    /// The time of them all.
    pub seconds: f64,
    /// Some times in seconds, each with how many took less.
    pub histogram: Vec<(f64, u64)>,
    /// The tokens of their model calls.
    pub usage: Usage,
}

/// The attempts that one agent has made at another's messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Flow {
    /// The sender, unless it is no agent.
    pub from: Option<String>,
    /// The handler.
    pub to: String,
    /// How many.
    pub attempts: u64,
}

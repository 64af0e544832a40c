//! How a handler ends: with a completion, or with a failure.

use std::fmt::Display;
use std::time::Duration;

use super::{ContextChange, Json, Message};

/// What a handler ends with. All of it is stored together, or none.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Completion {
    /// The result.
    pub result: Json,
    /// Follow-up messages.
    pub send: Vec<Message>,
    /// The conversation's next version, made against the one that the message pinned.
    pub context: Option<ContextChange>,
}

impl Completion {
    /// A completion with only a result.
    pub fn new(result: impl Into<Json>) -> Self {
        Self { result: result.into(), send: Vec::new(), context: None }
    }

    /// Adds a follow-up message.
    pub fn send(mut self, message: Message) -> Self {
        self.send.push(message);
        self
    }

    /// Changes the conversation's state.
    pub fn context(self, change: ContextChange) -> Self {
        Self { context: Some(change), ..self }
    }
}

impl From<Json> for Completion {
    fn from(result: Json) -> Self {
        Self::new(result)
    }
}

impl From<serde_json::Value> for Completion {
    fn from(result: serde_json::Value) -> Self {
        Self::new(result)
    }
}

/// Why an attempt failed. Any error converts to one that is retried, so `?` works in a handler.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// What went wrong.
    pub error: String,
    /// Whether another attempt could help. If not, the message is dead at once.
    pub retry: bool,
    /// Whether something that the agent depends on is down. That costs no attempt.
    pub unavailable: bool,
    /// The least time to wait before the next attempt.
    pub retry_after: Option<Duration>,
    /// The agent's state, for the dead letter.
    pub state: Option<Json>,
    /// Whether the work was done, and only its result could not be kept.
    pub(crate) is_after_effect: bool,
}

impl Failure {
    /// A failure that is retried.
    pub fn new(error: impl Display) -> Self {
        let error = error.to_string();
        Self {
            error,
            retry: true,
            unavailable: false,
            retry_after: None,
            state: None,
            is_after_effect: false,
        }
    }

    /// A failure that no retry would mend.
    pub fn permanent(error: impl Display) -> Self {
        Self { retry: false, ..Self::new(error) }
    }

    /// The work was done, but its result cannot be stored. Doing it again would only repeat its effect.
    pub fn unstorable(cause: impl Display) -> Self {
        Self {
            is_after_effect: true,
            ..Self::permanent(format_args!("the result cannot be stored: {cause}"))
        }
    }

    /// An outage, such as no connection, a 429 or a 5xx.
    pub fn unavailable(error: impl Display) -> Self {
        Self { unavailable: true, ..Self::new(error) }
    }

    /// The outage that an HTTP answer stands for, if it stands for one. `header` looks its headers up
    /// by their names in lower case.
    pub fn of_outage<'a>(
        status: u16,
        header: impl Fn(&str) -> Option<&'a str>,
        error: impl Display,
    ) -> Option<Self> {
        let number = |name, unit: f64| {
            Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? * unit).ok()
        };
        let date = || {
            let then = jiff::fmt::rfc2822::DateTimeParser::new()
                .parse_timestamp(header("retry-after")?)
                .ok()?;
            then.duration_since(jiff::Timestamp::now()).try_into().ok()
        };
        let retry_after =
            number("retry-after-ms", 0.001).or_else(|| number("retry-after", 1.0)).or_else(date);
        matches!(status, 408 | 429 | 500..)
            .then(|| Self { retry_after, ..Self::unavailable(error) })
    }

    /// Sets the least time to wait, as a `Retry-After` header gives it.
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// Attaches the agent's state.
    pub fn state(self, state: impl Into<Json>) -> Self {
        Self { state: Some(state.into()), ..self }
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        let causes = std::iter::successors(error.source(), |cause| cause.source());
        Self::new(causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}")))
    }
}

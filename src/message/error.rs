use std::fmt;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The result of a call to the bus.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call did not succeed. Unless a variant says otherwise, nothing was stored.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Error {
    /// The input is malformed; the text names the field.
    #[error("{0}")]
    Invalid(String),
    /// The input is past one of the limits in [`Settings`](super::Settings).
    #[error("{what} is {actual}, past the limit of {limit} ({setting})")]
    TooLarge {
        /// What was measured.
        what: String,
        /// Its size.
        actual: u64,
        /// The most that is allowed.
        limit: u64,
        /// The setting that holds the limit.
        setting: String,
    },
    /// The call contradicts what is stored, such as a known id with another payload.
    #[error("{0}")]
    Conflict(String),
    /// What the call names does not exist, or is not the caller's to see.
    #[error("{0} was not found")]
    NotFound(String),
    /// The token is missing, unknown or revoked.
    #[error("the token is missing, unknown or revoked")]
    Unauthorized,
    /// A server gave an error that has no other form here.
    #[error("{}", .0.message)]
    Remote(Fault),
    /// The caller may not do this.
    #[error("{0}")]
    Forbidden(String),
    /// The attempt is over and the message may be with another agent: drop the work.
    #[error("the lease is lost: the attempt timed out, was cancelled or has already ended")]
    LeaseLost,
    /// The message is parked, and will be delivered again once its signal comes: drop the work.
    #[error("the message is parked until its signal comes")]
    Parked,
    /// Someone else wrote the conversation first. A completion's message is delivered again.
    #[error("the context is at version {latest}, not {expected}")]
    StaleContext {
        /// The version that the change was made against.
        expected: u64,
        /// The version that the conversation has reached.
        latest: u64,
    },
    /// The awaited message is dead or cancelled.
    #[error("{}", .0.message)]
    Failed(Fault),
    /// The wait ran out. The message is still stored, and may yet finish.
    #[error("no outcome within {0:?}; the message is still on the bus")]
    Timeout(Duration),
    /// Too much is unfinished. Retry once agents have caught up.
    #[error("{what} has too much unfinished; retry in {retry_after:?}")]
    Busy {
        /// The bus, or the target that is at its limit.
        what: String,
        /// How long to wait first.
        retry_after: Duration,
    },
    /// The wait could never end. The message that it was for is still queued.
    #[error("deadlock: {}, and none has a slot free", cycle.join(" waits on "))]
    Deadlock {
        /// The agents that wait on each other, ending with the one that closes the ring.
        cycle: Vec<String>,
    },
    /// Retry once there is room; the bus resumes by itself.
    #[error("the disk is full; the bus resumes once there is room")]
    DiskFull,
    /// Another process has the directory open.
    #[error("{} is held by {holder}", directory.display())]
    Held {
        /// The bus directory.
        directory: PathBuf,
        /// The process that holds it.
        holder: String,
        /// Its id.
        pid: Option<u32>,
    },
    /// Confirmed data is damaged or missing.
    #[error("{0}; `tapebus repair` saves all that is readable")]
    Corrupt(Damage),
    /// A later release wrote this bus. It was left untouched.
    #[error(
        "the bus has format {found}, and this release reads format {supported}; upgrade tapebus"
    )]
    NewerFormat {
        /// The format on disk.
        found: u32,
        /// The newest format that this release reads.
        supported: u32,
    },
    /// The operating system refused.
    #[error("cannot {action}: {cause}")]
    #[serde(skip)]
    Io {
        /// What was being done.
        action: String,
        /// What the operating system said.
        cause: Arc<io::Error>,
    },
    /// The bus stopped while this call was under way, so it may or may not have taken effect.
    /// Reopen the bus and repeat it.
    #[error("the outcome is unknown, so repeat the call if it matters: {0}")]
    OutcomeUnknown(Arc<Error>),
    /// An earlier failure stopped the bus; reopen it.
    #[error("the bus has stopped: {0}")]
    Stopped(Arc<Error>),
    /// The bus was closed.
    #[error("the bus is closed")]
    Closed,
}

impl Error {
    /// The stable word for this kind of error, as the session protocol gives it.
    pub fn code(&self) -> &str {
        match self {
            Self::Invalid(_) => "invalid",
            Self::TooLarge { .. } => "too_large",
            Self::Conflict(_) => "conflict",
            Self::NotFound(_) => "not_found",
            Self::Forbidden(_) => "forbidden",
            Self::LeaseLost => "lease_lost",
            Self::Parked => "parked",
            Self::StaleContext { .. } => "stale_context",
            Self::Unauthorized => "unauthorized",
            Self::Failed(fault) | Self::Remote(fault) => &fault.code,
            Self::Timeout(_) => "timeout",
            Self::Busy { .. } => "busy",
            Self::Deadlock { .. } => "deadlock",
            Self::DiskFull => "disk_full",
            Self::Held { .. } => "held",
            Self::Corrupt(_) => "corrupt",
            Self::NewerFormat { .. } => "newer_format",
            Self::Io { .. } => "io",
            Self::OutcomeUnknown(_) => "outcome_unknown",
            Self::Stopped(_) => "stopped",
            Self::Closed => "closed",
        }
    }

    pub(crate) fn io(action: impl fmt::Display, cause: io::Error) -> Self {
        Self::Io { action: action.to_string(), cause: Arc::new(cause) }
    }

    /// Says where in a larger input the fault lies.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        match self {
            Self::Invalid(text) => Self::Invalid(format!("{place}: {text}")),
            Self::Conflict(text) => Self::Conflict(format!("{place}: {text}")),
            Self::Forbidden(text) => Self::Forbidden(format!("{place}: {text}")),
            Self::NotFound(what) => Self::NotFound(format!("{place}: {what}")),
            Self::TooLarge { what, actual, limit, setting } => {
                Self::TooLarge { what: format!("{place}: {what}"), actual, limit, setting }
            }
            other => other,
        }
    }

    /// Drops a first step of a field's path that the caller never wrote.
    pub(crate) fn without(self, step: &str) -> Self {
        match self {
            Self::Invalid(text) => Self::Invalid(
                text.strip_prefix(step)
                    .map_or(&*text, |rest| rest.trim_start_matches(['.', ':', ' ']))
                    .into(),
            ),
            other => other,
        }
    }

    /// Whether the call itself is at fault, so that repeating it cannot help.
    pub(crate) fn is_bad_input(&self) -> bool {
        matches!(
            self,
            Self::Invalid(_)
                | Self::TooLarge { .. }
                | Self::Conflict(_)
                | Self::NotFound(_)
                | Self::Forbidden(_)
        )
    }

    /// Whether storage failed, as opposed to the call being refused.
    pub(crate) fn is_storage_failure(&self) -> bool {
        matches!(self, Self::Io { .. } | Self::Corrupt(_))
    }

    pub(crate) fn is_out_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }
}

/// An error as data: why a message is dead or cancelled, or why a call was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// A stable word, such as `failed`, `timeout`, `crashed`, `expired` or `cancelled`.
    pub code: String,
    /// The explanation for people.
    pub message: String,
}

impl Fault {
    /// A fault with this code and explanation.
    pub fn new(code: impl Into<String>, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }
}

impl From<&Error> for Fault {
    fn from(error: &Error) -> Self {
        Self::new(error.code(), error.to_string())
    }
}

/// A place in the bus directory that does not hold what was written there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Damage {
    /// The file.
    pub file: PathBuf,
    /// The byte in that file at which the damaged part starts.
    pub offset: u64,
    /// What is wrong there.
    pub problem: String,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at offset {}: {}", self.file.display(), self.offset, self.problem)
    }
}

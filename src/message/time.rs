use std::ops::{Add, Sub};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Error, Result};

/// Bus time, in microseconds. It starts at Unix time and then only moves forward, whatever the
/// wall clock does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Time(pub i64);

impl Time {
    pub const MIN: Self = Self(i64::MIN);
    pub const MAX: Self = Self(i64::MAX);

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    /// What a wall clock that is `skew_micros` ahead of bus time shows.
    pub fn on_wall(self, skew_micros: i64) -> Timestamp {
        Timestamp::from_microsecond(self.0.saturating_add(skew_micros)).unwrap_or(Timestamp::MAX)
    }
}

fn micros(duration: Duration) -> i64 {
    duration.as_micros().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(micros(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(micros(duration)))
    }
}

/// The present, on both clocks. Deadlines are in bus time; users read and write wall time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub time: Time,
    pub skew_micros: i64,
}

impl Now {
    pub fn wall(self) -> Timestamp {
        self.time.on_wall(self.skew_micros)
    }

    pub fn time_of(self, wall: Timestamp) -> Time {
        Time(wall.as_microsecond() - self.skew_micros)
    }
}

/// Reads a user's number of seconds.
pub(crate) fn seconds(field: &str, value: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(value).ok().filter(|span| !span.is_zero()).ok_or_else(|| {
        Error::Invalid(format!("{field}: expected a positive number of seconds, found {value}"))
    })
}

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::message::{Now, Time};

/// Being this much later than planned is a stall, and not just scheduling.
const STALL: Duration = Duration::from_millis(250);

pub(crate) trait Clock: Send + Sync {
    /// Microseconds since 1970. It may jump either way.
    fn wall_micros(&self) -> i64;
    /// Time since some fixed moment. It never jumps.
    fn elapsed(&self) -> Duration;
}

pub(super) struct SystemClock(pub Instant);

impl Clock for SystemClock {
    fn wall_micros(&self) -> i64 {
        jiff::Timestamp::now().as_microsecond()
    }

    fn elapsed(&self) -> Duration {
        self.0.elapsed()
    }
}

/// Keeps bus time: steady while the bus is open, and moved on by the wall clock while it is closed.
pub(super) struct BusClock {
    clock: Arc<dyn Clock>,
    origin: Time,
    last_read: Time,
    /// How long the engine meant to go without reading the clock. `None` while it cannot serve.
    planned: Option<Duration>,
}

impl BusClock {
    /// `last` is the newest frame's time, and `skew_micros` how far ahead the wall clock was then.
    pub fn resume(clock: Arc<dyn Clock>, last: Time, skew_micros: i64) -> Self {
        let now = last.max(Time(clock.wall_micros().saturating_sub(skew_micros)));
        Self { origin: now - clock.elapsed(), clock, last_read: now, planned: Some(Duration::ZERO) }
    }

    /// The present, and for how much of the time since the last reading the bus was stalled.
    pub fn read(&mut self) -> (Now, Duration) {
        let time = self.origin + self.clock.elapsed();
        let gap = time.since(std::mem::replace(&mut self.last_read, time));
        let was_stalled = self
            .planned
            .replace(Duration::ZERO)
            .is_none_or(|planned| gap > planned.saturating_add(STALL));
        let now = Now { time, skew_micros: self.clock.wall_micros().saturating_sub(time.0) };
        (now, if was_stalled { gap } else { Duration::ZERO })
    }

    pub fn expect(&mut self, sleep: Option<Duration>) {
        self.planned = sleep;
    }
}

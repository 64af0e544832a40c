//! Guessing from the last few groups how the next is best gathered and written. A wrong guess costs
//! a little time and nothing else.

use std::time::Duration;

use super::Pace;

/// This many calls at once keep the engine busy for about as long as a sync takes.
const BUSY_CALLS: usize = 16;
/// How many turns a guess stands for.
const MEMORY: u8 = 64;
/// How long a group waits for callers who were just answered.
pub(super) const GATHERING: Duration = Duration::from_micros(30);

#[derive(Default)]
pub(super) struct Pacing {
    /// How many callers the last turn had.
    callers: usize,
    busy_turns: u8,
    /// Turns to go before a larger group is waited for again.
    modest_turns: u8,
}

impl Pacing {
    pub fn pace(&self) -> Pace {
        if self.busy_turns > 0 { Pace::Busy } else { Pace::Quiet }
    }

    /// How many calls to wait for. Without this a few callers fall into shifts, each with a sync of
    /// its own: one shift is always waiting when the other is answered.
    pub fn expected(&self, waiting: impl FnOnce() -> usize) -> usize {
        match self.pace() {
            Pace::Busy => 1,
            Pace::Quiet if self.modest_turns > 0 => self.callers,
            Pace::Quiet => self.callers + waiting(),
        }
    }

    pub fn note(&mut self, expected: usize, came: usize) {
        let renewed =
            |is_renewed, turns: u8| if is_renewed { MEMORY } else { turns.saturating_sub(1) };
        self.callers = came;
        self.busy_turns = renewed(came >= BUSY_CALLS, self.busy_turns);
        self.modest_turns = renewed(came < expected && self.modest_turns == 0, self.modest_turns);
    }
}

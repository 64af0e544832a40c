//! The crash simulator: the real log, index, broker and engine on a simulated disk and clock.
//!
//! One seed decides a whole run: the workload, each power cut and failed write, which unsynced
//! sectors survive, when helpers get to work, and how the wall clock jumps. After every crash the
//! bus is held to a small model that shares no code with it.

mod disk;
#[doc(hidden)]
pub mod fuzz;
mod inspect;
mod model;
mod rig;
#[cfg(test)]
mod script;
mod stepper;
#[cfg(test)]
mod stories;
mod switches;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;

#[cfg(test)]
pub(crate) use self::disk::{Mishap, SimDisk};

/// What a run did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// Power cuts and killed processes.
    pub crashes: u64,
    /// Those that were power cuts.
    pub power_cuts: u64,
    /// Those that struck while the bus was recovering from another.
    pub during_recovery: u64,
    /// Single writes or syncs that failed.
    pub io_errors: u64,
    /// Calls that were refused because the disk was full.
    pub disk_full: u64,
    /// Publishes and completions that the bus confirmed.
    pub confirmed: u64,
    /// Finished messages that retention or `erase` removed.
    pub removed: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.crashes += other.crashes;
        self.power_cuts += other.power_cuts;
        self.during_recovery += other.during_recovery;
        self.io_errors += other.io_errors;
        self.disk_full += other.disk_full;
        self.confirmed += other.confirmed;
        self.removed += other.removed;
    }
}

/// A promise that the bus broke.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("seed {seed}: {problem}")]
pub struct Violation {
    /// Running this seed again repeats it.
    pub seed: u64,
    /// What was promised, and what was found.
    pub problem: String,
}

/// How many crashes a run has, at least.
pub const CRASHES_PER_RUN: u64 = 25;

/// Runs one seed.
pub fn simulate(seed: u64) -> Result<Tally, Violation> {
    let run = catch_unwind(AssertUnwindSafe(|| world::World::new(seed).run()));
    run.unwrap_or_else(|_| Err("the bus panicked".into()))
        .map_err(|problem| Violation { seed, problem })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_promise_is_broken_in_a_slice_of_seeds() {
        let mut tally = Tally::default();
        (0..40).for_each(|seed| tally += simulate(seed).unwrap());
        let Tally { power_cuts, during_recovery, io_errors, disk_full, confirmed, removed, .. } =
            tally;
        assert!(
            [power_cuts, during_recovery, io_errors, disk_full, confirmed, removed]
                .iter()
                .all(|count| *count > 0),
            "{tally:?}"
        );
    }

    #[test]
    fn a_seed_repeats_its_run() {
        assert_eq!(simulate(7), simulate(7));
    }
}

//! The model of the small durable state around messages: pauses, scopes, subscriptions, tokens and
//! artifacts.
//!
//! Each is a switch that holds a value. It must show the last value that was confirmed, or one that
//! was sent after that.

use std::collections::BTreeMap;

use super::model::{Checked, require};

#[derive(Clone, Default)]
pub(super) struct Switches {
    /// The values that each may have, oldest first, with the number of the call that sent them.
    possible: BTreeMap<String, Vec<(u64, Option<String>)>>,
    calls: u64,
}

impl Switches {
    /// Returns the call's number. `None` is off, which is how every switch starts.
    pub fn sent(&mut self, switch: &str, value: Option<String>) -> u64 {
        self.calls += 1;
        self.possible
            .entry(switch.into())
            .or_insert_with(|| vec![(0, None)])
            .push((self.calls, value));
        self.calls
    }

    pub fn confirmed(&mut self, switch: &str, call: u64) {
        self.possible
            .entry(switch.into())
            .and_modify(|values| values.retain(|(sent, _)| *sent >= call));
    }

    pub fn check(
        &mut self,
        shown: &BTreeMap<String, String>,
        may_have_lapsed: impl Fn(&str) -> bool,
    ) -> Checked {
        for (switch, values) in &mut self.possible {
            let value = shown.get(switch).cloned();
            let is_allowed = values.iter().any(|(_, possible)| *possible == value)
                || (value.is_none() && may_have_lapsed(switch));
            require!(is_allowed, "{switch} is {value:?}, but should be one of {values:?}");
            *values = vec![(self.calls, value)];
        }
        Ok(())
    }
}

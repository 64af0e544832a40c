//! Rules for what varies between two runs of the very same agent.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use super::Rules;
use super::diff::{Difference, REORDERED, kind, number};
use super::place::text_of;
use super::take::{ADDED, DROPPED, USED_UP};
use crate::message::Json;

const TIME: &str = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)?";
/// A number that moves by more than this share of itself is not the same number with noise on it.
const MOST_NOISE: f64 = 0.01;

/// Rules for what varies anyway. It displays as a rules file.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Proposal {
    /// The narrowest rule for each kind of place that varied.
    pub rules: Rules,
    /// Places where both runs agree with each other and not with the recording. No rule is proposed
    /// for those, since the agent may really have changed.
    pub changed: Vec<String>,
}

#[derive(Default)]
pub(super) struct Noise {
    /// For each kind of place, the rule that covers all that was seen there so far.
    varied: BTreeMap<String, Cover>,
    changed: BTreeSet<String>,
}

#[derive(Clone, PartialEq)]
enum Cover {
    Except(String),
    Unordered,
    Tolerance(f64),
    Time,
    Shape,
    Ignore,
}

fn cover(Difference { expected, actual, note, .. }: &Difference) -> Cover {
    let is_time = |value: &Json| {
        text_of(value).is_some_and(|text| {
            text.len() >= 19 && text.parse::<jiff::civil::DateTime>().is_ok()
                || text.parse::<jiff::Timestamp>().is_ok()
        })
    };
    let target =
        || text_of(&expected.as_ref().or(actual.as_ref())?.member("target")?.member("name")?);
    match (*note, expected, actual) {
        (Some(ADDED | DROPPED | USED_UP), ..) => target().map_or(Cover::Ignore, Cover::Except),
        (Some(REORDERED), ..) => Cover::Unordered,
        (_, Some(old), Some(new)) if is_time(old) && is_time(new) => Cover::Time,
        (_, Some(old), Some(new)) if kind(old) == kind(new) => match number(old).zip(number(new)) {
            // Whole numbers that are close, such as times and counters, go on drifting.
            Some((old, new))
                if old.fract() != 0.0
                    && old.abs() < 1e9
                    && (old - new).abs() <= MOST_NOISE * old.abs() =>
            {
                Cover::Tolerance((old - new).abs())
            }
            _ => Cover::Shape,
        },
        _ => Cover::Ignore,
    }
}

impl Noise {
    /// Takes the differences of two runs of one case.
    pub fn observe(&mut self, first: &[Difference], second: &[Difference]) {
        for (own, other) in [(first, second), (second, first)] {
            for difference in own {
                if other.contains(difference) {
                    self.changed.insert(difference.group.clone());
                    continue;
                }
                let cover = cover(difference);
                let held = self.varied.entry(difference.group.clone()).or_insert(cover.clone());
                *held = match (held.clone(), cover) {
                    (Cover::Tolerance(one), Cover::Tolerance(other)) => {
                        Cover::Tolerance(one.max(other))
                    }
                    (one, other) if one == other => one,
                    (Cover::Ignore, _) | (_, Cover::Ignore) => Cover::Ignore,
                    _ => Cover::Shape,
                };
            }
        }
    }

    pub fn proposal(self) -> Proposal {
        let changed =
            self.changed.into_iter().filter(|path| !self.varied.contains_key(path)).collect();
        let mut rules = Rules::default();
        for (path, cover) in self.varied {
            match cover {
                Cover::Except(target) => rules.except.push(target),
                Cover::Unordered => rules.unordered.push(path),
                // The next power of ten, with room to spare.
                Cover::Tolerance(most) => drop(rules.tolerance.insert(
                    path,
                    format!("1e{}", (2.0 * most).log10().ceil()).parse().unwrap_or(0.0),
                )),
                Cover::Time => drop(rules.pattern.insert(path, TIME.into())),
                Cover::Shape => rules.shape.push(path),
                Cover::Ignore => rules.ignore.push(path),
            }
        }
        Proposal { rules, changed }
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = toml::Table::try_from(&self.rules).map_err(|_| fmt::Error)?;
        table.retain(|_, value| {
            value.as_array().is_none_or(|list| !list.is_empty())
                && value.as_table().is_none_or(|table| !table.is_empty())
        });
        for path in &self.changed {
            writeln!(
                f,
                "# Both runs differ from the recording in the same way at {}",
                crate::session::printable(path)
            )?;
        }
        if table.is_empty() {
            writeln!(f, "# Nothing varied between the two runs.")
        } else {
            table.fmt(f)
        }
    }
}

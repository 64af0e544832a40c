//! Finds where two JSON values differ, as far as the rules mind.

use foldhash::HashMap;
use serde::Serialize;

use super::place::{Place, Step, inside, text_of};
use super::policy::{Leniency, Marks};
use super::renaming::Renaming;
use crate::corpus::{MASK, is_masked_form};
use crate::message::Json;

pub(super) const REORDERED: &str = "the same items in another order";

/// One place where the new version departs from the recording.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The place, as a JSONPath that rules accept.
    pub path: String,
    /// What the recording has there, if anything.
    pub expected: Option<Json>,
    /// What the new version has there, if anything.
    pub actual: Option<Json>,
    /// What kind of difference it is, where the two values alone do not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<&'static str>,
    /// What a judge said of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// A JSONPath to all places like it, in any case.
    pub group: String,
}

/// What a judge is asked: the path, the recorded value and the new one.
pub(super) type Question = (String, Json, Json);

/// A comparison cannot wait for a judge, so it notes its questions, and is made again.
#[derive(Default)]
pub(super) struct Judgements {
    /// An objection, or none.
    pub given: Vec<(Question, Option<String>)>,
    pub wanted: Vec<Question>,
}

/// One side of a comparison: a value, where it is in its own document, and that document's marks.
#[derive(Clone)]
pub(super) struct Side<'a> {
    pub value: Option<Json>,
    pub place: Place,
    pub marks: &'a Marks,
}

impl Side<'_> {
    fn then(&self, step: Step, value: Option<&Json>) -> Self {
        Self { value: value.cloned(), place: self.place.then(step), marks: self.marks }
    }

    fn item(&self, items: &[Json], index: usize) -> Self {
        self.then(Step::Index(index), items.get(index))
    }

    fn without(&self) -> Self {
        Self { value: None, ..self.clone() }
    }
}

pub(super) struct Comparison<'a> {
    pub renaming: &'a mut Renaming,
    pub judgements: &'a mut Judgements,
    /// The name that the call being compared is sent to.
    pub target: Option<&'a str>,
}

impl Comparison<'_> {
    /// The deepest places that differ, by their paths on the expected side.
    pub fn compare(&mut self, expected: &Side, actual: &Side) -> Vec<Difference> {
        if expected.value == actual.value {
            return Vec::new();
        }
        let sides = || [expected, actual].into_iter().filter(|side| side.value.is_some());
        let over: Vec<&Leniency> = sides().flat_map(|side| side.marks.over(&side.place)).collect();
        if over.iter().any(|leniency| matches!(leniency, Leniency::Ignore)) {
            return Vec::new();
        }
        let (Some(old), Some(new)) = (&expected.value, &actual.value) else {
            return self.whole(expected, actual, None);
        };
        let found = self.compare_present(expected, actual, (old, new), &over);
        if found.is_empty()
            || !sides()
                .flat_map(|side| side.marks.at(&side.place))
                .any(|leniency| matches!(leniency, Leniency::Judged))
        {
            return found;
        }
        let question = (expected.place.to_string(), old.clone(), new.clone());
        let objection = match self.judgements.given.iter().find(|(asked, _)| *asked == question) {
            Some((_, None)) => return Vec::new(),
            Some((_, objection)) => objection.clone(),
            None => {
                self.judgements.wanted.push(question);
                None
            }
        };
        let mut found = self.whole(expected, actual, Some("the judge objects"));
        found[0].reason = objection.filter(|reason| !reason.is_empty());
        found
    }

    fn compare_present(
        &mut self,
        expected: &Side,
        actual: &Side,
        (old, new): (&Json, &Json),
        over: &[&Leniency],
    ) -> Vec<Difference> {
        let is_shape = over.iter().any(|leniency| matches!(leniency, Leniency::Shape));
        let texts = text_of(old).zip(text_of(new));
        if expected.place.0.len() < Json::DEEPEST_INSPECTED {
            let within = texts.as_ref().and_then(|(old, new)| inside(old).zip(inside(new)));
            let (old, new) = within.as_ref().map_or((old, new), |(old, new)| (old, new));
            if let Some((old, new)) = old.members().zip(new.members()) {
                return self.compare_members(expected, actual, old, new);
            }
            if let Some((old, new)) = old.items().zip(new.items()) {
                return self.compare_items(expected, actual, &old, &new, is_shape);
            }
        }
        let allows = |leniency: &&Leniency| match (leniency, &texts) {
            (Leniency::Shape, _) => kind(old) == kind(new),
            (Leniency::Tolerance(most), _) => {
                number(old).zip(number(new)).is_some_and(|(old, new)| {
                    (old - new).abs() <= most + f64::EPSILON * old.abs().max(new.abs())
                        && old != new
                })
            }
            (Leniency::Pattern(pattern), Some((_, new))) => pattern.is_match(new),
            (Leniency::Similar(least), Some((old, new))) => {
                strsim::sorensen_dice(&old.to_lowercase(), &new.to_lowercase()) >= *least
            }
            _ => false,
        };
        if old.same_value(new) || over.iter().any(allows) {
            return Vec::new();
        }
        // A pattern says all that a text may be, which pins an id.
        let is_pinned = over.iter().any(|rule| matches!(rule, Leniency::Pattern(_)));
        match texts.filter(|_| !is_pinned).map(|(old, new)| {
            (old.contains(MASK) && is_masked_form(&old, &new), self.renaming.renames(&old, &new))
        }) {
            Some((true, _) | (_, Some(true))) => Vec::new(),
            Some((_, Some(false))) => self.whole(
                expected,
                actual,
                Some("this id was given, or stands for another elsewhere"),
            ),
            _ => self.whole(expected, actual, None),
        }
    }

    fn compare_members(
        &mut self,
        expected: &Side,
        actual: &Side,
        old: Vec<(String, Json)>,
        new: Vec<(String, Json)>,
    ) -> Vec<Difference> {
        let [before, after] = [&old, &new].map(|members| {
            members.iter().map(|(name, value)| (name, value)).collect::<HashMap<_, _>>()
        });
        let names = old.iter().chain(new.iter().filter(|(name, _)| !before.contains_key(name)));
        let differ = |(name, _): &(String, Json)| {
            let step = || Step::Name(name.clone());
            self.compare(
                &expected.then(step(), before.get(name).copied()),
                &actual.then(step(), after.get(name).copied()),
            )
        };
        names.flat_map(differ).collect()
    }

    fn compare_items(
        &mut self,
        expected: &Side,
        actual: &Side,
        old: &[Json],
        new: &[Json],
        is_shape: bool,
    ) -> Vec<Difference> {
        if is_shape && !old.is_empty() && !new.is_empty() {
            // A list of any length but none will do, if each item is shaped as the recorded one nearest to it.
            let differ = |at: usize| {
                self.compare(&expected.item(old, at.min(old.len() - 1)), &actual.item(new, at))
            };
            return (0..new.len()).flat_map(differ).collect();
        }
        let is_unordered = [expected, actual]
            .iter()
            .flat_map(|side| side.marks.at(&side.place))
            .any(|leniency| matches!(leniency, Leniency::Unordered));
        let (mut olds, mut news) =
            if is_unordered { unpaired(old, new) } else { between_equal_ends(old, new) };
        // Those that are not equal may still be alike. One insertion is then one difference.
        while !is_unordered
            && olds.len() != news.len()
            && let Some((last_old, last_new)) = olds.last().zip(news.last())
            && self.is_alike(&expected.item(old, *last_old), &actual.item(new, *last_new))
        {
            olds.pop();
            news.pop();
        }
        olds.retain(|at| {
            let alike = news.iter().filter(|_| is_unordered).position(|other| {
                self.is_alike(&expected.item(old, *at), &actual.item(new, *other))
            });
            alike.map(|place| news.remove(place)).is_none()
        });
        let mut found = Vec::new();
        for place in 0..olds.len().max(news.len()) {
            let (before, after) = (
                olds.get(place).map(|at| expected.item(old, *at)),
                news.get(place).map(|at| actual.item(new, *at)),
            );
            let added = || Side {
                place: expected.place.then(Step::Index(news[place])),
                ..expected.without()
            };
            found.extend(self.compare(
                &before.unwrap_or_else(added),
                &after.unwrap_or_else(|| actual.without()),
            ));
        }
        let is_reordered = !found.is_empty()
            && matches!(unpaired(old, new), (olds, news) if olds.is_empty() && news.is_empty());
        if is_reordered { self.whole(expected, actual, Some(REORDERED)) } else { found }
    }

    /// Whether they pass as the same. If not, trying has renamed no id.
    pub fn is_alike(&mut self, expected: &Side, actual: &Side) -> bool {
        let mark = self.renaming.mark();
        let is_alike = self.compare(expected, actual).is_empty();
        if !is_alike {
            self.renaming.undo(mark);
        }
        is_alike
    }

    fn whole(&self, expected: &Side, actual: &Side, note: Option<&'static str>) -> Vec<Difference> {
        let (path, group) = (expected.place.to_string(), expected.place.generalised(self.target));
        vec![Difference {
            path,
            expected: expected.value.clone(),
            actual: actual.value.clone(),
            note,
            reason: None,
            group,
        }]
    }
}

pub(super) fn number(json: &Json) -> Option<f64> {
    serde_json::from_str(json.as_str()).ok()
}

/// The same for all values of one JSON type.
pub(super) fn kind(json: &Json) -> char {
    match json.as_str().chars().next() {
        Some('f') => 't',
        Some(first @ ('"' | '[' | '{' | 't' | 'n')) => first,
        _ => '0',
    }
}

/// The indices of each list's items that have no equal in the other.
fn unpaired(old: &[Json], new: &[Json]) -> (Vec<usize>, Vec<usize>) {
    let mut spare: HashMap<String, Vec<usize>> = HashMap::default();
    new.iter()
        .enumerate()
        .for_each(|(at, item)| spare.entry(item.canonical()).or_default().push(at));
    let olds = (0..old.len())
        .filter(|at| spare.get_mut(&old[*at].canonical()).and_then(Vec::pop).is_none())
        .collect();
    let mut news: Vec<usize> = spare.into_values().flatten().collect();
    news.sort_unstable();
    (olds, news)
}

/// The indices of each list's items after the start, and before the end, that the two share.
fn between_equal_ends(old: &[Json], new: &[Json]) -> (Vec<usize>, Vec<usize>) {
    let start = old.iter().zip(new).take_while(|(old, new)| old == new).count();
    let end = old[start..]
        .iter()
        .rev()
        .zip(new[start..].iter().rev())
        .take_while(|(old, new)| old == new)
        .count();
    ((start..old.len() - end).collect(), (start..new.len() - end).collect())
}

//! Rules, ready to apply. Each notes whether it has ever matched anything.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;
use regex::Regex;
use serde_json::Value;
use serde_json_path::JsonPath;
use wildmatch::WildMatch;

use super::Rules;
use super::place::{Place, Step};
use super::renaming::Sightings;
use crate::corpus::Redactor;
use crate::message::{Error, Json, Message, Result};

const UUID: &str = r"(?i-u:\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b[0-9a-f]{12}[47][0-9a-f]{3}[89ab][0-9a-f]{15}\b)";

pub(super) struct Policy {
    paths: Vec<Rule<(JsonPath, Leniency)>>,
    only: Vec<Rule<WildMatch>>,
    except: Vec<Rule<WildMatch>>,
    read_only: Vec<Rule<WildMatch>>,
    live: Vec<Rule<WildMatch>>,
    stubs: Vec<(Rule<WildMatch>, Json)>,
    own_ids: Vec<Rule<Regex>>,
    /// Finds generated ids of any kind.
    pub ids: Arc<Regex>,
    pub sightings: Sightings,
    pub redactor: Redactor,
}

struct Rule<T> {
    label: String,
    test: T,
    has_matched: AtomicBool,
}

#[derive(Clone)]
pub(super) enum Leniency {
    Ignore,
    Unordered,
    Shape,
    Judged,
    Tolerance(f64),
    Pattern(Arc<Regex>),
    Similar(f64),
}

impl<T> Rule<T> {
    fn new(kind: &str, text: &str, test: T) -> Self {
        Self { label: format!("{kind} {text}"), test, has_matched: false.into() }
    }

    fn noting(&self, is_match: bool) -> bool {
        if is_match {
            self.has_matched.store(true, Relaxed);
        }
        is_match
    }

    fn report(&self) -> (&str, bool) {
        (&self.label, self.has_matched.load(Relaxed))
    }
}

impl Rule<WildMatch> {
    fn names(&self, call: &Message) -> bool {
        let by_type = || {
            self.test.pattern_chars().starts_with(&['t', 'y', 'p', 'e', ':'])
                && self.test.matches(&format!("type:{}", call.kind))
        };
        self.noting(
            call.target.each().iter().any(|target| self.test.matches(&target.name)) || by_type(),
        )
    }
}

/// Every rule is asked, so that each learns of its match.
fn any_names(rules: &[Rule<WildMatch>], call: &Message) -> bool {
    rules.iter().filter(|rule| rule.names(call)).count() > 0
}

fn regex(kind: &str, text: &str) -> Result<Regex> {
    Regex::new(text).map_err(|error| {
        Error::Invalid(format!("{kind}: {}", error.to_string().lines().last().unwrap_or_default()))
            .within(format_args!("{text:?}"))
    })
}

impl Policy {
    pub fn new(rules: &Rules, live: &[String]) -> Result<Self> {
        let within = |kind: &str, value: f64, most: f64| match (0.0..=most).contains(&value) {
            true => Ok(value),
            false => Err(Error::Invalid(format!(
                "{kind}: expected a number from 0 to {most}, found {value}"
            ))),
        };
        let mut paths: Vec<(&str, &String, Leniency)> = Vec::new();
        for (kind, texts, leniency) in [
            ("ignore", &rules.ignore, Leniency::Ignore),
            ("unordered", &rules.unordered, Leniency::Unordered),
            ("shape", &rules.shape, Leniency::Shape),
            ("judged", &rules.judged, Leniency::Judged),
        ] {
            paths.extend(texts.iter().map(|text| (kind, text, leniency.clone())));
        }
        for (text, distance) in &rules.tolerance {
            paths.push((
                "tolerance",
                text,
                Leniency::Tolerance(within("tolerance", *distance, f64::INFINITY)?),
            ));
        }
        for (text, likeness) in &rules.similar {
            paths.push(("similar", text, Leniency::Similar(within("similar", *likeness, 1.0)?)));
        }
        for (text, pattern) in &rules.pattern {
            regex("pattern", pattern)?;
            paths.push((
                "pattern",
                text,
                Leniency::Pattern(regex("pattern", &format!(r"\A(?s:{pattern})\z"))?.into()),
            ));
        }
        let from_the_end = regex("path", r#"sent(?:['"]\])?\[[\d\s,:]*-"#)?;
        let path = |(kind, text, leniency): (&str, &String, Leniency)| match JsonPath::parse(text) {
            // A call is looked up as it is made, when nobody knows how many will follow.
            Ok(_) if from_the_end.is_match(text) => Err(Error::Invalid(format!(
                "{kind}: {text:?} counts calls from the end; choose them with a filter, such as $.sent[?@.target.name == 'pay']"
            ))),
            Ok(path) => Ok(Rule::new(kind, text, (path, leniency))),
            Err(error) => Err(Error::Invalid(format!(
                "{kind}: {text:?} is no JSONPath, such as $.result.text: {error}"
            ))),
        };
        let target = |kind, text: &String| Rule::new(kind, text, WildMatch::new(text));
        let targets =
            |kind, texts: &[String]| texts.iter().map(|text| target(kind, text)).collect();
        let own_ids = rules
            .ids
            .iter()
            .map(|text| Ok(Rule::new("ids", text, regex("ids", text)?)))
            .collect::<Result<_>>()?;
        let ids: Vec<String> =
            rules.ids.iter().map(|text| format!("(?:{text})")).chain([UUID.into()]).collect();
        Ok(Self {
            paths: paths.into_iter().map(path).collect::<Result<_>>()?,
            only: targets("only", &rules.only),
            except: targets("except", &rules.except),
            read_only: targets("read_only", &rules.read_only),
            live: targets("live", live),
            stubs: rules
                .stub
                .iter()
                .map(|(text, result)| (target("stub", text), Json::of(result)))
                .collect(),
            own_ids,
            ids: regex("ids", &ids.join("|"))?.into(),
            sightings: Sightings::default(),
            redactor: Redactor::with(&rules.redact)?,
        })
    }

    /// Whether a difference in this call, or its absence, fails a case.
    pub fn counts(&self, call: &Message) -> bool {
        let is_left_out =
            any_names(&self.except, call) | self.is_live(call) | self.stub(call).is_some();
        (any_names(&self.only, call) || self.only.is_empty()) && !is_left_out
    }

    /// Tries the `only` rules on a call that may not be replayed.
    pub fn try_only(&self, call: &Message) {
        any_names(&self.only, call);
    }

    pub fn is_live(&self, call: &Message) -> bool {
        any_names(&self.live, call)
    }

    pub fn is_read_only(&self, call: &Message) -> bool {
        any_names(&self.read_only, call)
    }

    pub fn looks_back(&self) -> bool {
        !self.read_only.is_empty()
    }

    pub fn stub(&self, call: &Message) -> Option<&Json> {
        self.stubs.iter().find(|(rule, _)| rule.names(call)).map(|(_, result)| result)
    }

    /// What the rules allow at each place in a document.
    pub fn marks(&self, document: impl FnOnce() -> Value) -> Marks {
        let mut marks = Marks::default();
        if self.paths.is_empty() {
            return marks;
        }
        let document = document();
        for rule in &self.paths {
            let places = Place::find(&rule.test.0, &document);
            rule.noting(!places.is_empty());
            places
                .into_iter()
                .for_each(|place| marks.0.entry(place.0).or_default().push(rule.test.1.clone()));
        }
        marks
    }

    /// Tries the rules that have not matched yet. A case that passes as it is needs none of them.
    pub fn try_unmatched<'a>(
        &self,
        calls: impl Iterator<Item = &'a Message>,
        document: impl Fn() -> Value,
    ) {
        calls.for_each(|call| _ = (self.counts(call), self.is_read_only(call)));
        if self.paths.iter().any(|rule| !rule.report().1) {
            self.marks(&document);
        }
        for rule in self.own_ids.iter().filter(|rule| !rule.report().1) {
            rule.noting(rule.test.is_match(&document().to_string()));
        }
    }

    /// Each rule, and whether it has matched.
    pub fn report(&self) -> impl Iterator<Item = (&str, bool)> {
        let targets = [&self.only, &self.except, &self.read_only, &self.live].into_iter().flatten();
        let targets = targets.chain(self.stubs.iter().map(|(rule, _)| rule)).map(Rule::report);
        targets
            .chain(self.paths.iter().map(Rule::report))
            .chain(self.own_ids.iter().map(Rule::report))
    }
}

#[derive(Default)]
pub(super) struct Marks(HashMap<Vec<Step>, Vec<Leniency>>);

impl Marks {
    pub fn at(&self, place: &Place) -> impl Iterator<Item = &Leniency> {
        self.0.get(&place.0).into_iter().flatten()
    }

    /// Those of a place, and of all that it lies within.
    pub fn over(&self, place: &Place) -> impl Iterator<Item = &Leniency> {
        (0..=place.0.len()).filter_map(|length| self.0.get(&place.0[..length])).flatten()
    }
}

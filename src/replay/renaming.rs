//! Generated ids match if one run's can be renamed to the other's, one to one.

use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};

use foldhash::{HashMap, HashSet};
use regex::{Captures, Regex};
use uuid::Uuid;

use crate::message::{Json, Key};

type Ids = HashSet<String>;

/// The trace in which each new UUID was first seen. One that turns up in another is a constant.
pub(super) type Sightings = Arc<Mutex<HashMap<Uuid, Key>>>;

/// Where the ids are in JSON text. The letter of an escape would pass for the start of a word.
pub(super) fn places(pattern: &Regex, json: &Json) -> Vec<Range<usize>> {
    static ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\(?:[nrt]|u[0-9a-fA-F]{4})").expect("the pattern is valid"));
    let blanked =
        ESCAPE.replace_all(json.as_str(), |escape: &Captures| " ".repeat(escape[0].len()));
    pattern.find_iter(&blanked).map(|id| id.range()).collect()
}

#[derive(Clone)]
pub(super) struct Renaming {
    /// Finds ids in a text.
    pattern: Arc<Regex>,
    /// Ids that the agent was given, and did not make up. Finding them takes reading all of a case,
    /// so it waits until two ids differ.
    fixed: Arc<LazyLock<Ids, Box<dyn FnOnce() -> Ids + Send>>>,
    /// Each recorded id, and what it is now.
    pairs: Vec<(String, String)>,
    sightings: Sightings,
    trace: Key,
}

impl Renaming {
    pub fn new(
        pattern: Arc<Regex>,
        sightings: Sightings,
        trace: Key,
        fixed: impl FnOnce() -> Ids + Send + 'static,
    ) -> Self {
        Self {
            pattern,
            fixed: Arc::new(LazyLock::new(Box::new(fixed))),
            pairs: Vec::new(),
            sightings,
            trace,
        }
    }

    /// One under which nothing is an id.
    pub fn none() -> Self {
        static NOTHING: LazyLock<Arc<Regex>> =
            LazyLock::new(|| Regex::new("[a&&b]").expect("the pattern is valid").into());
        Self::new(NOTHING.clone(), Sightings::default(), Key::MIN, Ids::default)
    }

    /// What [`Renaming::undo`] goes back to.
    pub fn mark(&self) -> usize {
        self.pairs.len()
    }

    pub fn undo(&mut self, mark: usize) {
        self.pairs.truncate(mark);
    }

    /// Whether two texts differ in ids alone, and if so whether those fit the renaming so far.
    pub fn renames(&mut self, recorded: &str, actual: &str) -> Option<bool> {
        self.pattern.split(recorded).eq(self.pattern.split(actual)).then_some(())?;
        let (mark, pattern) = (self.mark(), self.pattern.clone());
        let fits = pattern
            .find_iter(recorded)
            .zip(pattern.find_iter(actual))
            .all(|(old, new)| self.pair(old.as_str(), new.as_str()));
        if !fits {
            self.undo(mark);
        }
        Some(fits)
    }

    fn pair(&mut self, old: &str, new: &str) -> bool {
        if let Some(known) =
            self.pairs.iter().find(|(recorded, actual)| recorded == old || actual == new)
        {
            return known.0 == old && known.1 == new;
        }
        let is_free = old == new
            || !(self.fixed.contains(old) || self.fixed.contains(new) || self.is_constant(new));
        self.pairs.extend(is_free.then(|| (old.into(), new.into())));
        is_free
    }

    fn is_constant(&self, id: &str) -> bool {
        let mut sightings = self.sightings.lock().expect("nothing panics while holding it");
        id.parse().is_ok_and(|id| *sightings.entry(id).or_insert(self.trace) != self.trace)
    }

    /// A recorded answer, with the ids that the agent uses now.
    pub fn apply(&self, answer: Json) -> Json {
        if self.pairs.is_empty() {
            return answer;
        }
        let (text, mut renamed, mut copied) = (answer.as_str(), String::new(), 0);
        for place in places(&self.pattern, &answer) {
            if let Some((_, new)) = self.pairs.iter().find(|(old, _)| *old == text[place.clone()]) {
                renamed.extend([&text[copied..place.start], new]);
                copied = place.end;
            }
        }
        renamed.push_str(&text[copied..]);
        renamed.parse().unwrap_or(answer)
    }
}

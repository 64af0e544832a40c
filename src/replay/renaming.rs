//! Generated ids match if one run's can be renamed to the other's, one to one.

use std::sync::{Arc, LazyLock};

use foldhash::HashSet;
use regex::{Captures, Regex};

use crate::message::Json;

type Ids = HashSet<String>;

#[derive(Clone)]
pub(super) struct Renaming {
    /// Finds ids in a text.
    pattern: Arc<Regex>,
    /// Ids that the agent was given, and did not make up. Finding them takes reading all of a case,
    /// so it waits until two ids differ.
    fixed: Arc<LazyLock<Ids, Box<dyn FnOnce() -> Ids + Send>>>,
    /// Each recorded id, and what it is now.
    pairs: Vec<(String, String)>,
}

impl Renaming {
    pub fn new(pattern: Arc<Regex>, fixed: impl FnOnce() -> Ids + Send + 'static) -> Self {
        Self { pattern, fixed: Arc::new(LazyLock::new(Box::new(fixed))), pairs: Vec::new() }
    }

    /// One under which nothing is an id.
    pub fn none() -> Self {
        static NOTHING: LazyLock<Arc<Regex>> =
            LazyLock::new(|| Regex::new("[a&&b]").expect("the pattern is valid").into());
        Self::new(NOTHING.clone(), Ids::default)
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
        let is_free = old == new || !(self.fixed.contains(old) || self.fixed.contains(new));
        self.pairs.extend(is_free.then(|| (old.into(), new.into())));
        is_free
    }

    /// A recorded answer, with the ids that the agent uses now.
    pub fn apply(&self, answer: Json) -> Json {
        if self.pairs.is_empty() {
            return answer;
        }
        let renamed = self.pattern.replace_all(answer.as_str(), |id: &Captures| {
            self.pairs
                .iter()
                .find(|(old, _)| *old == id[0])
                .map_or(&id[0], |(_, new)| new)
                .to_owned()
        });
        renamed.parse().unwrap_or(answer)
    }
}

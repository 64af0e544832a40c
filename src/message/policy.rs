//! The settings that are tables: the capability dictionary, limits for targets, and bridges.

use serde::Deserialize;

use super::parse::nearest;
use super::{Error, Result, Settings, Target, TargetKind};

/// An entry of the capability dictionary.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capability {
    /// Other names for it.
    pub synonyms: Vec<String>,
    /// The capabilities whose agents take over when no agent with this one is online.
    pub stand_ins: Vec<String>,
}

/// A lower limit on unfinished messages, for one target in each namespace.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limit {
    /// An agent, a capability or a role.
    pub target: Target,
    /// Past this many, new work for it gets `busy`.
    pub max_unfinished: u64,
}

/// Lets one namespace send to one target in another, and hear the outcome.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bridge {
    /// The namespace that sends.
    pub from: String,
    /// The namespace that receives.
    pub to: String,
    /// An agent, a capability or a role there.
    pub target: Target,
}

impl Settings {
    /// The dictionary's own name for a capability, if it has one.
    pub(crate) fn canonical(&self, name: &str) -> Option<&String> {
        let by_synonym = || {
            self.capabilities
                .iter()
                .find(|(_, entry)| entry.synonyms.iter().any(|synonym| synonym == name))
        };
        self.capabilities.get_key_value(name).or_else(by_synonym).map(|(canonical, _)| canonical)
    }

    /// With a dictionary, replaces a synonym and refuses an unknown name. Routing never guesses.
    pub(crate) fn resolve_capability(&self, field: &str, name: &mut String) -> Result<()> {
        if self.capabilities.is_empty() {
            return Ok(());
        }
        if let Some(canonical) = self.canonical(name) {
            name.clone_from(canonical);
            return Ok(());
        }
        let known = self
            .capabilities
            .iter()
            .flat_map(|(canonical, entry)| entry.synonyms.iter().chain([canonical]));
        match nearest(name, known.map(String::as_str)) {
            Some(nearest) => Err(Error::Invalid(format!(
                "{field}: the dictionary has no capability `{name}`; the nearest is `{nearest}`"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn resolve_target(&self, field: &str, target: &mut Target) -> Result<()> {
        let mut capabilities =
            target.each_mut().iter_mut().filter(|target| target.kind == TargetKind::Capability);
        capabilities.try_for_each(|target| self.resolve_capability(field, &mut target.name))
    }

    pub(super) fn check_policy(&self) -> Result<()> {
        let is_canonical = |name: &String| self.capabilities.contains_key(name);
        for (name, entry) in &self.capabilities {
            if let Some(taken) =
                entry.synonyms.iter().find(|synonym| self.canonical(synonym) != Some(name))
            {
                return Err(Error::Invalid(format!(
                    "capabilities.{name}.synonyms: `{taken}` already names another capability"
                )));
            }
            if let Some(unknown) = entry.stand_ins.iter().find(|stand_in| !is_canonical(stand_in)) {
                return Err(Error::Invalid(format!(
                    "capabilities.{name}.stand_ins: the dictionary has no entry `{unknown}`"
                )));
            }
        }
        let limited = self.limits.iter().map(|limit| ("limits", &limit.target));
        for (key, target) in
            limited.chain(self.bridges.iter().map(|bridge| ("bridges", &bridge.target)))
        {
            if target.kind.fans_out() || *target != Target::new(target.kind, &target.name) {
                return Err(Error::Invalid(format!(
                    "{key}.target: expected a plain agent, capability or role, found {target}"
                )));
            }
            if target.kind == TargetKind::Capability
                && !self.capabilities.is_empty()
                && !is_canonical(&target.name)
            {
                return Err(Error::Invalid(format!(
                    "{key}.target: the dictionary has no entry `{}`",
                    target.name
                )));
            }
        }
        Ok(())
    }
}

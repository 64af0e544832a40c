//! Checks input against the limits, before anything is stored.

use std::collections::BTreeMap;

use super::{
    ContextChange, Error, Json, Message, Registration, Result, Settings, Target, TargetKind,
    seconds,
};

fn at_most(
    actual: usize,
    limit: u64,
    setting: &'static str,
    what: impl Fn() -> String,
) -> Result<()> {
    match actual as u64 {
        actual if actual > limit => {
            Err(Error::TooLarge { what: what(), actual, limit, setting: setting.into() })
        }
        _ => Ok(()),
    }
}

impl Settings {
    pub(crate) fn check_name(&self, field: &str, name: &str) -> Result<()> {
        if name.is_empty() {
            return Err(Error::Invalid(format!("{field}: cannot be empty")));
        }
        at_most(name.len(), self.max_name_bytes, "max_name_bytes", || {
            format!("the length of {field}")
        })
    }

    pub(crate) fn check_names(&self, field: &str, names: &[String]) -> Result<()> {
        self.check_length(field, names.len())?;
        names.iter().try_for_each(|name| self.check_name(field, name))
    }

    fn check_length(&self, field: &str, length: usize) -> Result<()> {
        at_most(length, self.max_list_length, "max_list_length", || {
            format!("the number of items in {field}")
        })
    }

    fn check_labels(&self, field: &str, labels: &BTreeMap<String, String>) -> Result<()> {
        at_most(labels.len(), self.max_tags, "max_tags", || format!("the number of {field}"))?;
        labels
            .iter()
            .flat_map(|(name, value)| [name, value])
            .try_for_each(|text| self.check_name(field, text))
    }

    pub(crate) fn check_target(&self, field: &str, target: &Target) -> Result<()> {
        let invalid = |problem| Err(Error::Invalid(format!("{field}: {problem}")));
        self.check_length(field, target.each().len())?;
        for target in target.each() {
            match target.kind {
                TargetKind::List => return invalid("a list cannot hold a list"),
                TargetKind::Topic if target.name.starts_with('$') => {
                    return invalid("topics that start with $ are the bus's own");
                }
                TargetKind::Topic
                    if target.name.split('.').any(|word| word == "*" || word == ">") =>
                {
                    return invalid("wildcards are for subscribing, not for publishing");
                }
                _ => {}
            }
            let checked = self
                .check_name("name", &target.name)
                .and_then(|()| self.check_labels("labels", &target.labels));
            checked.map_err(|error| error.within(field))?;
        }
        if target.each().is_empty() { invalid("the list is empty") } else { Ok(()) }
    }

    pub(crate) fn check_artifact_size(&self, bytes: u64) -> Result<()> {
        at_most(bytes as usize, self.max_artifact_bytes, "max_artifact_bytes", || {
            "the size of the artifact".into()
        })
    }

    pub(crate) fn check_json(&self, field: &str, json: &Json) -> Result<()> {
        self.check_bytes(field, json.size())?;
        at_most(json.depth(), self.max_nesting, "max_nesting", || format!("the nesting of {field}"))
    }

    pub(crate) fn check_bytes(&self, field: &str, bytes: usize) -> Result<()> {
        at_most(bytes, self.max_payload_bytes, "max_payload_bytes", || {
            format!("the size of {field}")
        })
    }

    pub(crate) fn check_message(&self, message: &Message) -> Result<()> {
        let names = [
            ("id", Some(message.id.as_str())),
            ("type", Some(&*message.kind)),
            ("scope_id", message.scope_id.as_deref()),
            ("source", message.source.as_deref()),
            ("trace_id", message.trace_id.as_deref()),
            ("parent_id", message.parent_id.as_deref()),
            ("order_key", message.order_key.as_deref()),
            (
                "context_ref.conversation_id",
                message.context_ref.as_ref().map(|c| &*c.conversation_id),
            ),
        ];
        for (field, name) in names {
            name.map_or(Ok(()), |name| self.check_name(field, name))?;
        }
        self.check_target("target", &message.target)?;
        message.reply_to.iter().try_for_each(|target| self.check_target("reply_to", target))?;
        self.check_names("after", &message.after)?;
        self.check_names("access_scope", &message.access_scope)?;
        self.check_length("attachments", message.attachments.len())?;
        self.check_json("payload", &message.payload)?;
        message.meta.iter().try_for_each(|meta| self.check_json("meta", meta))?;
        at_most(message.tags.len(), self.max_tags, "max_tags", || "the number of tags".into())?;
        message.tags.keys().try_for_each(|name| self.check_name("a name in tags", name))?;
        self.check_bytes("meta and tags", message.annotation_bytes())?;
        message.ttl_seconds.map(|ttl| seconds("ttl_seconds", ttl)).transpose()?;
        if let Some(priority @ 10..) = message.priority {
            return Err(Error::Invalid(format!("priority: expected 0 to 9, found {priority}")));
        }
        match (message.deliver_at, message.expires_at) {
            (Some(from), Some(until)) if until <= from => {
                Err(Error::Invalid(format!("expires_at: {until} is not after deliver_at, {from}")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_completion(
        &self,
        result: &Json,
        send: &[Message],
        context: Option<&ContextChange>,
    ) -> Result<()> {
        let context = context.map(ContextChange::json);
        self.check_json("result", result)?;
        context.map_or(Ok(()), |change| self.check_json("context", change))?;
        let bytes = result.size()
            + context.map_or(0, Json::size)
            + send.iter().map(Message::weight).sum::<usize>();
        at_most(bytes, self.max_completion_bytes, "max_completion_bytes", || {
            "the size of the completion".into()
        })
    }

    pub(crate) fn check_registration(&self, registration: &Registration) -> Result<()> {
        self.check_name("agent_id", &registration.agent_id)?;
        self.check_names("capabilities", &registration.capabilities)?;
        self.check_names("roles", &registration.roles)?;
        self.check_labels("labels", &registration.labels)?;
        registration.version.iter().try_for_each(|version| self.check_name("version", version))?;
        self.check_bytes("the registration", Json::of(registration).size())?;
        registration.ttl_seconds.map(|ttl| seconds("ttl_seconds", ttl)).transpose()?;
        match registration.max_concurrency {
            Some(0) => Err(Error::Invalid("max_concurrency: must be at least 1".into())),
            _ => Ok(()),
        }
    }
}

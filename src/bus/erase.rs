use std::collections::BTreeMap;

use foldhash::HashSet;

use super::{Bus, expect_reply};
use crate::message::{Attachment, Command, Erased, Filter, Message, Paging, Result, Seq};

const IDS_PER_COMMAND: usize = 512;

/// Whose content [`Bus::erase`] removes.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Erasure {
    /// A conversation's messages, and every version of its context.
    Conversation(String),
    /// A trace's messages.
    Trace(String),
    /// The messages that have a tag, given as its name and value.
    Tag(String, String),
}

impl Erasure {
    fn names(&self, message: &Message) -> bool {
        match self {
            Self::Conversation(id) => {
                message.context_ref.as_ref().is_some_and(|context| context.conversation_id == *id)
            }
            Self::Trace(id) => message.trace_id.as_ref() == Some(id),
            Self::Tag(name, value) => message.tags.get(name) == Some(value),
        }
    }
}

impl Bus {
    /// Removes messages and all their descendants from the bus, and their bytes from every file in
    /// its directory. Those that are unfinished are cancelled first. Returns how many there were.
    /// Their attachments go too, but for those that another message uses.
    ///
    /// It rewrites the whole log while the bus goes on working. If it is cut short, call it again.
    pub async fn erase(&self, what: &Erasure) -> Result<u64> {
        self.erase_and_report(what).await.map(|erased| erased.messages)
    }

    /// As [`Bus::erase`], and also says which of their artifacts and conversations are still there.
    pub async fn erase_and_report(&self, what: &Erasure) -> Result<Erased> {
        let (mut doomed, mut after, mut erased) = (HashSet::default(), Seq::MIN, Erased::default());
        // The artifacts of the doomed, and those that the rest use.
        let (mut attached, mut used) = (BTreeMap::new(), HashSet::default());
        // Handlers may send more until they are cancelled, so it looks until it finds nothing new.
        loop {
            let (mut found, mut scan) = (
                Vec::new(),
                self.search(Filter::default(), Paging { cursor: Some(after), ..Paging::default() }),
            );
            while let Some(report) = scan.next().await? {
                let message = report.message;
                after = message.seq.unwrap_or(after);
                if what.names(&message)
                    || message.parent_id.is_some_and(|parent| doomed.contains(&parent))
                {
                    doomed.insert(message.id.clone());
                    found.push(message.id);
                    attached.extend(
                        message.attachments.into_iter().map(|it| (it.identity().clone(), it)),
                    );
                    erased
                        .kept_conversations
                        .extend(message.context_ref.map(|it| it.conversation_id));
                } else {
                    let returned = report.result.iter().flat_map(Attachment::within);
                    used.extend(
                        returned.chain(message.attachments).map(|it| it.identity().clone()),
                    );
                }
            }
            let is_used =
                |it: &&Attachment| used.contains(it.identity()) || used.contains(&it.reference);
            erased.kept_artifacts = attached.values().filter(is_used).cloned().collect();
            if found.is_empty() {
                break;
            }
            // Descendants first: a second call can find them only through their ancestors.
            for ids in found.rchunks(IDS_PER_COMMAND) {
                let forget = Command::Forget {
                    ids: ids.iter().rev().cloned().collect(),
                    conversation_id: None,
                    keep: erased.kept_artifacts.iter().map(|it| it.identity().clone()).collect(),
                };
                erased.messages += expect_reply!(self.call(forget).await, Number)?;
            }
        }
        if let Erasure::Conversation(id) = what {
            let conversation_id = Some(id.clone());
            self.call(Command::Forget { ids: Vec::new(), conversation_id, keep: Vec::new() })
                .await?;
            erased.kept_conversations.remove(id);
        }
        self.call(Command::Purge {}).await.map(|_| erased)
    }
}

//! `verify`, `repair`, `backup` and `erase`: looking after the directory.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use tapebus::upkeep::{self, Repair, Verification};
use tapebus::{Erased, Erasure, Error};

use crate::cli::Finding;
use crate::cli::options::{Global, name_and_value};
use crate::cli::output::counted;

/// A list for people stops here; `--json` has all of it.
const LISTED: usize = 20;

pub async fn verify(global: &Global) -> Result<Finding> {
    let found = match (!global.is_url()).then(|| upkeep::verify(global.address())) {
        None | Some(Err(Error::Held { .. })) => global.open().await?.verify().await?,
        Some(found) => found?,
    };
    global.print(&found, describe_verification)?;
    Ok(if found.damage.is_empty() { Finding::Fine } else { Finding::Something })
}

fn listed(lines: impl ExactSizeIterator<Item = String>) -> impl Iterator<Item = String> {
    let more = lines
        .len()
        .checked_sub(LISTED + 1)
        .map(|more| format!("  and {} more; --json lists all", more + 1));
    lines.take(LISTED).chain(more)
}

fn describe_verification(found: &Verification) -> Vec<String> {
    let mut lines: Vec<String> =
        listed(found.damage.iter().map(|damage| format!("damaged: {damage}"))).collect();
    if found.torn_bytes > 0 {
        lines.push(format!(
            "the last {} bytes were cut short and never confirmed; opening sets them aside",
            found.torn_bytes
        ));
    }
    let verdict = match (found.damage.is_empty(), found.index_rebuilt) {
        (true, _) => "no damage",
        (false, true) => "the log is whole, and the index has been rebuilt from it",
        (false, false) => "`tapebus repair` saves all that is readable",
    };
    lines.push(format!(
        "checked {} and {}: {verdict}",
        counted(found.records, "record"),
        counted(found.messages, "message")
    ));
    lines
}

pub fn repair(global: &Global) -> Result<()> {
    anyhow::ensure!(!global.is_url(), "repair needs the directory itself, with the server stopped");
    Ok(global.print(&upkeep::repair(global.address())?, describe_repair)?)
}

fn describe_repair(repair: &Repair) -> Vec<String> {
    let mut lines: Vec<String> =
        listed(repair.damage.iter().map(|damage| format!("damaged: {damage}"))).collect();
    let Some(original) = &repair.original else {
        lines.push(
            if lines.is_empty() {
                "no damage; nothing was changed"
            } else {
                "the index was rebuilt; nothing is lost"
            }
            .into(),
        );
        return lines;
    };
    lines.push(format!("saved {}; lost {}", counted(repair.saved, "message"), repair.lost.len()));
    lines.extend(listed(repair.lost.iter().map(|lost| {
        format!("  lost: seq {}, id {}", lost.seq, lost.id.as_deref().unwrap_or("unreadable"))
    })));
    if repair.may_have_lost_more {
        lines.push("  the log's start or end is gone, so more may be lost without a trace".into());
    }
    if repair.lost_context_versions > 0 {
        lines.push(format!(
            "  lost: {}, which now read as empty",
            counted(repair.lost_context_versions, "context version")
        ));
    }
    lines.push(format!(
        "{} may run again, having perhaps been completed",
        counted(repair.may_run_again.len(), "message")
    ));
    lines.extend(listed(repair.may_run_again.iter().map(|id| format!("  may run again: {id}"))));
    lines.push(format!("the original is in {}", original.display()));
    lines
}

#[derive(Args)]
pub struct Backup {
    /// A new or empty directory; with a URL, an absolute path on the server's machine
    destination: PathBuf,
}

impl Backup {
    pub async fn run(self, global: &Global) -> Result<()> {
        let backup = match global.is_url() {
            true => global.open().await?.backup(&self.destination).await?,
            false => upkeep::backup(global.address(), &self.destination)?,
        };
        Ok(global.print(&backup, |backup| {
            vec![format!("copied {} bytes of log to {}", backup.bytes, self.destination.display())]
        })?)
    }
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Erase {
    /// A conversation's messages and contexts
    #[arg(long, value_name = "ID")]
    conversation: Option<String>,
    /// A trace's messages
    #[arg(long, value_name = "ID")]
    trace: Option<String>,
    /// The messages with a tag
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    tag: Option<(String, String)>,
}

impl Erase {
    pub async fn run(self, global: &Global) -> Result<()> {
        let by_tag = self.tag.map(|(name, value)| Erasure::Tag(name, value));
        let what = self
            .conversation
            .map(Erasure::Conversation)
            .or(self.trace.map(Erasure::Trace))
            .or(by_tag);
        let bus = global.open().await?;
        let erased =
            bus.erase_and_report(&what.context("name a conversation, a trace or a tag")?).await?;
        bus.close().await?;
        Ok(global.print(&erased, describe_erasure)?)
    }
}

fn describe_erasure(erased: &Erased) -> Vec<String> {
    let mut lines = vec![format!("erased {}", counted(erased.messages, "message"))];
    lines.extend(listed(
        erased
            .kept_artifacts
            .iter()
            .map(|artifact| format!("  kept: {}, which other messages use", artifact.reference)),
    ));
    lines.extend(listed(erased.kept_conversations.iter().map(|id| {
        format!("  kept: the context of conversation {id}; `erase --conversation` removes it")
    })));
    lines
}

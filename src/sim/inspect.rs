//! Reads what a simulated bus holds, for the model to judge.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::disk::SimDisk;
use super::model::{CONVERSATIONS, Checked, SCOPE, Shown, require};
use super::rig::Rig;
use crate::disk::Disk;
use crate::message::{Attachment, Command, Error, Reply, Selection, Seq};
use crate::upkeep::verify_disk;

pub(super) fn verified(disk: &SimDisk, settings: &crate::Settings) -> Checked {
    let found = verify_disk(&(Arc::new(disk.clone()) as Arc<dyn Disk>), settings)
        .map_err(|error| format!("verify failed: {error}"))?;
    require!(found.damage.is_empty() && found.torn_bytes == 0, "verify found {found:?}");
    Ok(())
}

/// All that the bus holds, once it has come to rest.
///
/// It takes several calls to read, and the first may wake a compaction that has just become due.
pub(super) fn everything(rig: &mut Rig) -> Checked<Shown> {
    rig.settle();
    loop {
        let before = rig.call(Command::Status {});
        let shown = read_all(rig)?;
        if matches!(before, Ok(Reply::Status(status)) if status.messages == shown.counts) {
            return Ok(shown);
        }
    }
}

fn read_all(rig: &mut Rig) -> Checked<Shown> {
    let mut ask =
        |command| rig.call(command).map_err(|error| format!("the bus cannot be read: {error}"));
    let (mut reports, mut next, mut contexts) = (Vec::new(), Some(Seq::MIN), BTreeMap::new());
    while let Some(after) = next {
        let Reply::Page(page) = ask(Command::List { select: Selection::All, after })? else {
            unreachable!()
        };
        reports.extend(page.reports);
        next = page.next;
    }
    for conversation in CONVERSATIONS {
        let read =
            Command::ReadContext { conversation_id: conversation.into(), snapshot_version: None };
        let Reply::Context(Some(context)) = ask(read)? else { unreachable!() };
        contexts.insert(conversation.to_owned(), context.state.items().unwrap_or_default());
    }
    let Reply::Status(status) = ask(Command::Status {})? else { unreachable!() };
    let (Reply::Scopes(scopes), Reply::Agents(agents)) =
        (ask(Command::Scopes {})?, ask(Command::Agents { offering: None })?)
    else {
        unreachable!()
    };
    let Reply::Tokens(tokens) = ask(Command::Tokens {})? else { unreachable!() };
    let on = [
        ("token", !tokens.is_empty()),
        ("pause", status.problems.iter().any(|problem| problem.ends_with("is paused"))),
        (SCOPE, scopes.iter().any(|scope| scope.members.contains(&"child".into()))),
        ("subscription", agents.iter().any(|agent| !agent.registration.subscriptions.is_empty())),
    ];
    let mut switches: BTreeMap<_, _> = on
        .into_iter()
        .filter(|(_, is_on)| *is_on)
        .map(|(switch, _)| (switch.into(), String::new()))
        .collect();
    match rig.call(Command::ReadArtifact { artifact: Attachment::new("notes"), part: 0 }) {
        Ok(Reply::Part(part)) => {
            drop(switches.insert("artifact".into(), String::from_utf8_lossy(&part.data.0).into()))
        }
        Err(Error::NotFound(what)) if what.starts_with("artifact") => {}
        other => return Err(format!("the artifact cannot be read: {other:?}")),
    }
    Ok(Shown { reports, counts: status.messages, contexts, switches })
}

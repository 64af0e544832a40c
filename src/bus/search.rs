//! Seeing what happens: status, traces, searches and statistics. All of it is for admins.

use foldhash::HashMap;

use super::{Bus, expect_reply};
use crate::message::{
    Command, Counts, Filter, Page, Paging, Report, Result, Selection, Stats, Status, Tallies,
    Trace, Usage,
};

impl Bus {
    /// The bus at a glance.
    pub async fn status(&self) -> Result<Status> {
        expect_reply!(self.call(Command::Status {}).await, Status).map(|status| *status)
    }

    /// A task as a tree. `id` is its trace's, or that of any of its messages.
    pub async fn trace(&self, id: &str) -> Result<Trace> {
        expect_reply!(self.call(Command::Trace { id: id.into() }).await, Trace)
    }

    /// A page of the messages that pass a filter. A call looks at a bounded number, so a page may be
    /// short or empty and still have a `next`.
    pub async fn find(&self, filter: Filter, page: Paging) -> Result<Page> {
        expect_reply!(self.call(Command::Find { filter: Box::new(filter), page }).await, Page)
    }

    /// Walks all the pages of [`Bus::find`].
    pub fn search(&self, filter: Filter, paging: Paging) -> Scan {
        Scan { bus: self.clone(), filter, page: Vec::new().into_iter(), next: Some(paging) }
    }

    /// Walks all the pages of a listing.
    pub fn scan(&self, select: Selection) -> Scan {
        self.search(select.into(), Paging::default())
    }

    /// How many messages pass a filter, by state.
    pub async fn count(&self, filter: &Filter) -> Result<Counts> {
        let (mut counts, mut cursor) = (Counts::default(), None);
        loop {
            let part = expect_reply!(
                self.call(Command::Count { filter: Box::new(filter.clone()), cursor }).await,
                Counted
            )?;
            counts += part.messages;
            cursor = part.next;
            if cursor.is_none() {
                return Ok(counts);
            }
        }
    }

    /// How agents and targets have done since the bus opened.
    pub async fn stats(&self) -> Result<Stats> {
        expect_reply!(self.call(Command::Stats {}).await, Stats)
    }

    /// The same from history: for those of the newest `last` messages that pass a filter.
    pub async fn stats_of(&self, filter: &Filter, last: u64) -> Result<Stats> {
        let mut scan = self.search(
            filter.indexed(),
            Paging { newest_first: true, brief: true, ..Paging::default() },
        );
        // Steps are newer than their handlers' messages, and so are met first.
        let (mut tallies, mut spent) = (Tallies::default(), HashMap::<String, Usage>::default());
        for _ in 0..last {
            let Some(report) = scan.next().await? else { break };
            let (message, mut usage) =
                (&report.message, spent.remove(&report.message.id).unwrap_or_default());
            usage += report.usage.unwrap_or_default();
            if let Some(parent) = message.parent_id.clone().filter(|_| report.is_step) {
                *spent.entry(parent).or_default() += usage;
            } else if filter.matches(&report) {
                report
                    .attempts
                    .last()
                    .into_iter()
                    .for_each(|last| tallies.spend(&last.agent, &message.target, usage));
                for attempt in &report.attempts {
                    let Some((outcome, ended)) = attempt.outcome.zip(attempt.ended_at) else {
                        continue;
                    };
                    let time = ended.duration_since(attempt.delivered_at).unsigned_abs();
                    tallies.observe(
                        message.source.as_deref(),
                        &attempt.agent,
                        &message.target,
                        outcome,
                        time,
                    );
                }
            }
        }
        Ok(tallies.stats())
    }
}

/// A walk through a listing, a page at a time.
pub struct Scan {
    bus: Bus,
    filter: Filter,
    page: std::vec::IntoIter<Report>,
    next: Option<Paging>,
}

impl Scan {
    /// The next message.
    pub async fn next(&mut self) -> Result<Option<Report>> {
        while let Some(paging) = self.next.filter(|_| self.page.len() == 0) {
            let page = self.bus.find(self.filter.clone(), paging).await?;
            self.page = page.reports.into_iter();
            self.next = page.next.map(|next| Paging { cursor: Some(next), ..paging });
        }
        Ok(self.page.next())
    }
}

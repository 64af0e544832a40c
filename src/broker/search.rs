//! Listing, counting and tracing messages. Each call looks at a bounded number, and leaves their
//! content to be read beside the engine.

use std::collections::BTreeSet;

use super::{Answer, Broker, Turn, Walk};
use crate::message::{
    Caller, Counted, Counts, Error, Filter, Found, Key, Page, Paging, Reply, Report, Result, Seq,
    Trace,
};
use crate::stored::{Contents, Entry, Joined, Term};

/// A page ends at whichever of these comes first.
const PAGE_MESSAGES: usize = 256;
const PAGE_BYTES: u64 = 8 << 20;
/// How many messages one call looks at for those that pass a filter.
const EXAMINED: usize = 2048;
const MOST_HOPS: usize = 2000;
const TRACE_BYTES: u64 = 256 << 20;

/// Messages that may pass a filter, and where the walk has got to unless it is over.
struct Candidates {
    entries: Vec<Entry>,
    next: Option<Seq>,
}

fn tally(counts: &mut Counts, entry: &Entry) {
    *counts.of(entry.state()) += u64::from(entry.is_counted());
}

fn passing(joined: &Joined, filter: &Filter, contents: &dyn Contents) -> Result<Option<Report>> {
    Ok(Some(joined.report(contents)?).filter(|report| filter.matches(report)))
}

impl Broker {
    /// Pages are cut before they are filtered, so how they fall tells of all traffic. Only admins list.
    pub(super) fn list(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        filter: Filter,
        paging: Paging,
    ) -> Result<Answer> {
        caller.require_admin()?;
        self.page(turn, caller, filter, paging)
    }

    /// What has been sent in a scope, for its members.
    pub(super) fn scope_messages(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        scope_id: &str,
        after: Seq,
    ) -> Result<Answer> {
        self.require_member(caller, scope_id)?;
        let filter = Filter { scope_id: Some(scope_id.into()), ..Filter::default() };
        self.page(turn, caller, filter, Paging { cursor: Some(after), ..Paging::default() })
    }

    fn page(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        filter: Filter,
        paging: Paging,
    ) -> Result<Answer> {
        let limit = paging.limit.unwrap_or(PAGE_MESSAGES).clamp(1, PAGE_MESSAGES);
        let walk = match paging.newest_first {
            true => Walk::Before(paging.cursor.unwrap_or(Seq::MAX)),
            false => Walk::After(paging.cursor.unwrap_or(Seq::MIN)),
        };
        let is_selective = filter
            != Filter { dead: filter.dead, scope_id: filter.scope_id.clone(), ..Filter::default() };
        let candidates = self.candidates(
            turn,
            caller,
            &filter,
            walk,
            if is_selective { EXAMINED } else { limit },
        )?;
        let (page, mut next) = self.joined_up_to(turn, candidates, PAGE_BYTES)?;
        Ok(Answer::Read(Box::new(move |contents| {
            let mut reports = Vec::new();
            for (place, joined) in page.iter().enumerate() {
                let report = passing(joined, &filter, contents)?;
                reports.extend(
                    report.map(|report| if paging.brief { report.brief() } else { report }),
                );
                if reports.len() == limit && place + 1 < page.len() {
                    next = Some(joined.entry.seq);
                    break;
                }
            }
            Ok(Reply::Page(Page { reports, next }))
        })))
    }

    pub(super) fn count(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        filter: Filter,
        cursor: Option<Seq>,
    ) -> Result<Answer> {
        caller.require_admin()?;
        if filter == Filter::default() && cursor.is_none() {
            return Ok(Answer::Now(Reply::Counted(Counted {
                messages: self.ledger.counts(&caller.namespace),
                next: None,
            })));
        }
        let (candidates, mut messages) = (
            self.candidates(
                turn,
                caller,
                &filter,
                Walk::After(cursor.unwrap_or(Seq::MIN)),
                EXAMINED,
            )?,
            Counts::default(),
        );
        if !filter.reads_envelopes() {
            candidates.entries.iter().for_each(|entry| tally(&mut messages, entry));
            return Ok(Answer::Now(Reply::Counted(Counted { messages, next: candidates.next })));
        }
        let (page, next) = self.joined_up_to(turn, candidates, PAGE_BYTES)?;
        Ok(Answer::Read(Box::new(move |contents| {
            for joined in &page {
                passing(joined, &filter, contents)?
                    .inspect(|_| tally(&mut messages, &joined.entry));
            }
            Ok(Reply::Counted(Counted { messages, next }))
        })))
    }

    /// `id` is a trace's, or that of any message in it.
    pub(super) fn trace(&self, turn: &mut Turn, caller: &Caller, id: &str) -> Result<Answer> {
        caller.require_admin()?;
        let trace = self.visible(turn, caller, id)?.map_or(caller.key(id), |entry| entry.trace());
        let members = self.members_of_trace(turn, trace, Walk::After(Seq::MIN), MOST_HOPS + 1)?;
        let mut candidates = self.fetched(turn, members, MOST_HOPS + 1)?;
        candidates.entries.retain(|entry| entry.trace() == trace && self.may_read(caller, entry));
        candidates.entries.truncate(MOST_HOPS);
        let (hops, next) = self.joined_up_to(turn, candidates, TRACE_BYTES)?;
        if hops.is_empty() {
            return Err(Error::NotFound(format!("a trace or a message {id:?}")));
        }
        let (holdups, at): (Vec<_>, _) =
            (hops.iter().map(|hop| self.holdup(turn, &hop.entry)).collect(), turn.now.wall());
        Ok(Answer::Read(Box::new(move |contents| {
            let read = |(hop, holdup): (&Joined, _)| {
                Ok((hop.report(contents)?.brief(), hop.entry.has(Term::IsAwaited), holdup))
            };
            let found: Vec<Found> = hops.iter().zip(holdups).map(read).collect::<Result<_>>()?;
            Ok(Reply::Trace(Trace::of(found, next.is_some(), at)))
        })))
    }

    fn candidates(
        &self,
        turn: &mut Turn,
        caller: &Caller,
        filter: &Filter,
        walk: Walk,
        limit: usize,
    ) -> Result<Candidates> {
        let [trace, scope] =
            [&filter.trace_id, &filter.scope_id].map(|id| id.as_ref().map(|id| caller.key(id)));
        let members = match (trace, scope) {
            (Some(trace), _) => Some(self.members_of_trace(turn, trace, walk, limit)?),
            (_, Some(scope)) => Some(self.members_of(turn, [scope.group()], walk, limit)?),
            _ if filter.dead => Some(
                walk.order(self.lookups.dead.range(walk.range())).take(limit).copied().collect(),
            ),
            _ => None,
        };
        let mut candidates = match members {
            Some(members) => self.fetched(turn, members, limit)?,
            None => {
                let mut entries = if filter.takes_finished() {
                    turn.tape.finished_along(walk, limit)?
                } else {
                    Vec::new()
                };
                let last = entries.get(limit - 1).map(|last| last.seq);
                let live =
                    self.ledger.along(walk).take(limit).take_while(|entry| {
                        last.is_none_or(|last| walk.is_before(entry.seq, last))
                    });
                entries.extend(live.cloned());
                walk.keep_first(&mut entries, limit, |entry| entry.seq);
                Candidates { next: entries.get(limit - 1).map(|last| last.seq), entries }
            }
        };
        candidates.entries.retain(|entry| {
            filter.admits(
                entry.state(),
                entry.is_step(),
                entry.attempts.last().map(|attempt| &*attempt.agent),
                &entry.route.target.name,
            ) && trace.is_none_or(|trace| entry.trace() == trace)
                && scope.is_none_or(|scope| entry.route.guard.scope() == Some(scope))
                && self.may_read(caller, entry)
        });
        Ok(candidates)
    }

    fn fetched(&self, turn: &mut Turn, members: Vec<Seq>, limit: usize) -> Result<Candidates> {
        let entries = members
            .iter()
            .filter_map(|seq| self.entry(turn, *seq).transpose())
            .collect::<Result<_>>()?;
        Ok(Candidates { entries, next: members.get(limit - 1).copied() })
    }

    /// The first messages along a walk that may be in any of these groups.
    fn members_of(
        &self,
        turn: &mut Turn,
        groups: impl IntoIterator<Item = u64>,
        walk: Walk,
        limit: usize,
    ) -> Result<Vec<Seq>> {
        let mut members = Vec::new();
        for group in groups {
            members.extend(turn.tape.members(group, walk, limit)?);
            members.extend(self.lookups.members(group, walk, limit));
        }
        walk.keep_first(&mut members, limit, |seq| *seq);
        Ok(members)
    }

    /// History finds a trace's first messages by the trace, and the rest by their oldest ancestors.
    fn members_of_trace(
        &self,
        turn: &mut Turn,
        trace: Key,
        walk: Walk,
        limit: usize,
    ) -> Result<Vec<Seq>> {
        let mut firsts =
            self.members_of(turn, [trace.group()], Walk::After(Seq::MIN), usize::MAX)?;
        firsts.extend(self.find(turn, trace)?.map(|entry| entry.seq));
        let mut roots = BTreeSet::new();
        for seq in &firsts {
            roots.extend(self.entry(turn, *seq)?.map(|entry| entry.root().0));
        }
        let mut members = self.members_of(turn, roots, walk, limit)?;
        members.extend(firsts.into_iter().filter(|seq| walk.range().contains(seq)));
        walk.keep_first(&mut members, limit, |seq| *seq);
        Ok(members)
    }

    /// As many as hold this much content, and where to go on from.
    fn joined_up_to(
        &self,
        turn: &mut Turn,
        Candidates { entries, next }: Candidates,
        most_bytes: u64,
    ) -> Result<(Vec<Joined>, Option<Seq>)> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for entry in entries {
            let Some(mut joined) = self.joined(turn, entry)? else { continue };
            let seq = joined.entry.seq;
            bytes += joined.content_bytes();
            page.push(joined);
            if bytes >= most_bytes {
                return Ok((page, Some(seq)));
            }
        }
        Ok((page, next))
    }
}

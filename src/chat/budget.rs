//! Choosing what of a chat fits in a number of tokens. It asks no model and touches no bus.

use std::ops::Range;

use super::{Role, Turn};
use crate::message::{Error, Result};

/// What providers add around each turn and each call.
const FRAMING_TOKENS: usize = 8;
const CUT: &str = " […] ";

/// A count of tokens that errs on the high side for common tokenizers, with no vocabulary to load:
/// a word is one for each four letters, and every digit, mark and byte outside ASCII is one.
pub fn estimate_tokens(text: &str) -> usize {
    let runs = text.as_bytes().chunk_by(|last, next| {
        next.is_ascii_lowercase() && (last.is_ascii_alphabetic() || *last == b' ')
            || (*last == b' ' && next.is_ascii_uppercase())
    });
    runs.map(|run| run.trim_ascii_start().len().div_ceil(4).max(1)).sum()
}

#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub tokens: usize,
    pub count: fn(&str) -> usize,
}

/// A chat, split into what stays and what is to be summarised.
pub(super) struct Plan {
    pub kept: Vec<Turn>,
    pub rest: Vec<Turn>,
    /// Where among those kept the summary goes, and how many tokens its text may have.
    pub summary: (usize, usize),
}

impl Budget {
    pub fn cost(self, turns: &[Turn]) -> usize {
        let of_turn = |turn: &Turn| {
            let calls = turn.tool_calls.iter().map(|call| {
                FRAMING_TOKENS + (self.count)(&call.name) + (self.count)(call.arguments.as_str())
            });
            let reasoning =
                turn.reasoning.as_ref().map_or(0, |reasoning| (self.count)(reasoning.as_str()));
            FRAMING_TOKENS + (self.count)(&turn.content) + reasoning + calls.sum::<usize>()
        };
        turns.iter().map(of_turn).sum()
    }

    /// The most that a summary is worth.
    pub fn summary_tokens(self) -> usize {
        self.tokens / 4
    }

    /// `None` if all of it fits.
    pub fn plan(self, turns: &[Turn]) -> Result<Option<Plan>> {
        let units = units(turns);
        let costs: Vec<usize> = units.iter().map(|unit| self.cost(&turns[unit.clone()])).collect();
        if costs.iter().sum::<usize>() <= self.tokens {
            return Ok(None);
        }
        let mut is_kept = essentials(turns, &units);
        let essential: usize =
            costs.iter().zip(&is_kept).filter_map(|(cost, is_kept)| is_kept.then_some(cost)).sum();
        // What is left goes to the latest turns, as far back as they all fit.
        let mut spare =
            self.tokens.saturating_sub(essential + self.summary_tokens() + FRAMING_TOKENS);
        for (cost, is_kept) in
            costs.iter().zip(&mut is_kept).rev().filter(|(_, is_kept)| !**is_kept)
        {
            let Some(left) = spare.checked_sub(*cost) else { break };
            (spare, *is_kept) = (left, true);
        }

        let (mut kept, mut rest, mut place) = (Vec::new(), Vec::new(), None);
        for (unit, is_kept) in units.into_iter().zip(is_kept) {
            place = place.or((!is_kept).then_some(kept.len()));
            if is_kept { &mut kept } else { &mut rest }.extend_from_slice(&turns[unit]);
        }
        let least_summary = place.map_or(0, |_| FRAMING_TOKENS + self.tokens / 16);
        let kept = self.shortened(kept, self.tokens.saturating_sub(least_summary))?;
        let room = (self.tokens - self.cost(&kept)).saturating_sub(FRAMING_TOKENS);
        Ok(Some(Plan { kept, rest, summary: (place.unwrap_or(0), room) }))
    }

    /// Cuts the longest texts first, and no more than it must.
    fn shortened(self, turns: Vec<Turn>, room: usize) -> Result<Vec<Turn>> {
        let (cost, texts) = (
            self.cost(&turns),
            turns.iter().map(|turn| (self.count)(&turn.content)).collect::<Vec<_>>(),
        );
        if cost <= room {
            return Ok(turns);
        }
        let cost_at =
            |cap: usize| cost - texts.iter().map(|text| text.saturating_sub(cap)).sum::<usize>();
        let shortest = 4 * (self.count)(CUT);
        let Some(cap) = last_that(shortest..room + 1, |cap| cost_at(cap) <= room) else {
            return Err(Error::Invalid(format!(
                "a budget of {} tokens is too small for the {} turns that memory must keep",
                self.tokens,
                turns.len()
            )));
        };
        Ok(turns
            .into_iter()
            .map(|turn| Turn { content: self.clipped(&turn.content, cap), ..turn })
            .collect())
    }

    /// The text, with as much of its middle left out as it takes.
    pub fn clipped(self, text: &str, tokens: usize) -> String {
        if (self.count)(text) <= tokens {
            return text.into();
        }
        let ends = |bytes: usize| {
            [
                &text[..text.floor_char_boundary(bytes)],
                CUT,
                &text[text.ceil_char_boundary(text.len() - bytes)..],
            ]
            .concat()
        };
        last_that(0..text.len() / 2, |bytes| (self.count)(&ends(bytes)) <= tokens)
            .map(ends)
            .unwrap_or_default()
    }
}

/// A number in the range that fits, by bisection: the largest, if all smaller ones fit too.
fn last_that(mut range: Range<usize>, fits: impl Fn(usize) -> bool) -> Option<usize> {
    let mut found = None;
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end - 1);
        if fits(middle) {
            (found, range.start) = (Some(middle), middle + 1)
        } else {
            range.end = middle
        }
    }
    found
}

/// A turn and the tool results that follow it stay or go together.
fn units(turns: &[Turn]) -> Vec<Range<usize>> {
    let lengths = turns.chunk_by(|_, next| next.role == Role::Tool).map(<[Turn]>::len);
    lengths.scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end)).collect()
}

/// Which units must stay.
fn essentials(turns: &[Turn], units: &[Range<usize>]) -> Vec<bool> {
    let singled_out = [
        turns.iter().position(|turn| turn.role == Role::User),
        turns.iter().rposition(|turn| turn.role == Role::Assistant && !turn.content.is_empty()),
        turns.iter().rposition(|turn| turn.role == Role::Tool),
        turns.iter().rposition(|turn| turn.role == Role::User),
        turns.len().checked_sub(1),
    ];
    let is_essential = |at: usize| {
        turns[at].important || turns[at].role == Role::System || singled_out.contains(&Some(at))
    };
    units.iter().map(|unit| unit.clone().any(is_essential)).collect()
}

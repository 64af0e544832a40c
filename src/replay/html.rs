//! One page that needs nothing else, and runs no script.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use maud::{DOCTYPE, Markup, PreEscaped, html};
use similar::{ChangeTag, DiffTag, TextDiff};

use super::place::text_of;
use super::{CaseResult, Cost, Difference, Verdict, excerpt};
use crate::message::Json;
use crate::session::printable;

/// Past these, a page would be too heavy to open. Every failure is still counted.
const CASES_SHOWN: usize = 300;
const DIFFERENCES_SHOWN: usize = 30;
const BYTES_SHOWN: usize = 32 << 10;
const LINKS_SHOWN: usize = 40;
const DIFF_TIME: Duration = Duration::from_millis(50);

/// A report for people: failures grouped by path, the two versions side by side, and what they cost.
#[derive(Default)]
pub struct HtmlReport {
    cases: Vec<Markup>,
    groups: BTreeMap<String, Group>,
    /// Of the cases whose recording says how long it took.
    timed: Cost,
}

#[derive(Default)]
struct Group {
    cases: usize,
    /// Each by its place on the page.
    shown: Vec<(usize, String)>,
}

impl HtmlReport {
    /// Adds a case.
    pub fn add(&mut self, result: &CaseResult) {
        if result.cost.recorded_ms > 0 {
            self.timed += result.cost;
        }
        if result.passed {
            return;
        }
        let place = Some(self.cases.len()).filter(|place| *place < CASES_SHOWN);
        let paths: std::collections::BTreeSet<&String> =
            result.differences.iter().map(|difference| &difference.group).collect();
        for path in paths {
            let group = self.groups.entry(path.clone()).or_default();
            group.cases += 1;
            group.shown.extend(
                place
                    .filter(|_| group.shown.len() < LINKS_SHOWN)
                    .map(|place| (place, result.id.clone())),
            );
        }
        self.cases.extend(place.map(|place| case(result, place)));
    }

    /// The page.
    pub fn finish(self, verdict: &Verdict) -> String {
        let mut groups: Vec<(&String, &Group)> = self.groups.iter().collect();
        groups.sort_by_key(|(_, group)| std::cmp::Reverse(group.cases));
        let headline = if verdict.failed == 0 {
            format!("All {} passed", verdict.cases)
        } else {
            format!("{} of {} failed", verdict.failed, verdict.cases)
        };
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    title { "Replay: " (headline) }
                    style { (PreEscaped(include_str!("report.css"))) }
                }
                body {
                    p.brand { "tapebus replay" }
                    h1 .bad[verdict.failed > 0] { (headline) }
                    dl.figures {
                        div { dt { "Calls" } dd { (verdict.cost.taped_calls) " taped, " (verdict.cost.live_calls) " live" } }
                        div { dt { "Latency, in all" } dd { (change(self.timed.recorded_ms, self.timed.replayed_ms, " ms")) } }
                        div { dt { "Tokens" } dd { (change(verdict.cost.recorded_tokens, verdict.cost.replayed_tokens, "")) } }
                    }
                    @for rule in &verdict.unmatched_rules {
                        p.warning { "This rule matched nothing: " code { (printable(rule)) } }
                    }
                    @if !groups.is_empty() {
                        h2 { "Failures by path" }
                        @for (path, group) in groups.into_iter().take(CASES_SHOWN) {
                            details.group {
                                summary { span.count { (group.cases) } code { (printable(path)) } }
                                ul { @for (place, id) in &group.shown { li { a href={ "#case-" (place) } { (printable(id)) } } } }
                            }
                        }
                        h2 { "Cases" }
                    }
                    @for case in &self.cases { (case) }
                    @if verdict.failed > self.cases.len() {
                        p.warning { "Another " (verdict.failed - self.cases.len()) " failed. The JSON and JUnit reports have them all." }
                    }
                }
            }
        };
        page.into_string()
    }
}

fn change(recorded: u64, replayed: u64, unit: &str) -> Markup {
    html! {
        @if recorded == 0 && (replayed == 0 || !unit.is_empty()) { span.quiet { "not recorded" } } @else {
            (recorded) " → " (replayed) (unit)
            @if recorded > 0 { span.quiet { (format!(" ({:+.0}%)", 100.0 * (replayed as f64 / recorded as f64 - 1.0))) } }
        }
    }
}

fn case(result: &CaseResult, place: usize) -> Markup {
    let Cost { recorded_ms, replayed_ms, recorded_tokens, replayed_tokens, .. } = result.cost;
    html! {
        section id={ "case-" (place) } {
            h3 { (printable(&result.id)) }
            p.quiet {
                (printable(&result.agent))
                @if result.runs > 1 { " · " (result.passed_runs) " of " (result.runs) " runs passed" }
                @if recorded_ms > 0 { " · " (change(recorded_ms, replayed_ms, " ms")) }
                @if recorded_tokens + replayed_tokens > 0 { " · " (change(recorded_tokens, replayed_tokens, "")) " tokens" }
            }
            table {
                tr { th { "Recorded" } th { "Replayed" } }
                @for difference in result.differences.iter().take(DIFFERENCES_SHOWN) { (row(difference)) }
            }
            @if let Some([recorded, replayed]) = &result.documents {
                details {
                    summary { "Both versions in full" }
                    table.whole { (side_by_side(&pretty(recorded), &pretty(replayed))) }
                }
            }
        }
    }
}

/// The words that differ are marked.
fn row(Difference { path, expected, actual, note, reason, .. }: &Difference) -> Markup {
    // Two texts read better without their quotes, but a text and a number must not look alike.
    let texts = expected.as_ref().and_then(text_of).zip(actual.as_ref().and_then(text_of));
    let [old, new] = texts.map_or_else(
        || [expected, actual].map(|value| value.as_ref().map(pretty).unwrap_or_default()),
        |(old, new)| [shown(&old), shown(&new)],
    );
    let words = TextDiff::configure().deadline(Instant::now() + DIFF_TIME).diff_words(&old, &new);
    let side = |own: ChangeTag, value: &Option<Json>| {
        html! {
            @if value.is_none() { span.quiet { "nothing" } }
            @for word in words.iter_all_changes() {
                @if word.tag() == ChangeTag::Equal { (word.value()) } @else if word.tag() == own { mark { (word.value()) } }
            }
        }
    };
    html! {
        tr.path { td colspan="2" {
            code { (printable(path)) }
            @for remark in note.iter().copied().chain(reason.as_deref()) { span.note { (printable(&excerpt(remark))) } }
        } }
        tr { td.old { (side(ChangeTag::Delete, expected)) } td.new { (side(ChangeTag::Insert, actual)) } }
    }
}

fn side_by_side(old: &str, new: &str) -> Markup {
    let [old, new] = [old, new].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
    let lines = TextDiff::configure().deadline(Instant::now() + DIFF_TIME).diff_slices(&old, &new);
    html! {
        @for (tag, before, after) in lines.ops().iter().map(similar::DiffOp::as_tag_tuple) {
            tr .changed[tag != DiffTag::Equal] { td.old { (old[before].concat()) } td.new { (new[after].concat()) } }
        }
    }
}

fn pretty(json: &Json) -> String {
    // A large whole number would lose digits on the way.
    let value = serde_json::from_str::<serde_json::Value>(json.as_str())
        .ok()
        .filter(|value| Json::of(value).same_value(json));
    shown(&value.map_or_else(|| json.to_string(), |value| format!("{value:#}")))
}

fn shown(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(BYTES_SHOWN)];
    let lines: Vec<_> = kept.split('\n').map(printable).collect();
    lines.join("\n") + if kept.len() < text.len() { "…" } else { "" }
}

//! Users' text, cut to fit a line of ours.

const QUOTED_CHARS: usize = 200;

/// As much of a text as an error or a report quotes.
pub(crate) fn quotable(text: &str) -> &str {
    text.char_indices().nth(QUOTED_CHARS).map_or(text, |(end, _)| &text[..end])
}

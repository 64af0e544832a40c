//! One spelling for all texts of the same JSON value. The ids of stored steps come from it, so it
//! never changes.

use std::fmt::Write;

use serde_json::value::RawValue;

use super::Json;
use super::json::{items, members};

/// `text` is JSON with no white space between tokens. Below `levels`, it is written as it is.
pub(super) fn write_canonical(text: &str, out: &mut String, levels: usize) {
    if levels == 0 {
        out.push_str(text);
    } else if let Some(mut members) = members::<&RawValue>(text) {
        members.sort_by(|a, b| a.0.cmp(&b.0));
        out.push('{');
        for (name, value) in members {
            out.push_str(Json::of(&name).as_str());
            write_canonical(value.get(), out, levels - 1);
            out.push(',');
        }
        out.push('}');
    } else if let Some(items) = items::<&RawValue>(text) {
        out.push('[');
        for item in items {
            write_canonical(item.get(), out, levels - 1);
            out.push(',');
        }
        out.push(']');
    } else if let Some(string) = respelled(text) {
        out.push_str(string.as_str());
    } else if write_number(text, out).is_none() {
        out.push_str(text);
    }
}

/// A string as serde_json writes it. Only these two escapes can have another spelling.
fn respelled(text: &str) -> Option<Json> {
    let mut escapes = memchr::memchr_iter(b'\\', text.as_bytes());
    escapes.find(|at| matches!(text.as_bytes()[at + 1], b'u' | b'/'))?;
    serde_json::from_str::<String>(text).ok().map(|string| Json::of(&string))
}

/// Writes a number as exact digits and a power of ten: going through `f64` would make long ids equal.
fn write_number(text: &str, out: &mut String) -> Option<()> {
    let (sign, unsigned) = text.strip_prefix('-').map_or(("", text), |rest| ("-", rest));
    unsigned.starts_with(|c: char| c.is_ascii_digit()).then_some(())?;
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all_digits = format!("{whole}{fraction}");
    let digits = all_digits.trim_end_matches('0');
    let shift = (all_digits.len() - digits.len()) as i64 - fraction.len() as i64;
    let exponent = exponent.parse::<i64>().ok()?.checked_add(shift)?;
    match digits.trim_start_matches('0') {
        "" => write!(out, "0").ok(),
        digits => write!(out, "{sign}{digits}e{exponent}").ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spelling_is_the_one_that_stored_ids_come_from() {
        let text = r#"{"b":["\u0041\/\u000A","a\n\\u\"","\ud800",null],"a":-1.50e2,"\u0061":{}}"#;
        assert_eq!(
            text.parse::<Json>().unwrap().canonical(),
            r#"{"a"-15e1,"a"{},"b"["A/\n","a\n\\u\"","\ud800",null,],}"#
        );
    }
}

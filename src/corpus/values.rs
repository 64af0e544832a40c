use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::IgnoredAny;

use crate::message::{Error, Json, Result};

/// Reads JSON values however they are laid out: a line each, pretty-printed, or as the items of one
/// array. It holds one value at a time, and never waits for more input than that value.
pub struct Values {
    input: BufReader<Box<dyn Read + Send>>,
    limit: u64,
    line: u64,
    splits_arrays: bool,
    array: Array,
}

/// Where the reader is in a top-level array.
#[derive(Clone, Copy, PartialEq)]
enum Array {
    Outside,
    Opened,
    AfterItem,
    AfterComma,
}

impl Values {
    /// A value of more than `limit` bytes is refused before it is all read.
    pub fn new(input: impl Read + Send + 'static, limit: u64) -> Self {
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
        Self {
            input: BufReader::with_capacity(1 << 18, Box::new(text)),
            limit,
            line: 1,
            splits_arrays: true,
            array: Array::Outside,
        }
    }

    /// Gives a top-level array as one value.
    pub fn whole_arrays(self) -> Self {
        Self { splits_arrays: false, ..self }
    }

    /// The next value, and the line that it starts on.
    fn read(&mut self) -> Result<Option<(u64, Json)>> {
        loop {
            let byte = self.buffered()?.first().copied();
            self.array = match (byte, self.array) {
                (Some(b' ' | b'\t' | b'\r' | b'\n'), unchanged) => unchanged,
                (None, Array::Outside) => return Ok(None),
                (Some(b'['), Array::Outside) if self.splits_arrays => Array::Opened,
                (Some(b','), Array::AfterItem) => Array::AfterComma,
                (Some(b']'), Array::Opened | Array::AfterItem) => Array::Outside,
                (None, _) | (_, Array::AfterItem) => {
                    return Err(Error::Invalid(format!(
                        "line {}: expected `,` or `]` in the array",
                        self.line
                    )));
                }
                (Some(_), within) => {
                    self.array = if within == Array::Outside { within } else { Array::AfterItem };
                    let line = self.line;
                    return self.value().map(|value| Some((line, value)));
                }
            };
            self.advance(1);
        }
    }

    fn value(&mut self) -> Result<Json> {
        let (start, mut end, mut text, mut checked) = (self.line, End::default(), Vec::new(), 0);
        loop {
            let buffered = self.buffered()?;
            let found = end.find(buffered).or(buffered.is_empty().then_some(0));
            let length = found.unwrap_or(buffered.len());
            text.extend(&buffered[..length]);
            self.advance(length);
            let (limit, is_too_long) = (self.limit, text.len() as u64 > self.limit);
            if found.is_some() && !is_too_long {
                return serde_json::from_slice(&text).map_err(|error| invalid(start, &error));
            }
            // With a bracket missing, it would take in all the rest. No token spans lines.
            if is_too_long || text.len() > 4 * checked {
                checked = text.len();
                let lines = &text[..memchr::memrchr(b'\n', &text).map_or(0, |at| at + 1)];
                if let Err(error) = serde_json::from_slice::<IgnoredAny>(lines)
                    && !error.is_eof()
                {
                    return Err(invalid(start, &error));
                }
            }
            if is_too_long {
                return Err(Error::Invalid(format!(
                    "line {start}: the value is past the limit of {limit} bytes"
                )));
            }
        }
    }

    fn buffered(&mut self) -> Result<&[u8]> {
        self.input.fill_buf().map_err(|error| Error::io("read the input", error))
    }

    fn advance(&mut self, length: usize) {
        self.line += memchr::memchr_iter(b'\n', &self.input.buffer()[..length]).count() as u64;
        self.input.consume(length);
    }
}

impl Iterator for Values {
    type Item = Result<(u64, Json)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

fn invalid(start: u64, error: &serde_json::Error) -> Error {
    let problem = error.to_string();
    let problem = problem.rsplit_once(" at line ").map_or(&*problem, |(problem, _)| problem);
    Error::Invalid(match start + error.line().saturating_sub(1) as u64 {
        line if line == start => {
            format!("line {start}: not valid JSON: {problem} at column {}", error.column())
        }
        line => format!("line {start}: not valid JSON: {problem}, by line {line}"),
    })
}

/// Finds where a value ends, so that serde_json gets it whole: a stream takes it many times as long.
#[derive(Default)]
struct End {
    has_begun: bool,
    depth: u64,
    is_in_string: bool,
    /// How much of the next piece belongs to an escape.
    skipped: usize,
}

impl End {
    /// How much of its next piece belongs to the value, if it ends there.
    fn find(&mut self, piece: &[u8]) -> Option<usize> {
        let mut at = std::mem::take(&mut self.skipped);
        while at < piece.len() {
            if self.is_in_string {
                at += memchr::memchr2(b'"', b'\\', &piece[at..])?;
            }
            let has_begun = std::mem::replace(&mut self.has_begun, true);
            let is_after_word = has_begun && self.depth == 0 && !self.is_in_string;
            match piece[at] {
                byte if is_after_word
                    && (byte.is_ascii_whitespace() || b",[]{}\"".contains(&byte)) =>
                {
                    return Some(at);
                }
                b'\\' if self.is_in_string => at += 1,
                b'"' => self.is_in_string = !self.is_in_string,
                b'[' | b'{' => self.depth += 1,
                b']' | b'}' => self.depth = self.depth.saturating_sub(1),
                _ => {
                    at += 1;
                    continue;
                }
            }
            at += 1;
            if self.depth == 0 && !self.is_in_string {
                return Some(at);
            }
        }
        self.skipped = at - piece.len();
        None
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    fn read(bytes: impl Into<Vec<u8>>) -> Vec<String> {
        let mut seen = Vec::new();
        for value in Values::new(io::Cursor::new(bytes.into()), 1 << 20) {
            match value {
                Ok((line, value)) => seen.push(format!("{line} {value}")),
                Err(error) => return [seen, vec![error.to_string()]].concat(),
            }
        }
        seen
    }

    #[test]
    fn every_layout_gives_the_same_values() {
        assert_eq!(read("{\"a\":1}\n{\"b\":2}"), [r#"1 {"a":1}"#, r#"2 {"b":2}"#]);
        assert_eq!(
            read("\u{feff}\r\n{\r\n \"a\": 1\r\n}\r\n\r\n{\"b\":2}\r\n"),
            [r#"2 {"a":1}"#, r#"6 {"b":2}"#]
        );
        assert_eq!(read("[\n{\"a\":1},\n{\"b\":2}\n]\n"), [r#"2 {"a":1}"#, r#"3 {"b":2}"#]);
        let utf16: Vec<u8> =
            "\u{feff}{\"é\":1}".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(read(utf16), [r#"1 {"é":1}"#]);
    }

    #[test]
    fn values_are_the_same_however_the_input_is_cut() {
        struct Trickle(io::Cursor<&'static str>, usize);
        impl Read for Trickle {
            fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
                (&mut self.0).take(self.1 as u64).read(out)
            }
        }
        let text = "[{\"a\":\"]\\\\\",\n\"b\":[1.5e3,\"é\\\"}\"]},-12.5,\"x\\\"\",true]\n7 {}null";
        for piece in 1..text.len() {
            let values = Values::new(Trickle(io::Cursor::new(text), piece), 100);
            let values: Vec<String> = values.map(|value| value.unwrap().1.to_string()).collect();
            let first = r#"{"a":"]\\","b":[1.5e3,"é\"}"]}"#;
            assert_eq!(values, [first, "-12.5", r#""x\"""#, "true", "7", "{}", "null"], "{piece}");
        }
    }

    #[test]
    fn a_missing_bracket_is_reported_without_reading_all_the_rest() {
        for limit in [20, u64::MAX] {
            let endless = io::Cursor::new("{\"a\":1\n{}\n").chain(io::repeat(b'\n'));
            let error = Values::new(endless, limit).next().unwrap().unwrap_err();
            assert_eq!(error.to_string(), "line 1: not valid JSON: expected `,` or `}`, by line 2");
        }
    }

    #[test]
    fn lines_are_counted_through_a_value_larger_than_the_buffer() {
        let seen = read(format!("{{\"a\":\n\"{}\"}}\n{{}}", "x".repeat(400_000)));
        assert_eq!(seen[1], "3 {}");
    }

    #[test]
    fn errors_name_the_line_on_which_the_value_starts() {
        assert_eq!(
            read("{}\n{\"a\":1\n{}")[1],
            "line 2: not valid JSON: expected `,` or `}`, by line 3"
        );
        assert_eq!(
            read("{}\n{'a':1}")[1],
            "line 2: not valid JSON: key must be a string at column 2"
        );
        assert_eq!(read("[{}")[1], "line 1: expected `,` or `]` in the array");
        assert_eq!(
            read(format!("{{\"a\":\"{}", "x".repeat(2 << 20))),
            ["line 1: the value is past the limit of 1048576 bytes"]
        );
    }
}

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;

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
            let byte = self
                .input
                .fill_buf()
                .map_err(|error| Error::io("read the input", error))?
                .first()
                .copied();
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
        // Parsing a slice is many times faster than parsing a stream, and most values are all here.
        let buffered = self.input.buffer();
        let mut values = serde_json::Deserializer::from_slice(buffered).into_iter();
        if let Some(Ok(value)) = values.next().filter(|_| matches!(buffered[0], b'{' | b'[')) {
            let length = values.byte_offset();
            self.advance(length);
            return Ok(value);
        }
        let (start, limit) = (self.line, self.limit);
        let mut bounded = ByteByByte(self).take(limit);
        Json::deserialize(&mut serde_json::Deserializer::from_reader(&mut bounded)).map_err(
            |error| {
                let problem = error.to_string();
                let problem =
                    problem.rsplit_once(" at line ").map_or(&*problem, |(problem, _)| problem);
                match start + error.line().saturating_sub(1) as u64 {
                    _ if error.is_io() => Error::io("read the input", error.into()),
                    _ if bounded.limit() == 0 => Error::Invalid(format!(
                        "line {start}: the value is past the limit of {limit} bytes"
                    )),
                    line if line == start => Error::Invalid(format!(
                        "line {start}: not valid JSON: {problem} at column {}",
                        error.column()
                    )),
                    line => Error::Invalid(format!(
                        "line {start}: not valid JSON: {problem}, by line {line}"
                    )),
                }
            },
        )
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

/// Gives serde_json no more than it asks for, and counts the lines that pass.
struct ByteByByte<'a>(&'a mut Values);

impl Read for ByteByByte<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (Some(&byte), Some(first)) = (self.0.input.fill_buf()?.first(), out.first_mut()) else {
            return Ok(0);
        };
        *first = byte;
        self.0.line += u64::from(byte == b'\n');
        self.0.input.consume(1);
        Ok(1)
    }
}

#[cfg(test)]
mod tests {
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

use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};

use super::flat::Flat;
use crate::message::{Command, Error, Json, LeaseId, Result};

/// A line from an agent: `op` names a [`Command`], and the other members are its fields.
#[derive(Debug)]
pub struct Frame {
    /// Comes back in the reply. A frame without one gets no reply.
    pub reference: Option<Json>,
    /// The lease that it names, even if the rest is malformed.
    pub lease: Option<LeaseId>,
    /// Whether it is a `complete`, a `fail` or an `abandon`.
    pub ends_attempt: bool,
    /// The command, or what is wrong with it.
    pub command: Result<Command>,
}

impl Frame {
    /// `None` for a line that is no frame, such as a stray print.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        match Flat::read(line) {
            Some(Flat { op, reference, lease, command }) => {
                Some(Self::new(op, reference, lease, Ok(command)))
            }
            None => Self::piece_together(line),
        }
    }

    fn new(
        op: &str,
        reference: Option<Json>,
        lease: Option<LeaseId>,
        command: Result<Command>,
    ) -> Self {
        let reference = reference.filter(|reference| *reference != Json::default());
        Self {
            reference,
            lease,
            ends_attempt: ["complete", "fail", "abandon"].contains(&op),
            command,
        }
    }

    /// Reads members in any order, and says what is wrong with them.
    fn piece_together(line: &[u8]) -> Option<Self> {
        // The members before a syntax error still say whose answer it was, so that the attempt can
        // fail at once with the cause. Python writes NaN, for one.
        let mut members = Vec::new();
        let mut reader = serde_json::Deserializer::from_slice(line);
        let syntax = reader.deserialize_map(Collect(&mut members)).and_then(|()| reader.end());
        let mut take =
            |name| Some(members.remove(members.iter().position(|(held, _)| held == name)?).1);
        let op: String = take("op")?.parse().ok()?;
        let reference = take("ref");
        if ["deliver", "reply"].contains(&op.as_str())
            || (op == "cancel"
                && reference.as_ref().is_none_or(|reference| *reference == Json::default())
                && members.iter().any(|(name, _)| name == "reason"))
        {
            // The agent printed what it was sent.
            return None;
        }
        let lease = members
            .iter()
            .find(|(name, _)| name == "lease")
            .and_then(|(_, lease)| lease.parse().ok());
        let command = match syntax {
            Ok(()) => Command::from_parts(&op, &members),
            Err(error) => Err(Error::Invalid(format!("the {op} frame is not valid JSON: {error}"))),
        };
        Some(Self::new(&op, reference, lease, command))
    }
}

struct Collect<'a>(&'a mut Vec<(String, Json)>);

impl<'de> Visitor<'de> for Collect<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(line: &str) -> String {
        Frame::parse(line.as_bytes()).unwrap().command.unwrap_err().to_string()
    }

    #[test]
    fn stray_prints_and_echoes_are_no_frames() {
        for line in
            ["", "thinking", "[1]", r#"{"level":"info"}"#, r#"{"op":"deliver","lease":"1-1"}"#]
        {
            assert!(Frame::parse(line.as_bytes()).is_none(), "{line}");
        }
    }

    #[test]
    fn a_result_keeps_its_spelling() {
        let frame = Frame::parse(b"{\"result\": {\"z\": 1.50, \"a\": 1e2}, \"op\": \"complete\", \"lease\": \"7-1\"}\r\n").unwrap();
        let Ok(Command::Complete { result, .. }) = frame.command else { panic!("{frame:?}") };
        assert_eq!(result.as_str(), r#"{"z":1.50,"a":1e2}"#);
    }

    #[test]
    fn both_ways_of_reading_a_frame_agree() {
        for line in [
            r#"{"op":"publish","message":{"target":{"type":"role","name":"a"},"payload":[1.50]},"ref":7}"#,
            r#"{"op":"request","ref":"x","lease":"7-1","message":{"target":[],"meta":{"ref":1}}}"#,
            r#"{"op":"publish","lease":null,"ref":null,"message":{"target":[]}}"#,
            r#"{"op":"complete","lease":"7-1","result":null}"#,
            r#"{"op":"register","agent_id":"a","ref":{"n":1}}"#,
            r#"{"op":"status"}"#,
        ] {
            assert!(Flat::read(line.as_bytes()).is_some(), "{line}");
            let [fast, slow] =
                [Frame::parse, Frame::piece_together].map(|read| read(line.as_bytes()));
            assert_eq!(format!("{fast:?}"), format!("{slow:?}"));
        }
    }

    #[test]
    fn a_broken_answer_still_names_its_lease() {
        let frame = Frame::parse(br#"{"op":"complete","lease":"7-1","result":NaN}"#).unwrap();
        assert_eq!(frame.lease, Some("7-1".parse().unwrap()));
        assert!(frame.ends_attempt && frame.command.is_err());
    }

    #[test]
    fn mistakes_are_named_with_the_nearest_word() {
        assert!(
            error(r#"{"op":"compleet","lease":"1-1"}"#)
                .ends_with("the nearest known one is `complete`")
        );
        assert_eq!(
            error(r#"{"op":"complete","lease":"1-1","send":[{"traget":1}]}"#),
            "complete.send[0].traget: unknown field `traget`; the nearest known one is `target`"
        );
    }
}

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::sync::Arc;

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};
use serde_json::value::RawValue;

use super::canonical::write_canonical;
use super::{Error, Result, from_json};

/// A JSON value, kept as text so that key order and number spelling come back as sent.
///
/// Only white space between tokens is dropped. Clones share the text. `==` compares that text;
/// [`Json::same_value`] compares meaning.
#[derive(Clone)]
pub struct Json {
    text: Text,
    depth: u32,
}

#[derive(Clone)]
enum Text {
    /// Most results are, and it takes no allocation.
    Null,
    /// serde_json writes this out without reading it again.
    Raw(Arc<RawValue>),
    Plain(Arc<str>),
}

impl Json {
    /// Below this depth, values are compared as text, so that recursion stays bounded.
    pub(crate) const DEEPEST_INSPECTED: usize = 128;

    /// Serializes a value.
    pub fn new(value: &impl Serialize) -> Result<Self> {
        let raw = serde_json::value::to_raw_value(value);
        raw.map(Self::compact).map_err(|error| Error::Invalid(error.to_string()))
    }

    /// The JSON text, on one line.
    pub fn as_str(&self) -> &str {
        match &self.text {
            Text::Null => "null",
            Text::Raw(raw) => raw.get(),
            Text::Plain(text) => text,
        }
    }

    /// Deserializes the value. An error names the field that does not fit.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        from_json(self.as_str())
    }

    /// Whether both are the same value, whatever their key order, escapes and number spelling.
    pub fn same_value(&self, other: &Self) -> bool {
        self == other || self.canonical() == other.canonical()
    }

    /// Serializes one of our own types, which cannot fail.
    pub(crate) fn of(value: &impl Serialize) -> Self {
        Self::new(value).expect("the bus's own types are JSON")
    }

    /// Wraps text that was checked before it was stored.
    pub(crate) fn from_stored(text: &str) -> Self {
        Self { text: Text::Plain(text.into()), depth: 0 }
    }

    pub(crate) fn depth(&self) -> usize {
        self.depth as usize
    }

    pub(crate) fn size(&self) -> usize {
        self.as_str().len()
    }

    pub(crate) fn is_array(&self) -> bool {
        self.as_str().starts_with('[')
    }

    pub(crate) fn is_object(&self) -> bool {
        self.as_str().starts_with('{')
    }

    pub(crate) fn items(&self) -> Option<Vec<Self>> {
        items(self.as_str())
    }

    /// An object's members, in their order.
    pub(crate) fn members(&self) -> Option<Vec<(String, Self)>> {
        members(self.as_str())
    }

    /// As [`Json::members`], with nothing copied.
    pub(crate) fn member_texts(&self) -> Option<Vec<(String, &RawValue)>> {
        members(self.as_str())
    }

    /// The last member of this name, as most readers of JSON take it.
    pub(crate) fn member(&self, name: &str) -> Option<Self> {
        let (_, value) = self.member_texts()?.into_iter().rfind(|(held, _)| held == name)?;
        Some(Self::compact(value.to_owned()))
    }

    pub(crate) fn object<K: Serialize>(members: impl IntoIterator<Item = (K, Self)>) -> Self {
        struct Object<K>(Vec<(K, Json)>);
        impl<K: Serialize> Serialize for Object<K> {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_map(self.0.iter().map(|(name, value)| (name, value)))
            }
        }
        Self::of(&Object(members.into_iter().collect()))
    }

    /// One spelling for all texts of the same value.
    pub(crate) fn canonical(&self) -> String {
        let mut out = String::with_capacity(self.size());
        write_canonical(self.as_str(), &mut out, Self::DEEPEST_INSPECTED);
        out
    }

    /// Drops the white space from valid JSON, and measures its nesting on the way.
    fn compact(raw: Box<RawValue>) -> Self {
        let (text, bytes) = (raw.get(), raw.get().as_bytes());
        let (mut kept, mut kept_to) = (String::new(), 0);
        let (mut at, mut level, mut depth) = (0, 0, 0);
        while let Some(byte) = bytes.get(at) {
            match byte {
                b'"' => at = closing_quote(bytes, at + 1),
                b'[' | b'{' => {
                    level += 1;
                    depth = depth.max(level);
                }
                b']' | b'}' => level -= 1,
                b' ' | b'\t' | b'\r' | b'\n' => {
                    kept.push_str(&text[kept_to..at]);
                    kept_to = at + 1;
                }
                _ => {}
            }
            at += 1;
        }
        let text = match kept_to {
            0 if text == "null" => Text::Null,
            0 => Text::Raw(raw.into()),
            _ => Text::Plain((kept + &text[kept_to..]).into()),
        };
        Self { text, depth }
    }
}

fn closing_quote(bytes: &[u8], mut at: usize) -> usize {
    loop {
        at += memchr::memchr2(b'"', b'\\', &bytes[at..]).expect("valid JSON closes its strings");
        if bytes[at] == b'"' {
            return at;
        }
        at += 2;
    }
}

pub(super) fn items<'a, T: Deserialize<'a>>(text: &'a str) -> Option<Vec<T>> {
    text.starts_with('[').then(|| serde_json::from_str(text).ok())?
}

pub(super) fn members<'a, T: Deserialize<'a>>(text: &'a str) -> Option<Vec<(String, T)>> {
    let mut reader = serde_json::Deserializer::from_str(text);
    text.starts_with('{').then(|| reader.deserialize_map(Members(PhantomData)).ok())?
}

struct Members<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Members<T> {
    type Value = Vec<(String, T)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

impl Default for Json {
    /// `null`.
    fn default() -> Self {
        Self { text: Text::Null, depth: 0 }
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Json {}

impl From<serde_json::Value> for Json {
    fn from(value: serde_json::Value) -> Self {
        Self::of(&value)
    }
}

impl FromStr for Json {
    type Err = Error;

    /// Reads JSON text.
    fn from_str(text: &str) -> Result<Self> {
        from_json(text)
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let raw: &RawValue = match &self.text {
            Text::Null => RawValue::NULL,
            Text::Raw(raw) => raw,
            Text::Plain(text) => serde_json::from_str(text).map_err(ser::Error::custom)?,
        };
        raw.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::<RawValue>::deserialize(deserializer).map(Self::compact)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(text: &str) -> Json {
        text.parse().unwrap()
    }

    #[test]
    fn only_white_space_between_tokens_is_dropped() {
        let value = json("{ \"z\" : [1.50, 1E3],\r\n\t\"a\": \"x \\\" [ y\\\\\" }");
        assert_eq!(value.as_str(), r#"{"z":[1.50,1E3],"a":"x \" [ y\\"}"#);
        assert_eq!(value.depth(), 2);
    }

    #[test]
    fn spelling_does_not_change_a_value() {
        let plain = json(r#"{"a":[100,0,0.5],"b":"é"}"#);
        assert!(plain.same_value(&json(r#"{"b":"\u00e9","a":[1.0e2,-0.0,5E-1]}"#)));
    }

    #[test]
    fn near_values_stay_apart() {
        for (a, b) in [
            ("123456789012345678901234567890", "123456789012345678901234567891"),
            ("1e999", "1e998"),
            ("10", "1"),
            ("1", "\"1\""),
            ("[1,2]", "[2,1]"),
            (r#""\ud800""#, r#""\ud801""#),
        ] {
            assert!(!json(a).same_value(&json(b)), "{a} and {b}");
        }
    }

    #[test]
    fn very_deep_values_compare_without_overflowing_the_stack() {
        let deep = |core| json(&format!("{}{core}{}", "[".repeat(20_000), "]".repeat(20_000)));
        assert_eq!(deep(1).depth(), 20_000);
        assert!(!deep(1).same_value(&deep(2)));
    }
}

//! Reads a well-formed frame in one pass, by showing it to serde as the enum `{op: {fields}}`.

use std::fmt;

use serde::de::value::{BorrowedStrDeserializer, MapAccessDeserializer};
use serde::de::{DeserializeSeed, Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::message::{Command, Json, LeaseId};

pub(super) struct Flat<'a> {
    pub op: &'a str,
    pub reference: Option<Json>,
    pub lease: Option<LeaseId>,
    pub command: Command,
}

impl<'a> Flat<'a> {
    /// `None` unless the line is a valid command that starts with its `op`.
    pub fn read(line: &'a [u8]) -> Option<Self> {
        let mut reader = serde_json::Deserializer::from_str(str::from_utf8(line).ok()?);
        let flat = reader.deserialize_map(FlatVisitor).ok()?;
        reader.end().ok().map(|()| flat)
    }
}

struct FlatVisitor;

impl<'de> Visitor<'de> for FlatVisitor {
    type Value = Flat<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a frame")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Flat<'de>, A::Error> {
        let Some(("op", op)) = map.next_entry()? else { return Err(Error::missing_field("op")) };
        let mut fields = Fields { map, reference: None, lease: None, is_at_lease: false };
        let tagged = MapAccessDeserializer::new(Tagged { op, fields: &mut fields });
        let command = Command::deserialize(tagged)?;
        Ok(Flat { op, reference: fields.reference, lease: fields.lease, command })
    }
}

/// The one member `op: {fields}`.
struct Tagged<'a, 'de, A> {
    op: &'de str,
    fields: &'a mut Fields<A>,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Tagged<'_, 'de, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        seed.deserialize(BorrowedStrDeserializer::new(self.op)).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        seed.deserialize(MapAccessDeserializer::new(&mut *self.fields))
    }
}

/// The members after `op`. It keeps `ref` back, and notes `lease` on the way.
struct Fields<A> {
    map: A,
    reference: Option<Json>,
    lease: Option<LeaseId>,
    is_at_lease: bool,
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Fields<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, A::Error> {
        let mut name = self.map.next_key::<&str>()?;
        if name == Some("ref") && self.reference.is_none() {
            self.reference = Some(self.map.next_value()?);
            name = self.map.next_key()?;
        }
        self.is_at_lease = name == Some("lease");
        name.map(|name| seed.deserialize(BorrowedStrDeserializer::new(name))).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        if !self.is_at_lease {
            return self.map.next_value_seed(seed);
        }
        let lease: &RawValue = self.map.next_value()?;
        self.lease = Deserialize::deserialize(lease).map_err(Error::custom)?;
        seed.deserialize(lease).map_err(Error::custom)
    }
}

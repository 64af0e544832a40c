use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};

use super::{Credential, Error};

/// A name that many records share.
pub(crate) type Name = Arc<str>;

/// A message's place in the order of publishing. It starts at 1 and is never reused.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
pub struct Seq(pub u64);

impl Seq {
    pub(crate) const MIN: Self = Self(0);
    pub(crate) const MAX: Self = Self(u64::MAX);

    pub(crate) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for Seq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Names one delivery of one message. It never repeats, since both parts only grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId {
    pub(crate) seq: Seq,
    pub(crate) delivery: u32,
}

impl LeaseId {
    /// The message that was delivered.
    pub fn seq(self) -> Seq {
        self.seq
    }
}

impl fmt::Display for LeaseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.seq, self.delivery)
    }
}

impl FromStr for LeaseId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parts = text.split_once('-');
        parts
            .and_then(|(seq, n)| {
                Some(Self { seq: Seq(seq.parse().ok()?), delivery: n.parse().ok()? })
            })
            .ok_or_else(|| Error::Invalid(format!("{text:?} is not a lease that the bus gave out")))
    }
}

impl Serialize for LeaseId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for LeaseId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Text;
        impl de::Visitor<'_> for Text {
            type Value = LeaseId;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<LeaseId, E> {
                text.parse().map_err(E::custom)
            }
        }
        deserializer.deserialize_str(Text)
    }
}

/// A user's string, such as an id, as 128 bits of its SHA-256.
///
/// The broker and the index hold only these: they are small and of one size, and erasing a
/// message's content leaves nothing readable behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Key(pub [u8; 16]);

impl Key {
    pub const MIN: Self = Self([0; 16]);

    pub fn of(parts: &[&str]) -> Self {
        Self::of_bytes(parts, &[])
    }

    pub fn of_bytes(parts: &[&str], rest: &[u8]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update(part.as_bytes());
            // No UTF-8 holds this byte, so ("ab", "c") differs from ("a", "bc").
            hasher.update([0xff]);
        }
        hasher.update(rest);
        Self(hasher.finalize()[..16].try_into().expect("SHA-256 gives 32 bytes"))
    }

    pub fn halves(self) -> (u64, u64) {
        let whole = u128::from_be_bytes(self.0);
        ((whole >> 64) as u64, whole as u64)
    }

    /// A shorter form, for sets whose readers check what they find.
    pub fn group(self) -> u64 {
        self.halves().0
    }

    pub fn to_hex(self) -> String {
        format!("{:032x}", u128::from_be_bytes(self.0))
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        u128::from_str_radix(text, 16).ok().map(|whole| Self(whole.to_be_bytes()))
    }

    /// The key as a message id, for messages whose id must come out the same every time.
    pub fn to_id(self) -> String {
        uuid::Uuid::new_v8(self.0).to_string()
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.halves().0);
    }
}

/// One connection of one agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SessionId(pub u64);

/// Who gives a command.
#[derive(Clone, Debug)]
// The engine reads it while callers count references to it, so the two get different cache lines.
#[repr(align(128))]
pub(crate) struct Caller {
    pub namespace: Name,
    pub agent: Option<Name>,
    pub is_admin: bool,
    pub session: Option<SessionId>,
    /// `None` for one in the process that holds the bus.
    pub token: Option<Credential>,
}

impl Caller {
    pub fn admin() -> Self {
        Self::admin_of("default".into())
    }

    pub fn admin_of(namespace: Name) -> Self {
        Self { namespace, agent: None, is_admin: true, session: None, token: None }
    }

    pub fn require_admin(&self) -> Result<(), Error> {
        if self.is_admin {
            Ok(())
        } else {
            Err(Error::Forbidden("only an admin may do this".into()))
        }
    }

    /// The key of one of this namespace's ids, traces, order keys or conversations.
    pub fn key(&self, name: &str) -> Key {
        Key::of(&[&self.namespace, name])
    }
}

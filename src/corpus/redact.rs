//! Keeps credentials out of corpora, which people commit.

use std::sync::{Arc, LazyLock};

use regex::{Captures, Match, Regex};

use super::{ContextLine, Line};
use crate::message::{ContextChange, Error, Json, Key, Message, Result};

/// Each alternative's one group is the secret. They match in JSON text, and none can take in a
/// string's end or half of an escape, so what is left is still JSON.
static CREDENTIALS: LazyLock<Regex> = LazyLock::new(|| {
    let start = r"(?:(?-u:\b)|\\[nrt])";
    let known_forms = [
        r"sk-[A-Za-z0-9_-]{20,}",
        r"tpb_[0-9a-f]{64}",
        r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}",
        r"(?:AKIA|ASIA)[A-Z0-9]{16}",
        r"AIza[A-Za-z0-9_-]{35}",
        r"gh[pousr]_[A-Za-z0-9]{30,}",
        r"github_pat_[A-Za-z0-9_]{30,}",
        r"(?:hf|gsk)_[A-Za-z0-9]{30,}",
        r"xox[abprs]-[A-Za-z0-9-]{10,}",
        r"eyJ[A-Za-z0-9_-]{8,}\.eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}",
    ];
    let secret_names = r"(?i-u:api[_-]?key|(?:access|refresh|auth|api|session)[_-]?token|secret(?:[_-]?(?:access[_-]?)?key)?|private[_-]?key|passw(?:or)?d)";
    // Any character of a string but a quote, and one of a word that stands in no quotes.
    let (inner, bare) = (r#"(?:[^"\\]|\\+[^"\\])"#, r#"[^"'\\&\s]"#);
    let alternatives = [
        format!("{start}({})", known_forms.join("|")),
        format!(r"{start}Bearer ([A-Za-z0-9._~+/=-]{{16,}})"),
        format!(
            r#"(?i-u:authorization)(?:\\*"|')?:\s?(?:\\*"|')?(?:Basic|Bearer|Token) ({bare}+)"#
        ),
        format!(r#"(?:{secret_names}|"(?i-u:cookie|set-cookie))":\s?"((?:[^"\\]|\\.)+)"#),
        format!(r#"{secret_names}(?:\\+")?\s?[:=]\s?\\+"({inner}+)"#),
        format!(r#"{secret_names}'?\s?[:=]\s?'([^"'\\]+)'"#),
        format!(r"{secret_names}=({bare}{{8,}})"),
        // Prose has colons too, so here a secret needs a digit.
        format!(r"{secret_names} ?[:=] ?({bare}{{3,}}[0-9]{bare}*|{bare}*[0-9]{bare}{{3,}})"),
        r#""token\\*":\s?\\*"([A-Za-z0-9._~+/=-]{20,})"#.to_owned(),
        format!("(-----BEGIN [A-Z ]*PRIVATE KEY-----{inner}*?-----END [A-Z ]*PRIVATE KEY-----)"),
        r#"://[^"\\/:@\s]*:([^"\\/@\s]+)@"#.to_owned(),
    ];
    Regex::new(&alternatives.join("|")).expect("the patterns are valid")
});

const PLACEHOLDER: &str = "<redacted:";
/// Starts the placeholder for what a user's own pattern matched.
pub(crate) const MASK: &str = "<masked:";

/// A placeholder of either kind.
static PLACED: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("<(?:masked|redacted):[0-9a-f]+>").expect("the pattern is valid"));
/// A string in JSON text.
static STRING: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*""#).expect("the pattern is valid"));

/// It is short, so that it tells secrets apart without giving one away to a search.
fn placeholder(start: &str, secret: &str) -> String {
    format!("{start}{:04x}>", Key::of(&[secret]).group() >> 48)
}

/// A match, with the secret within it replaced.
fn with_placeholder(start: &str, whole: Match, secret: Match) -> String {
    let (before, rest) = whole.as_str().split_at(secret.start() - whole.start());
    [before, &placeholder(start, secret.as_str()), &rest[secret.len()..]].concat()
}

/// Whether `recorded` is `actual` with some of it masked, by patterns that need not be known.
pub(crate) fn is_masked_form(recorded: &str, actual: &str) -> bool {
    let Some((before, rest)) = recorded.split_once(MASK) else { return recorded == actual };
    let (Some(actual), Some((digest, after))) = (actual.strip_prefix(before), rest.split_once('>'))
    else {
        return false;
    };
    let mask = format!("{MASK}{digest}>");
    let next = after.split(MASK).next().unwrap_or_default();
    let mut secrets = actual
        .char_indices()
        .map(|(at, letter)| actual.split_at(at + letter.len_utf8()))
        .take(1024);
    secrets.any(|(secret, rest)| {
        rest.starts_with(next)
            && (secret == mask || placeholder(MASK, secret) == mask)
            && is_masked_form(after, rest)
    })
}

/// Replaces each credential with a placeholder that depends on the credential alone. So equal
/// secrets stay equal, and an agent that sends the real one still matches its recording.
#[derive(Clone, Default)]
pub(crate) struct Redactor {
    own: Arc<[Regex]>,
    replaced: u64,
}

impl Redactor {
    pub fn with(patterns: &[String]) -> Result<Self> {
        // The pattern may be the secret itself, so the error does not quote it.
        let compiled = |(place, pattern): (usize, &String)| match Regex::new(pattern) {
            Ok(regex) if !regex.is_match("") => Ok(regex),
            _ => Err(Error::Invalid(format!(
                "redact: pattern {} is no regular expression, or matches empty text",
                place + 1
            ))),
        };
        Ok(Self {
            own: patterns.iter().enumerate().map(compiled).collect::<Result<_>>()?,
            replaced: 0,
        })
    }

    pub fn redact(&mut self, json: &Json) -> Json {
        let masked = self.mask(json);
        self.redact_credentials(&masked)
    }

    /// The user's patterns see only what users wrote, since they could match anything, a date included.
    pub fn mask_line(&mut self, line: &mut Line) {
        match line {
            _ if self.own.is_empty() => {}
            Line::Context(ContextLine {
                conversation_id,
                change: ContextChange::State(json) | ContextChange::Append(json),
                ..
            }) => {
                self.mask_id(conversation_id);
                *json = self.mask(json);
            }
            Line::Artifact(part) => {
                self.mask_id(&mut part.artifact.reference);
                if let Ok(text) = str::from_utf8(&part.data.0) {
                    part.data.0 = self.mask_text(text).into();
                }
            }
            Line::Message(exchange) => {
                let Message {
                    id,
                    parent_id,
                    trace_id,
                    order_key,
                    source,
                    scope_id,
                    after,
                    context_ref,
                    attachments,
                    outcomes,
                    tags,
                    meta,
                    payload,
                    ..
                } = &mut exchange.message;
                let conversation =
                    context_ref.iter_mut().map(|context| &mut context.conversation_id);
                let ids = [parent_id, trace_id, order_key, source, scope_id]
                    .into_iter()
                    .flatten()
                    .chain([id])
                    .chain(after)
                    .chain(conversation);
                ids.chain(attachments.iter_mut().map(|it| &mut it.reference))
                    .for_each(|id| self.mask_id(id));
                let (mut values, mut faults) = (
                    vec![meta.as_mut(), Some(payload), exchange.result.as_mut()],
                    vec![exchange.error.as_mut()],
                );
                for outcome in outcomes {
                    self.mask_id(&mut outcome.id);
                    values.push(outcome.result.as_mut());
                    faults.push(outcome.error.as_mut());
                }
                values.into_iter().flatten().for_each(|json| *json = self.mask(json));
                let errors = faults.into_iter().flatten().map(|fault| &mut fault.message);
                errors.chain(tags.values_mut()).for_each(|text| *text = self.mask_text(text));
            }
        }
    }

    /// Ids must stay apart, which the short placeholders alone would not ensure.
    fn mask_id(&mut self, id: &mut String) {
        let masked = self.mask_text(id);
        if masked != *id {
            *id = format!("{masked}-{:012x}", Key::of(&[id]).group() << 16 >> 16);
        }
    }

    fn mask(&mut self, json: &Json) -> Json {
        if self.own.is_empty() {
            return json.clone();
        }
        Json::from_stored(&STRING.replace_all(json.as_str(), |string: &Captures| {
            let text: Option<String> = serde_json::from_str(&string[0]).ok();
            let masked =
                text.and_then(|text| Some(self.mask_text(&text)).filter(|masked| *masked != text));
            masked.map_or_else(|| string[0].to_owned(), |masked| Json::of(&masked).to_string())
        }))
    }

    fn mask_text(&mut self, text: &str) -> String {
        self.own.iter().fold(text.to_owned(), |text, pattern| {
            let replace = |found: &Captures| {
                let whole = found.get_match();
                let secret = found.get(1).unwrap_or(whole);
                // A pattern such as `\d+` would otherwise eat into the placeholders.
                if PLACED
                    .find_iter(&text)
                    .any(|placed| placed.start() < secret.end() && secret.start() < placed.end())
                {
                    return whole.as_str().to_owned();
                }
                self.replaced += 1;
                with_placeholder(MASK, whole, secret)
            };
            pattern.replace_all(&text, replace).into_owned()
        })
    }

    pub fn redact_credentials(&mut self, json: &Json) -> Json {
        let redacted = CREDENTIALS.replace_all(json.as_str(), |found: &Captures| {
            let (whole, secret) = (
                found.get_match(),
                found.iter().skip(1).flatten().next().expect("each has a group"),
            );
            if [PLACEHOLDER, MASK].iter().any(|start| secret.as_str().contains(start)) {
                return whole.as_str().to_owned();
            }
            self.replaced += 1;
            with_placeholder(PLACEHOLDER, whole, secret)
        });
        match redacted {
            std::borrow::Cow::Borrowed(_) => json.clone(),
            std::borrow::Cow::Owned(text) => Json::from_stored(&text),
        }
    }

    /// Whether it has patterns of the user's own.
    pub fn masks(&self) -> bool {
        !self.own.is_empty()
    }

    pub fn replaced(&self) -> u64 {
        self.replaced
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn credentials_are_replaced_wherever_they_stand_and_only_once() {
        let key = format!("sk-{}", "a1".repeat(16));
        let original = Json::from(json!({
            "text": format!("use\n{key} today"),
            "api_key": key,
            "inner": r#"{"password": "hunter two"}"#,
            "headers": {"Authorization": "Basic dXNlcjpwYXNz"},
            "url": "postgres://app:s3cr3tpw@db/x?access_token=abcdefgh12&page=2",
        }));
        let mut redactor = Redactor::default();
        let redacted = redactor.redact(&original);
        for secret in [key.as_str(), "hunter", "dXNlcjpwYXNz", "s3cr3tpw", "abcdefgh12"] {
            assert!(!redacted.as_str().contains(secret), "{secret} in {redacted}");
        }
        let value: serde_json::Value = redacted.parse().unwrap();
        assert_eq!(value["text"], format!("use\n{} today", value["api_key"].as_str().unwrap()));
        assert_eq!(redactor.redact(&redacted), redacted);
        assert_eq!(redactor.replaced(), 6);
    }

    #[test]
    fn credentials_are_found_as_programs_and_people_write_them() {
        let twice = json!(json!({"password": "LEAK é LEAK"}).to_string()).to_string();
        let texts = [
            "{'api_key': 'LEAK'}",
            "export OPENAI_API_KEY=\"LEAK\"",
            "password: LEAK1",
            "aws_secret_access_key = LEAK/1",
            "X-Api-Key: LEAK1\nAuthorization: Basic LEAK",
            "-----BEGIN RSA PRIVATE KEY-----\nLEAK\n-----END RSA PRIVATE KEY-----",
            &twice,
        ];
        let fields = json!({"password": "a\"LEAK\u{1}LEAK\\", "Cookie": "id=LEAK", "aws_session_token": "LEAK", "token": "LEAK".repeat(5)});
        let redacted = Redactor::default().redact(&json!([texts, fields]).into());
        assert!(!redacted.as_str().contains("LEAK"), "{redacted}");
        assert_eq!(
            redacted.parse::<serde_json::Value>().unwrap()[0].as_array().unwrap().len(),
            texts.len()
        );
        assert_eq!(Redactor::default().redact(&redacted), redacted);
    }

    #[test]
    fn ordinary_text_is_left_alone() {
        let plain = Json::from(
            json!({"task-identifier-for-the-long-run": "risk-assessment-of-the-new-harbour", "max_tokens": 5, "token": "the", "form": "Password: required"}),
        );
        assert_eq!(Redactor::default().redact(&plain), plain);
    }
}

//! Keeps credentials out of corpora, which people commit.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::message::{Json, Key};

/// Each alternative's one group is the secret. They match in JSON text, and none can take in a
/// quote or a backslash, so what is left is still JSON.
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
    let secret_names = r"(?i-u:api[_-]?key|(?:access|refresh|auth|api)[_-]?token|secret(?:[_-]?(?:access[_-]?)?key)?|password)";
    let alternatives = [
        format!("{start}({})", known_forms.join("|")),
        format!(r"{start}Bearer ([A-Za-z0-9._~+/=-]{{16,}})"),
        r#"(?i-u:authorization)\\?":\s?\\?"(?:Basic|Bearer|Token) ([^"\\]+)"#.to_owned(),
        format!(r#"{secret_names}\\?":\s?\\?"([^"\\]+)"#),
        format!(r#"{secret_names}=([^"\\&\s]{{8,}})"#),
        r#"://[^"\\/:@\s]*:([^"\\/@\s]+)@"#.to_owned(),
    ];
    Regex::new(&alternatives.join("|")).expect("the patterns are valid")
});

const PLACEHOLDER: &str = "<redacted:";

/// Replaces each credential with a placeholder that depends on the credential alone. So equal
/// secrets stay equal, and an agent that sends the real one still matches its recording.
#[derive(Default)]
pub(crate) struct Redactor {
    replaced: u64,
}

impl Redactor {
    pub fn redact(&mut self, json: &Json) -> Json {
        let redacted = CREDENTIALS.replace_all(json.as_str(), |found: &Captures| {
            let (whole, secret) = (
                found.get_match(),
                found.iter().skip(1).flatten().next().expect("each has a group"),
            );
            if secret.as_str().contains(PLACEHOLDER) {
                return whole.as_str().to_owned();
            }
            self.replaced += 1;
            let text = json.as_str();
            // Short, so that it tells secrets apart without confirming a guess at one.
            let digest = Key::of(&[secret.as_str()]).halves().0 >> 48;
            format!(
                "{}{PLACEHOLDER}{digest:04x}>{}",
                &text[whole.start()..secret.start()],
                &text[secret.end()..whole.end()]
            )
        });
        match redacted {
            std::borrow::Cow::Borrowed(_) => json.clone(),
            std::borrow::Cow::Owned(text) => Json::from_stored(&text),
        }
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
    fn ordinary_text_is_left_alone() {
        let plain = Json::from(
            json!({"task-identifier-for-the-long-run": "risk-assessment-of-the-new-harbour", "max_tokens": 5}),
        );
        assert_eq!(Redactor::default().redact(&plain), plain);
    }
}

//! Links that sign in to the panel. One may end up in a log, so it works once, and not for long.

use jiff::{SignedDuration, Timestamp};

use crate::bus::{Bus, expect_reply};
use crate::message::{Command, Error, Grant, Key, Result, Token};

const LIFE: SignedDuration = SignedDuration::from_hours(1);

fn admin(note: &str) -> Grant {
    Grant { note: Some(note.into()), ..Grant::admin() }
}

/// A link is kept as a token, under a hash that no bearer's secret has.
fn hash(code: &str) -> String {
    Key::of(&["link", code]).to_hex()
}

fn has_expired(link: &Token) -> bool {
    Timestamp::now().duration_since(link.created_at) > LIFE
}

impl Bus {
    /// A link to the panel of this bus, served at `url`, that signs in as an admin: once, within an hour.
    pub async fn panel_link(&self, url: &str) -> Result<String> {
        let (code, grant) = (Token::secret()?, admin("sign-in link"));
        for old in
            self.tokens().await?.iter().filter(|token| token.grant == grant && has_expired(token))
        {
            self.revoke_token(&old.id).await?;
        }
        self.call(Command::AddToken { hash: hash(&code), grant }).await?;
        Ok(format!("{}/#sign-in/{code}", url.trim_end_matches('/')))
    }

    /// Trades a link's code for a token.
    pub(super) async fn sign_in(&self, code: &str) -> Result<Token> {
        let link =
            expect_reply!(self.call(Command::Authenticate { hash: hash(code) }).await, Token)?;
        // Of two who come at once, one finds it gone.
        match self.revoke_token(&link.id).await {
            Ok(()) if !has_expired(&link) => {
                self.namespace(&link.namespace)?.create_token(admin("panel")).await
            }
            Ok(()) | Err(Error::NotFound(_)) => Err(Error::Unauthorized),
            Err(error) => Err(error),
        }
    }
}

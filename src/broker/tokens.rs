//! Access tokens. Each command checks its caller's, so a revocation holds at once on every route.

use super::{Broker, Effect, Turn};
use crate::message::{Caller, Error, Grant, Json, Key, Registration, Result, Token};
use crate::stored::{Fact, FactKey};

impl Broker {
    fn token(&self, hash: Key) -> Option<Token> {
        match self.ledger.fact(&FactKey::Token(hash)) {
            Some(Fact::Token(_, token)) => serde_json::from_str(token).ok(),
            _ => None,
        }
    }

    pub(super) fn require_valid_token(&self, caller: &Caller) -> Result<()> {
        let is_valid = caller
            .token
            .as_ref()
            .is_none_or(|token| self.ledger.fact(&FactKey::Token(token.hash)).is_some());
        if is_valid { Ok(()) } else { Err(Error::Unauthorized) }
    }

    pub(super) fn authenticate(&self, caller: &Caller, hash: &str) -> Result<Token> {
        let hash = Key::from_hex(hash).ok_or(Error::Unauthorized)?;
        if caller.token.as_ref().is_none_or(|own| own.hash != hash) {
            caller.require_admin()?;
        }
        self.token(hash).ok_or(Error::Unauthorized)
    }

    pub(super) fn add_token(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        hash: &str,
        mut grant: Grant,
    ) -> Result<Token> {
        caller.require_admin()?;
        let hash = Key::from_hex(hash)
            .ok_or_else(|| Error::Invalid("hash: expected 32 hexadecimal digits".into()))?;
        grant
            .agent_id
            .iter()
            .chain(&grant.note)
            .try_for_each(|text| self.settings.check_name("agent_id or note", text))?;
        self.settings.check_names("capabilities", &grant.capabilities)?;
        self.settings.check_names("roles", &grant.roles)?;
        grant
            .capabilities
            .iter_mut()
            .try_for_each(|name| self.settings.resolve_capability("capabilities", name))?;
        if grant.agent_id.is_none() && !(grant.capabilities.is_empty() && grant.roles.is_empty()) {
            return Err(Error::Invalid(
                "agent_id: a token with capabilities or roles needs one, or it would be an admin's"
                    .into(),
            ));
        }
        let (id, namespace) = (hash.to_hex()[..16].into(), caller.namespace.to_string());
        let token = self.token(hash).unwrap_or(Token {
            id,
            namespace,
            grant,
            created_at: turn.now.wall(),
            secret: None,
        });
        self.note(turn, Fact::Token(hash, Json::of(&token).to_string()));
        Ok(token)
    }

    /// Those of every namespace.
    pub(super) fn tokens(&self, caller: &Caller) -> Result<Vec<(Key, Token)>> {
        caller.require_admin()?;
        let hashes = self
            .ledger
            .facts_from(FactKey::Token(Key::MIN))
            .map_while(|fact| if let Fact::Token(hash, _) = fact { Some(*hash) } else { None });
        let mut tokens: Vec<(Key, Token)> =
            hashes.filter_map(|hash| Some((hash, self.token(hash)?))).collect();
        tokens.sort_by_key(|(_, token)| token.created_at);
        Ok(tokens)
    }

    /// Its agents go offline, and what they hold goes to others.
    pub(super) fn revoke_token(
        &mut self,
        turn: &mut Turn,
        caller: &Caller,
        id: &str,
    ) -> Result<()> {
        let found = self.tokens(caller)?.into_iter().find(|(_, token)| token.id == id);
        let (hash, _) = found.ok_or_else(|| Error::NotFound(format!("token {id:?}")))?;
        self.retract(turn, FactKey::Token(hash));
        for agent in
            self.agents.ids().filter(|id| self.agents[*id].token == Some(hash)).collect::<Vec<_>>()
        {
            self.dismiss(turn, agent);
        }
        turn.effects.push(Effect::Revoked);
        Ok(())
    }

    pub(super) fn check_claims(&self, caller: &Caller, registration: &Registration) -> Result<()> {
        let Some(grant) = caller
            .token
            .as_ref()
            .map(|token| &token.grant)
            .filter(|grant| grant.agent_id.is_some())
        else {
            return Ok(());
        };
        let capability =
            registration.capabilities.iter().find(|name| !grant.capabilities.contains(name));
        match capability.or(registration.roles.iter().find(|name| !grant.roles.contains(name))) {
            Some(name) => {
                Err(Error::Forbidden(format!("this token does not let its agent claim {name:?}")))
            }
            None => Ok(()),
        }
    }
}

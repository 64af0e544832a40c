//! `token`.

use anyhow::Result;
use clap::Subcommand;
use tapebus::{Grant, json};

use crate::cli::options::Global;

#[derive(Subcommand)]
pub enum Token {
    /// Make a token, and print it. It cannot be shown again
    Create {
        /// The agent that it acts as
        #[arg(long, value_name = "NAME", required_unless_present = "admin")]
        agent: Option<String>,
        /// A capability that the agent may claim; may be repeated
        #[arg(long, value_name = "NAME")]
        capability: Vec<String>,
        /// A role that it may claim; may be repeated
        #[arg(long, value_name = "NAME")]
        role: Vec<String>,
        /// An admin's token instead, for the whole bus
        #[arg(long, conflicts_with_all = ["agent", "capability", "role"])]
        admin: bool,
        /// What it is for
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// Show the tokens, without their secrets
    List,
    /// Revoke a token, and end its sessions
    Revoke {
        /// Its id, as `token list` shows it
        id: String,
    },
}

impl Token {
    pub async fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Create { agent, capability, role, note, .. } => {
                let mut grant = Grant::admin();
                (grant.agent_id, grant.capabilities, grant.roles, grant.note) =
                    (agent, capability, role, note);
                let token = global.open_or_create().await?.create_token(grant).await?;
                global.print(&token, |token| token.secret.iter().cloned().collect())?;
            }
            Self::List => global
                .open()
                .await?
                .tokens()
                .await?
                .iter()
                .try_for_each(|token| global.print(token, describe))?,
            Self::Revoke { id } => {
                global.open().await?.revoke_token(&id).await?;
                global.print(&json!({"revoked": id}), |_| vec![format!("revoked {id}")])?;
            }
        }
        Ok(())
    }
}

fn describe(token: &tapebus::Token) -> Vec<String> {
    let Grant { agent_id, capabilities, roles, note, .. } = &token.grant;
    let holder = agent_id
        .as_ref()
        .map_or("admin".into(), |agent| format!("agent {agent} in {}", token.namespace));
    let words =
        [&token.id, &holder, &[&capabilities[..], roles].concat().join(", ")].map(String::clone);
    vec![
        words
            .into_iter()
            .chain(note.clone())
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join("  "),
    ]
}

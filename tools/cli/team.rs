//! `agents`, `scope`, `say`, and the commands that control agents.

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use tapebus::{AgentProfile, Control, Json, Target, json};

use crate::cli::options::Global;
use crate::cli::output::counted;

#[derive(Args)]
pub struct Agents {
    /// Only those with this capability or role
    #[arg(long, value_name = "NAME")]
    offering: Option<String>,
}

impl Agents {
    pub async fn run(self, global: &Global) -> Result<()> {
        let agents = global.open().await?.agents(self.offering.as_deref()).await?;
        Ok(agents.iter().try_for_each(|agent| global.print(agent, describe_agent))?)
    }
}

fn describe_agent(AgentProfile { registration, lifecycle, .. }: &AgentProfile) -> Vec<String> {
    let labels: Vec<String> =
        registration.labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let lists = [
        ("can", &registration.capabilities),
        ("roles", &registration.roles),
        ("subscribes", &registration.subscriptions),
        ("labels", &labels),
    ];
    let offers = lists
        .into_iter()
        .filter(|(_, list)| !list.is_empty())
        .map(|(name, list)| format!("  {name}: {}", list.join(", ")));
    vec![format!("{}  {lifecycle}{}", registration.agent_id, offers.collect::<String>())]
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Subject {
    /// An agent
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// All work for a capability
    #[arg(long, value_name = "NAME")]
    capability: Option<String>,
    /// All work for a role
    #[arg(long, value_name = "NAME")]
    role: Option<String>,
    /// All work in a scope and those within it
    #[arg(long, value_name = "ID")]
    scope: Option<String>,
}

impl Subject {
    pub async fn control(self, global: &Global, action: Control) -> Result<()> {
        let targets = [
            self.agent.map(Target::agent),
            self.capability.map(Target::capability),
            self.role.map(Target::role),
            self.scope.map(Target::scope),
        ];
        let (target, bus) = (
            targets.into_iter().flatten().next().context("name what to act on")?,
            global.open().await?,
        );
        bus.control(action, target.clone()).await?;
        Ok(global.print(&json!({"action": action, "target": target}), |done| {
            vec![format!("{}: {target}", done["action"].as_str().unwrap_or_default())]
        })?)
    }
}

#[derive(Args)]
pub struct Say {
    /// The scope's id
    scope: String,
    /// What to tell every member
    text: String,
}

impl Say {
    pub async fn run(self, global: &Global) -> Result<()> {
        Ok(global.print(
            &global.open().await?.say(&self.scope, &self.text).await?,
            crate::cli::publish::describe,
        )?)
    }
}

#[derive(Subcommand)]
pub enum Scope {
    /// Open a scope
    Open {
        /// Its id
        id: String,
        /// The scope to nest it in
        #[arg(long, value_name = "ID")]
        parent: Option<String>,
        /// The agent that hears of waits that time out
        #[arg(long, value_name = "AGENT")]
        owner: Option<String>,
        /// A member; may be repeated
        #[arg(long, value_name = "AGENT")]
        member: Vec<String>,
        /// The most messages that one agent gets from one other
        #[arg(long, value_name = "N")]
        max_round_trips: Option<u32>,
        /// The result of each message past that cap
        #[arg(long, value_name = "JSON", requires = "max_round_trips", value_parser = str::parse::<Json>)]
        default_answer: Option<Json>,
    },
    /// Add an agent to a scope
    Join(Membership),
    /// Take an agent out of a scope
    Leave(Membership),
    /// Close a scope and those within it, and cancel what is left in them
    Close {
        /// Its id
        id: String,
    },
    /// Show the open scopes
    List,
}

#[derive(Args)]
pub struct Membership {
    /// The scope's id
    id: String,
    /// The agent's name
    agent: String,
}

impl Scope {
    pub async fn run(self, global: &Global) -> Result<()> {
        let bus = if let Self::Open { .. } = self {
            global.open_or_create().await?
        } else {
            global.open().await?
        };
        let only = match self {
            Self::Open { id, parent, owner, member, max_round_trips, default_answer } => {
                let mut scope = tapebus::Scope::new(&id);
                (scope.parent_id, scope.owner, scope.members) = (parent, owner, member);
                (scope.max_round_trips, scope.default_answer) = (max_round_trips, default_answer);
                bus.open_scope(scope).await.map(|()| Some(id))?
            }
            Self::Join(Membership { id, agent }) => {
                bus.join_scope(&id, Some(&agent)).await.map(|()| Some(id))?
            }
            Self::Leave(Membership { id, agent }) => {
                bus.leave_scope(&id, Some(&agent)).await.map(|()| Some(id))?
            }
            Self::Close { id } => {
                let count = bus.close_scope(&id).await?;
                return Ok(global.print(&json!({"cancelled": count}), |_| {
                    vec![format!("closed {id}, and cancelled {}", counted(count, "message"))]
                })?);
            }
            Self::List => None,
        };
        let scopes = bus.scopes().await?;
        let mut shown =
            scopes.iter().filter(|scope| only.as_ref().is_none_or(|id| *id == scope.scope_id));
        Ok(shown.try_for_each(|scope| global.print(scope, describe_scope))?)
    }
}

fn describe_scope(scope: &tapebus::Scope) -> Vec<String> {
    let about = [("in", &scope.parent_id), ("owner", &scope.owner)].map(|(name, value)| {
        value.as_ref().map_or(String::new(), |value| format!("  {name}: {value}"))
    });
    vec![format!("{}{}  members: {}", scope.scope_id, about.concat(), scope.members.join(", "))]
}

//! Discovery, scopes and control.

use super::{Bus, expect_reply};
use crate::message::{
    AgentProfile, Command, Control, Json, Message, Page, Receipt, Result, Scope, Seq, Target, kind,
};

impl Bus {
    /// An admin's handle on another namespace. Nothing crosses between namespaces without a bridge.
    pub fn namespace(&self, namespace: &str) -> Result<Self> {
        self.settings.check_name("namespace", namespace)?;
        Ok(Self { transport: self.transport.in_namespace(namespace)?, ..self.clone() })
    }

    /// The agents of this namespace, or those that offer one capability or role.
    pub async fn agents(&self, offering: Option<&str>) -> Result<Vec<AgentProfile>> {
        expect_reply!(
            self.call(Command::Agents { offering: offering.map(Into::into) }).await,
            Agents
        )
    }

    /// Opens a scope. Opening the same one again succeeds.
    pub async fn open_scope(&self, scope: Scope) -> Result<()> {
        expect_reply!(self.call(Command::OpenScope(Box::new(scope))).await, Done)
    }

    /// Adds an agent to a scope, or this agent with `None`. An owner or admin adds anyone, and a
    /// member of the scope around it may add itself.
    pub async fn join_scope(&self, scope_id: &str, agent_id: Option<&str>) -> Result<()> {
        expect_reply!(
            self.call(Command::JoinScope {
                scope_id: scope_id.into(),
                agent_id: agent_id.map(Into::into)
            })
            .await,
            Done
        )
    }

    /// Takes an agent out of a scope, or this agent with `None`.
    pub async fn leave_scope(&self, scope_id: &str, agent_id: Option<&str>) -> Result<()> {
        expect_reply!(
            self.call(Command::LeaveScope {
                scope_id: scope_id.into(),
                agent_id: agent_id.map(Into::into)
            })
            .await,
            Done
        )
    }

    /// Closes a scope and those within it, cancels what is left in them, and frees their members,
    /// holds and artifact names. Returns how many messages it cancelled in the scope itself.
    pub async fn close_scope(&self, scope_id: &str) -> Result<u64> {
        expect_reply!(self.call(Command::CloseScope { scope_id: scope_id.into() }).await, Number)
    }

    /// The open scopes that this agent is in, or for an admin all.
    pub async fn scopes(&self) -> Result<Vec<Scope>> {
        expect_reply!(self.call(Command::Scopes {}).await, Scopes)
    }

    /// A page of what has been sent in an open scope, for its members. Start from `Seq(0)`.
    pub async fn scope_messages(&self, scope_id: &str, after: Seq) -> Result<Page> {
        expect_reply!(
            self.call(Command::ScopeMessages { scope_id: scope_id.into(), after }).await,
            Page
        )
    }

    /// Lets only agents with one of these capabilities or roles read and write a conversation. An
    /// agent may do this to one that is still empty. An empty list lifts it.
    pub async fn restrict_context(
        &self,
        conversation_id: &str,
        access_scope: Vec<String>,
    ) -> Result<()> {
        expect_reply!(
            self.call(Command::RestrictContext {
                conversation_id: conversation_id.into(),
                access_scope
            })
            .await,
            Done
        )
    }

    /// Pauses, resumes, steps, drains or terminates an agent, a capability, a role or a scope. It is
    /// for admins, and overtakes all that is queued.
    pub async fn control(&self, action: Control, target: Target) -> Result<()> {
        expect_reply!(self.call(Command::Control { action, target }).await, Done)
    }

    /// Puts a human's message into a scope, for every member and ahead of other work.
    pub async fn say(&self, scope_id: &str, text: &str) -> Result<Receipt> {
        let mut message =
            Message::new(Target::scope(scope_id), Json::object([("text", Json::of(&text))]))
                .with_kind(kind::EVENT_NOTIFY);
        (message.source, message.priority) = (Some("human".into()), Some(9));
        self.publish(message).await
    }
}

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::mpsc;

use crate::broker::Push;
#[cfg(feature = "client")]
use crate::client::Client;
use crate::engine::{Link, PendingReply};
use crate::message::{Caller, Command, Error, Json, Registration, Reply, Result};
use crate::upkeep;

/// What a handle's commands travel over. This is the one place where embedded and remote differ.
#[derive(Clone)]
pub(super) enum Transport {
    Embedded(Embedded),
    #[cfg(feature = "client")]
    Remote(Arc<Client>),
}

#[derive(Clone)]
pub(crate) struct Embedded {
    pub link: Arc<Link>,
    pub caller: Arc<Caller>,
    pub directory: Arc<PathBuf>,
}

impl Transport {
    /// Waits until a command that is not urgent can be sent.
    pub async fn reserve(&self) {
        match self {
            Self::Embedded(embedded) => embedded.link.reserve().await,
            #[cfg(feature = "client")]
            Self::Remote(client) => client.reserve().await,
        }
    }

    pub fn send(&self, command: Command) -> PendingReply {
        match self {
            Self::Embedded(embedded)
                if matches!(command, Command::Verify {} | Command::Backup { .. }) =>
            {
                embedded.clone().read_directory(command)
            }
            Self::Embedded(Embedded { link, caller, .. }) => link.send(caller.clone(), command),
            #[cfg(feature = "client")]
            Self::Remote(client) => client.send(command),
        }
    }

    pub fn tell(&self, command: Command) {
        match self {
            Self::Embedded(Embedded { link, caller, .. }) => link.tell(caller.clone(), command),
            #[cfg(feature = "client")]
            Self::Remote(client) => client.tell(command),
        }
    }

    pub fn session_agent(&self) -> Option<&str> {
        match self {
            Self::Embedded(_) => None,
            #[cfg(feature = "client")]
            Self::Remote(client) => client.session_agent(),
        }
    }

    /// A transport for an agent, and where its deliveries come. The agent has yet to register.
    pub async fn for_agent(
        &self,
        registration: &Registration,
    ) -> Result<(Self, mpsc::UnboundedReceiver<Push>)> {
        match self {
            Self::Embedded(embedded) => {
                let (mailbox, pushes) = mpsc::unbounded_channel();
                let caller = Caller {
                    agent: embedded
                        .caller
                        .agent
                        .clone()
                        .filter(|_| !embedded.caller.is_admin)
                        .or_else(|| Some(registration.agent_id.as_str().into())),
                    is_admin: embedded.caller.is_admin && registration.is_admin,
                    session: Some(embedded.link.attach(mailbox)),
                    ..Caller::clone(&embedded.caller)
                };
                Ok((Self::Embedded(embedded.acting_as(caller)), pushes))
            }
            #[cfg(feature = "client")]
            Self::Remote(client) => {
                client.for_agent().await.map(|(client, pushes)| (Self::Remote(client), pushes))
            }
        }
    }

    pub fn in_namespace(&self, namespace: &str) -> Result<Self> {
        match self {
            Self::Embedded(embedded) if *embedded.caller.namespace == *namespace => {
                Ok(self.clone())
            }
            Self::Embedded(embedded) => {
                embedded.caller.require_admin()?;
                Ok(Self::Embedded(embedded.acting_as(Caller {
                    namespace: namespace.into(),
                    session: None,
                    ..Caller::clone(&embedded.caller)
                })))
            }
            #[cfg(feature = "client")]
            Self::Remote(client) => Ok(Self::Remote(client.in_namespace(namespace))),
        }
    }

    pub async fn close(&self) -> Result<()> {
        match self {
            Self::Embedded(embedded) => embedded.link.close().await,
            #[cfg(feature = "client")]
            Self::Remote(client) => {
                client.close().await;
                Ok(())
            }
        }
    }
}

impl Embedded {
    pub fn acting_as(&self, caller: Caller) -> Self {
        Self { caller: Arc::new(caller), ..self.clone() }
    }

    /// The engine says whether the caller may, and how far the log is synced. The reading itself may
    /// take minutes, so it has a thread of its own.
    fn read_directory(self, command: Command) -> PendingReply {
        let head = self.link.send(self.caller.clone(), Command::Events { after: None });
        PendingReply::spawn(async move {
            let read = move |head: Reply| match (command, head) {
                (Command::Backup { destination }, _) if destination.is_absolute() => {
                    Json::new(&upkeep::backup(&*self.directory, destination)?)
                }
                (Command::Verify {}, Reply::Happenings(head)) => {
                    Json::new(&upkeep::verify_running(&self.directory, head.cursor)?)
                }
                _ => Err(Error::Invalid(
                    "destination: expected an absolute path on the bus's own machine".into(),
                )),
            };
            let head = head.await?;
            let read = tokio::task::spawn_blocking(move || read(head)).await;
            read.unwrap_or(Err(Error::Closed)).map(Reply::Result)
        })
    }
}

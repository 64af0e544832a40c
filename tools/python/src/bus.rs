use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tapebus::server::{Options, Server};
use tapebus::{Artifact, Attachment, Command, Erasure, Error, Filter};

use crate::pending::{Pending, Trouble, Value, parse};

#[pyclass(frozen)]
pub struct Bus {
    pub bus: tapebus::Bus,
    server: Arc<Mutex<Option<Server>>>,
}

impl From<tapebus::Bus> for Bus {
    fn from(bus: tapebus::Bus) -> Self {
        Self { bus, server: Arc::default() }
    }
}

#[derive(FromPyObject)]
enum Content {
    Bytes(pyo3::pybacked::PyBackedBytes),
    File(PathBuf),
}

#[pymethods]
impl Bus {
    #[staticmethod]
    fn open(
        address: Option<PathBuf>,
        token: Option<String>,
        namespace: Option<String>,
        share: bool,
    ) -> Pending {
        Pending::new(async move {
            let builder =
                tapebus::Bus::builder(address.unwrap_or_else(tapebus::Bus::address_from_env))
                    .join(true);
            let bus = token.into_iter().fold(builder, tapebus::Builder::token).open().await?;
            let server = match bus.directory().filter(|_| share) {
                Some(_) => Some(bus.serve(Options::for_the_directory()).await?),
                None => None,
            };
            let bus = namespace.map_or(Ok(bus.clone()), |namespace| bus.namespace(&namespace))?;
            Ok(Value::Bus(Self { bus, server: Arc::new(server.into()) }))
        })
    }

    /// It is parsed on the bus's side, since the interpreter's thread is the scarce one.
    fn call(&self, command: String) -> Pending {
        let bus = self.bus.clone();
        Pending::new(async move { Ok(Value::of(&bus.call(command.parse::<Command>()?).await?)) })
    }

    fn put_artifact(&self, artifact: &str, content: Content) -> Result<Pending, Trouble> {
        let (bus, artifact) = (self.bus.clone(), parse::<Artifact>(artifact)?);
        Ok(Pending::new(async move {
            Ok(Value::of(&match content {
                Content::Bytes(bytes) => bus.put_artifact(artifact, &*bytes).await?,
                Content::File(path) => {
                    let failed = |cause: std::io::Error| Error::Io {
                        action: format!("open {}", path.display()),
                        cause: cause.into(),
                    };
                    bus.put_artifact(artifact, tokio::fs::File::open(&path).await.map_err(failed)?)
                        .await?
                }
            }))
        }))
    }

    fn read_artifact(&self, artifact: &str) -> Result<Pending, Trouble> {
        let (bus, mut artifact) = (self.bus.clone(), parse::<Attachment>(artifact)?);
        artifact.reference = Attachment::new(&artifact.reference).reference;
        Ok(Pending::new(async move {
            let mut content = Vec::new();
            bus.read_artifact(&artifact, &mut content).await?;
            Ok(Value::Bytes(content))
        }))
    }

    fn redrive_all(&self, filter: &str) -> Result<Pending, Trouble> {
        let (bus, filter) = (self.bus.clone(), parse::<Filter>(filter)?);
        Ok(Pending::new(async move { Ok(Value::of(&bus.redrive_all(filter).await?)) }))
    }

    fn erase(&self, what: &str) -> Result<Pending, Trouble> {
        let (bus, what) = (self.bus.clone(), parse::<Erasure>(what)?);
        Ok(Pending::new(async move { Ok(Value::of(&bus.erase_and_report(&what).await?)) }))
    }

    fn say(&self, scope_id: String, text: String) -> Pending {
        let bus = self.bus.clone();
        Pending::new(async move { Ok(Value::of(&bus.say(&scope_id, &text).await?)) })
    }

    fn is_replay(&self) -> bool {
        self.bus.is_replay()
    }

    fn is_orphaned(&self) -> Pending {
        let bus = self.bus.clone();
        Pending::new(async move { Ok(Value::of(&bus.is_orphaned().await)) })
    }

    fn close(&self) -> Pending {
        let (bus, server) = (self.bus.clone(), self.server.lock().take());
        Pending::new(async move {
            if let Some(server) = server {
                server.shut_down().await;
            }
            Ok(Value::of(&bus.close().await?))
        })
    }
}

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Bus;
use super::transport::{Embedded, Transport};
use crate::disk::OsDisk;
use crate::engine::{Link, holds_a_bus};
use crate::message::{Caller, Error, REPLAY_VARIABLE, Result, Settings};
use crate::upkeep::read_settings;

const PATIENCE: Duration = Duration::from_secs(5);

type Change = Box<dyn FnOnce(&mut Settings) + Send>;

/// How to open a bus.
///
/// ```no_run
/// # async fn open() -> tapebus::Result<()> {
/// let bus = tapebus::Bus::builder(".tapebus").configure(|settings| settings.max_retries = 5).open().await?;
/// # Ok(()) }
/// ```
pub struct Builder {
    address: PathBuf,
    changes: Vec<Change>,
    may_create: bool,
    may_join: bool,
    may_use_session: bool,
    patience: Duration,
    token: Option<String>,
}

impl Bus {
    /// Opens the bus in a directory, making it if need be and recovering from any crash. An address
    /// that starts with `http://` or `https://` connects to a server instead, with the token in
    /// `TAPEBUS_TOKEN`.
    ///
    /// In a program that `tapebus work` or `tapebus replay` runs, it is their bus, whatever the address.
    pub async fn open(address: impl AsRef<Path>) -> Result<Self> {
        Self::builder(address).open().await
    }

    /// Opens the bus that `TAPEBUS_BUS` names, or else `.tapebus`. If another process holds that
    /// directory and serves it, this connects to it.
    pub async fn from_env() -> Result<Self> {
        Self::builder(Self::address_from_env()).join(true).open().await
    }

    /// The address that [`Bus::from_env`] opens.
    pub fn address_from_env() -> PathBuf {
        std::env::var_os("TAPEBUS_BUS")
            .filter(|address| !address.is_empty())
            .unwrap_or_else(|| ".tapebus".into())
            .into()
    }

    /// Starts on opening a bus with other than the defaults.
    pub fn builder(address: impl AsRef<Path>) -> Builder {
        Builder {
            address: address.as_ref().into(),
            changes: Vec::new(),
            may_create: true,
            may_join: false,
            may_use_session: true,
            patience: Duration::ZERO,
            token: None,
        }
    }
}

impl Builder {
    /// Changes settings, over both the defaults and the directory's `tapebus.toml`. A server keeps its own.
    pub fn configure(mut self, change: impl FnOnce(&mut Settings) + Send + 'static) -> Self {
        self.changes.push(Box::new(change));
        self
    }

    /// Whether to make a bus where there is none. The default is to.
    pub fn create(self, may_create: bool) -> Self {
        Self { may_create, ..self }
    }

    /// Whether to connect to the process that holds the directory, if it serves it. The default is
    /// [`Error::Held`].
    pub fn join(self, may_join: bool) -> Self {
        Self { may_join, ..self }.wait(may_join)
    }

    /// Whether to wait a few seconds for a directory that is held, by a short command or by a process
    /// that is about to serve it. The default is to wait only if [joining](Builder::join).
    pub fn wait(self, may_wait: bool) -> Self {
        Self { patience: if may_wait { PATIENCE } else { Duration::ZERO }, ..self }
    }

    /// Whether, under `tapebus work` or `tapebus replay`, to use their bus in place of the address.
    /// The default is to.
    pub fn session(self, may_use_session: bool) -> Self {
        Self { may_use_session, ..self }
    }

    /// The token for a server.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Opens the bus. One process holds a directory at a time.
    pub async fn open(self) -> Result<Bus> {
        let Self { address, changes, may_create, may_join, may_use_session, patience, token } =
            self;
        if may_use_session && let Some(bus) = remote::of_parent().await? {
            return Ok(bus);
        }
        require_unreplayed(&address)?;
        if let Some(url) = address.to_str().filter(|address| address.contains("://")) {
            return remote::by_url(url, token).await;
        }
        let mut settings = read_settings(&address)?;
        changes.into_iter().for_each(|change| change(&mut settings));
        settings.check()?;
        let disk = OsDisk::new(&address)?;
        if may_create {
            disk.create_root()?
        } else {
            holds_a_bus(&disk)?
        }
        let (settings, directory) =
            (Arc::new(settings), Arc::new(crate::disk::Disk::locate(&disk, "")));
        let (disk, started) = (Arc::new(disk), Instant::now());
        loop {
            let opened = match Link::open(disk.clone(), settings.clone()).await {
                Ok(link) => {
                    let embedded = Embedded {
                        link: Arc::new(link),
                        caller: Arc::new(Caller::admin()),
                        directory,
                    };
                    return Ok(Bus {
                        transport: Transport::Embedded(embedded),
                        settings,
                        interceptor: None,
                    });
                }
                Err(held) if may_join => remote::through_holder(held).await,
                Err(error) => Err(error),
            };
            match opened {
                Err(Error::Held { .. }) if started.elapsed() < patience => {
                    tokio::time::sleep(PATIENCE / 200).await
                }
                opened => return opened,
            }
        }
    }
}

/// A program that is being replayed reaches no real bus but one that its user has named.
fn require_unreplayed(address: &Path) -> Result<()> {
    let is_named = std::env::var_os("TAPEBUS_BUS").is_some_and(|named| named == address);
    if std::env::var_os(REPLAY_VARIABLE).is_none() || is_named {
        return Ok(());
    }
    Err(Error::Forbidden(format!(
        "this program is being replayed, and {} is a real bus; allow it with --env TAPEBUS_BUS=ADDRESS",
        address.display()
    )))
}

#[cfg(feature = "client")]
mod remote {
    use super::{Arc, Bus, Result, Settings, Transport};
    use crate::bus::expect_reply;
    use crate::client::{Client, Endpoint};
    use crate::message::Error;

    pub async fn by_url(url: &str, token: Option<String>) -> Result<Bus> {
        let token =
            token.or_else(|| std::env::var("TAPEBUS_TOKEN").ok()).filter(|token| !token.is_empty());
        let token = token
            .ok_or_else(|| Error::Invalid("a server needs a token: set TAPEBUS_TOKEN".into()))?;
        connect(Endpoint::new(url, token)?).await
    }

    /// The holder may be just starting or stopping, so failing to reach it leaves the directory "held".
    pub async fn through_holder(held: Error) -> Result<Bus> {
        let Error::Held { directory, pid: Some(pid), .. } = &held else { return Err(held) };
        match Endpoint::of_holder(directory, *pid) {
            Some(endpoint) => connect(endpoint).await.map_err(|_| held),
            None => Err(held),
        }
    }

    async fn connect(endpoint: Endpoint) -> Result<Bus> {
        let mut client = Client::connect(endpoint, None).await?;
        let settings = settings_of(&client).await?;
        client.beat_every(settings.heartbeat_interval);
        Ok(Bus { transport: Transport::Remote(Arc::new(client)), settings, interceptor: None })
    }

    pub async fn of_parent() -> Result<Option<Bus>> {
        let Some(client) = Client::of_parent()? else { return Ok(None) };
        let settings = settings_of(&client).await?;
        Ok(Some(Bus { transport: Transport::Remote(client), settings, interceptor: None }))
    }

    async fn settings_of(client: &Client) -> Result<Arc<Settings>> {
        expect_reply!(client.settings().await, Settings).map(Arc::from)
    }
}

#[cfg(not(feature = "client"))]
mod remote {
    use super::{Bus, Result};
    use crate::message::Error;

    pub async fn by_url(url: &str, _: Option<String>) -> Result<Bus> {
        Err(Error::Invalid(format!("connecting to {url} needs the crate's `client` feature")))
    }

    pub async fn through_holder(held: Error) -> Result<Bus> {
        Err(held)
    }

    pub async fn of_parent() -> Result<Option<Bus>> {
        Ok(None)
    }
}

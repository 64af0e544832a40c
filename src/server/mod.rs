//! Serves a bus over HTTP and WebSocket. It carries commands and decides no rule.

mod caller;
mod http;
mod listener;
mod metrics;
mod openapi;
mod panel;
mod response;
mod routes;
mod sign_in;
mod socket;

use std::fs;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use self::listener::Listener;
use crate::bus::Bus;
use crate::client::{SERVER_FILE, ServerFile};
use crate::disk::if_present;
use crate::message::{Error, Grant, Result};

const ANY_LOCAL_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// How long connections get to end by themselves.
const GRACE: Duration = Duration::from_secs(2);

/// A bus being served. Dropping it stops the serving, and leaves the bus open.
///
/// ```no_run
/// # async fn serve() -> tapebus::Result<()> {
/// let bus = tapebus::Bus::open(".tapebus").await?;
/// let server = bus.serve(Default::default()).await?;
/// println!("listening on {}", server.url());
/// # Ok(()) }
/// ```
pub struct Server {
    url: String,
    token: String,
    is_lasting: bool,
    connections: TaskTracker,
    stop_accepting: DropGuard,
    stop_serving: DropGuard,
}

/// Where and how to listen.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The default is `127.0.0.1:7411`. Any but a loopback address needs `tls` or `is_behind_tls_proxy`.
    pub listen: SocketAddr,
    /// PEM files: the certificate chain, and its private key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Your word that a proxy in front provides TLS.
    pub is_behind_tls_proxy: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self::at(SocketAddr::new(ANY_LOCAL_PORT.ip(), 7411))
    }
}

impl Options {
    /// Listens there, without TLS.
    pub fn at(listen: SocketAddr) -> Self {
        Self { listen, tls: None, is_behind_tls_proxy: false }
    }

    /// Listens on any free loopback port, which other processes find through the directory.
    pub fn for_the_directory() -> Self {
        Self::at(ANY_LOCAL_PORT)
    }
}

impl Bus {
    /// Serves this bus, and writes its address and an admin's token to `server.json` in its directory.
    pub async fn serve(&self, options: Options) -> Result<Server> {
        let directory = self
            .directory()
            .ok_or_else(|| Error::Conflict("another process already serves this bus".into()))?;
        let Options { listen, tls, is_behind_tls_proxy } = options;
        if !listen.ip().is_loopback() && tls.is_none() && !is_behind_tls_proxy {
            return Err(Error::Invalid(format!(
                "listening on {listen} would carry tokens in the clear; it needs TLS, or your word that a proxy provides it"
            )));
        }
        let tls = tls.map(|(certificate, key)| listener::tls(&certificate, &key)).transpose()?;
        let (socket, address) = bind(listen).await?;
        let url = format!("{}://{address}", if tls.is_some() { "https" } else { "http" });
        // Commands on this machine cannot be expected to trust the certificate.
        let local = if tls.is_some() || !address.ip().is_loopback() {
            Some(bind(ANY_LOCAL_PORT).await?)
        } else {
            None
        };
        let local_url =
            local.as_ref().map_or_else(|| url.clone(), |(_, address)| format!("http://{address}"));

        let (token, is_lasting) = (self.own_token(directory).await?, listen.port() != 0);
        let file = ServerFile {
            url: url.clone(),
            token: token.clone(),
            is_lasting: is_lasting && local.is_none(),
            local_url,
            pid: std::process::id(),
        };
        let failed = |error| {
            Error::io(format_args!("write {}", directory.join(SERVER_FILE).display()), error)
        };
        write_privately(&directory.join(SERVER_FILE), &file).map_err(failed)?;

        let (accepting, serving, connections) =
            (CancellationToken::new(), CancellationToken::new(), TaskTracker::new());
        let listener = Listener::new(self.clone(), serving.clone(), connections.clone());
        for (socket, tls) in
            [(socket, tls)].into_iter().chain(local.map(|(socket, _)| (socket, None)))
        {
            connections.spawn(
                accepting.clone().run_until_cancelled_owned(listener.clone().accept(socket, tls)),
            );
        }
        Ok(Server {
            url,
            token,
            is_lasting,
            connections,
            stop_accepting: accepting.drop_guard(),
            stop_serving: serving.drop_guard(),
        })
    }

    /// The same one as last time, so that clients carry on across a restart.
    async fn own_token(&self, directory: &Path) -> Result<String> {
        if let Some(ServerFile { token, .. }) = ServerFile::read(directory) {
            match self.authenticated(&token).await {
                Err(Error::Unauthorized) => {}
                known => return known.map(|_| token),
            }
        }
        let grant = Grant { note: Some(SERVER_FILE.into()), ..Grant::admin() };
        // One whose file is gone could never be used by us again, and should not be by anyone.
        for lost in self.tokens().await?.into_iter().filter(|token| token.grant == grant) {
            self.revoke_token(&lost.id).await?;
        }
        Ok(self.create_token(grant).await?.secret.unwrap_or_default())
    }
}

impl Server {
    /// Where a directory was last served, as its `server.json` says. That server may have stopped.
    pub fn last_url(directory: &Path) -> Option<String> {
        ServerFile::read(directory).map(|file| file.url)
    }

    /// Where it listens.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// An admin's token.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Stops serving, and waits for connections to end. Close the bus afterwards.
    pub async fn shut_down(self) {
        drop(self.stop_accepting);
        self.connections.close();
        // Nobody will be back at this port, so commands that are under way get a moment to finish.
        if !self.is_lasting {
            let _ = tokio::time::timeout(GRACE, self.connections.wait()).await;
        }
        drop(self.stop_serving);
        let _ = tokio::time::timeout(GRACE, self.connections.wait()).await;
    }
}

/// Also gives the address to reach it by.
async fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bound =
        TcpListener::bind(address).await.and_then(|socket| Ok((socket.local_addr()?, socket)));
    let (mut reachable, socket) =
        bound.map_err(|error| Error::io(format_args!("listen on {address}"), error))?;
    if reachable.ip().is_unspecified() {
        reachable.set_ip(if reachable.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    Ok((socket, reachable))
}

fn write_privately(path: &Path, content: &ServerFile) -> io::Result<()> {
    let draft = path.with_added_extension("tmp");
    if_present(fs::remove_file(&draft))?;
    let mut file = fs::File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    file.write_all(&serde_json::to_vec(content)?)?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    fs::File::open(path.parent().unwrap_or(path))?.sync_all()
}

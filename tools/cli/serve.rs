//! `serve` and `panel`.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tapebus::server::{Options, Server};
use tapebus::{Bus, json};

use crate::cli::options::{Global, unless_interrupted};

#[derive(Args)]
pub struct Serve {
    /// The address to listen on. Any but loopback needs TLS, or --behind-tls-proxy
    #[arg(long, value_name = "ADDRESS:PORT", default_value_t = Options::default().listen)]
    listen: SocketAddr,
    /// The certificate chain, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Your word that a proxy in front provides TLS
    #[arg(long)]
    behind_tls_proxy: bool,
}

impl Serve {
    pub async fn run(self, global: &Global) -> Result<()> {
        // The usual soft limit of 1,024 files would cap connections far below max_connections.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let mut options = Options::at(self.listen);
        (options.tls, options.is_behind_tls_proxy) =
            (self.tls_cert.zip(self.tls_key), self.behind_tls_proxy);

        let (bus, mut server) = (global.hold().await?, None);
        let serving = async {
            let url = server.insert(bus.serve(options).await?).url();
            let file = global.address().join("server.json");
            // A bus whose disk is full can store no link, and must be served all the same.
            let link = if is_journalled() { None } else { bus.panel_link(url).await.ok() };
            global.print(&json!({"url": url, "panel": link}), |_| {
                let listening =
                    format!("listening on {url}; an admin's token is in {}", file.display());
                [listening].into_iter().chain(link.as_deref().map(invitation)).collect()
            })?;
            // A bus that has stopped must be reopened, which a supervisor does by starting us again.
            Err::<(), _>(anyhow::anyhow!(bus.ended().await))
        };
        unless_interrupted(serving).await?.transpose()?;
        if let Some(server) = server {
            server.shut_down().await;
        }
        Ok(bus.close().await?)
    }
}

/// Others may read a system's journal, and nobody is there to click.
fn is_journalled() -> bool {
    std::env::var_os("JOURNAL_STREAM").is_some_and(|stream| !stream.is_empty())
        && !std::io::stdout().is_terminal()
}

pub async fn panel(global: &Global) -> Result<()> {
    let bus = global.open().await?;
    if bus.directory().is_none() {
        return announce_panel(global, &bus, &served_at(global)?).await;
    }
    let server = bus.serve(Options::for_the_directory()).await?;
    announce_panel(global, &bus, server.url()).await?;
    unless_interrupted(bus.ended()).await?.map_or(Ok(()), Err)?;
    server.shut_down().await;
    Ok(bus.close().await?)
}

fn served_at(global: &Global) -> Result<String> {
    if global.is_url() {
        let url = global.address().to_string_lossy();
        return Ok(url.strip_prefix("ws").map_or(url.to_string(), |rest| format!("http{rest}")));
    }
    Server::last_url(global.address())
        .with_context(|| format!("cannot read where {} is served", global.address().display()))
}

pub async fn announce_panel(global: &Global, bus: &Bus, url: &str) -> Result<()> {
    let link = bus.panel_link(url).await?;
    Ok(global.print(&json!({"panel": link}), |_| vec![invitation(&link)])?)
}

fn invitation(link: &str) -> String {
    format!("the panel (this link signs in once, within an hour): {link}")
}

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_tungstenite::connect_async_with_config;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::http::{Uri, header};
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, http};

use super::packets::READ_BYTES;
use super::packets::Socket;
use crate::message::{Error, Refusal, Result, Settings};

pub(crate) const SERVER_FILE: &str = "server.json";
const CONNECT_TIME: Duration = Duration::from_secs(10);

/// What a process that serves a directory leaves in it, for the others that want that directory.
#[derive(Serialize, Deserialize)]
pub(crate) struct ServerFile {
    pub url: String,
    /// An admin's.
    pub token: String,
    /// On loopback and without TLS, whatever `url` is.
    pub local_url: String,
    pub pid: u32,
    /// Whether it will be back at the same address if it stops.
    pub is_lasting: bool,
}

impl ServerFile {
    pub fn read(directory: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(directory.join(SERVER_FILE)).ok()?).ok()
    }
}

/// Where a bus is served, and as whom to call it.
#[derive(Clone)]
pub(crate) struct Endpoint {
    /// With no `/` at its end.
    url: String,
    token: String,
    pub namespace: Option<String>,
    /// Whether to wait for a server that has gone away.
    pub is_lasting: bool,
    pub heartbeat_interval: Duration,
}

impl Endpoint {
    pub fn new(url: &str, token: String) -> Result<Self> {
        let invalid =
            |problem: &str| Error::Invalid(format!("the bus's address {url:?} {problem}"));
        let uri: Uri = url.parse().map_err(|_| invalid("is no URL"))?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_loopback = host == "localhost"
            || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        match uri.scheme_str() {
            Some("http") if !is_loopback => {
                Err(invalid("would carry the token over the network in the clear; use https"))
            }
            Some("http" | "https") => Ok(Self {
                url: url.trim_end_matches('/').into(),
                token,
                namespace: None,
                is_lasting: true,
                heartbeat_interval: Settings::default().heartbeat_interval,
            }),
            _ => Err(invalid("must start with http:// or https://")),
        }
    }

    /// The server of a directory that process `holder` holds. A file that another process left is
    /// stale, and its port may be anyone's by now.
    pub fn of_holder(directory: &Path, holder: u32) -> Option<Self> {
        let file = ServerFile::read(directory).filter(|file| file.pid == holder)?;
        Some(Self { is_lasting: file.is_lasting, ..Self::new(&file.local_url, file.token).ok()? })
    }

    pub(super) async fn dial(&self) -> Result<Socket> {
        let unreachable = |cause| Error::io(format_args!("connect to {}", self.url), cause);
        if self.url.starts_with("https") {
            // It fails if the program has chosen its own, which then serves.
            let _ = cryptography().install_default();
        }
        let query = self.namespace.as_ref().map_or(String::new(), |namespace| {
            format!(
                "?namespace={}",
                namespace.bytes().map(|byte| format!("%{byte:02x}")).collect::<String>()
            )
        });
        let address = format!("ws{}/v1/session{query}", &self.url["http".len()..]);
        let mut request =
            address.into_client_request().map_err(|error| unreachable(io::Error::other(error)))?;
        let authorization = http::HeaderValue::from_str(&format!("Bearer {}", self.token.trim()));
        request
            .headers_mut()
            .insert(header::AUTHORIZATION, authorization.map_err(|_| Error::Unauthorized)?);
        // What the server sends is bounded by its own limits, which we do not know yet.
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BYTES)
            .max_message_size(None)
            .max_frame_size(None);
        match tokio::time::timeout(
            CONNECT_TIME,
            connect_async_with_config(request, Some(config), true),
        )
        .await
        {
            Ok(Ok((socket, _))) => {
                let (sink, stream) = socket.split();
                Ok((Box::pin(sink), stream.boxed()))
            }
            Ok(Err(tungstenite::Error::Http(response))) if response.status().is_client_error() => {
                Err(refusal(&response).unwrap_or_else(|| {
                    unreachable(io::Error::other(format!("it answered {}", response.status())))
                }))
            }
            Ok(Err(error)) => Err(unreachable(io::Error::other(error))),
            Err(_) => Err(unreachable(io::ErrorKind::TimedOut.into())),
        }
    }
}

/// Why the server would not open a session, if it was a bus that answered.
fn refusal(response: &http::Response<Option<Vec<u8>>>) -> Option<Error> {
    #[derive(Deserialize)]
    struct Body {
        error: Refusal,
    }
    if response.status() == http::StatusCode::UNAUTHORIZED {
        return Some(Error::Unauthorized);
    }
    Some(serde_json::from_slice::<Body>(response.body().as_deref()?).ok()?.error.into())
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
pub(crate) fn cryptography() -> CryptoProvider {
    ring::default_provider()
}

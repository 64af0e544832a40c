//! Connections: how many, for how long, and under TLS or not.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_io_timeout::TimeoutStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::bus::Bus;
use crate::client::cryptography;
use crate::message::{Error, Result};

/// A request's line and headers together.
const HEAD_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(super) struct Listener {
    router: Router,
    places: Arc<Semaphore>,
    idle_timeout: Duration,
    serving: CancellationToken,
    connections: TaskTracker,
}

/// A connection's place among the server's. A WebSocket keeps it after HTTP has let go.
#[derive(Clone)]
pub(super) struct Place {
    _held: Arc<(OwnedSemaphorePermit, TaskTrackerToken)>,
}

impl Listener {
    pub fn new(bus: Bus, serving: CancellationToken, connections: TaskTracker) -> Self {
        let (places, idle_timeout) = (
            Arc::new(Semaphore::new(bus.settings().max_connections as usize)),
            bus.settings().idle_timeout,
        );
        Self {
            router: super::http::router(bus, serving.clone()),
            places,
            idle_timeout,
            serving,
            connections,
        }
    }

    pub async fn accept(self, socket: TcpListener, tls: Option<TlsAcceptor>) {
        while let Ok(place) = self.places.clone().acquire_owned().await {
            match socket.accept().await {
                Ok((stream, _)) => {
                    let place = Place { _held: Arc::new((place, self.connections.token())) };
                    tokio::spawn(self.clone().secure(stream, tls.clone(), place));
                }
                // Most likely there are too many open files, which passes.
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }

    async fn secure(self, stream: TcpStream, tls: Option<TlsAcceptor>, place: Place) {
        // What is ready is already batched, so waiting for more would only add delay.
        let _ = stream.set_nodelay(true);
        let mut stream = Box::pin(TimeoutStream::new(stream));
        stream.as_mut().set_write_timeout_pinned(Some(self.idle_timeout));
        match tls {
            None => self.serve(stream, place).await,
            Some(tls) => {
                if let Ok(Ok(stream)) = timeout(self.idle_timeout, tls.accept(stream)).await {
                    self.serve(stream, place).await;
                }
            }
        }
    }

    async fn serve(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        place: Place,
    ) {
        let service =
            TowerToHyperService::new(tower_layer::Layer::layer(&Extension(place), self.router));
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(self.idle_timeout)
            .max_buf_size(HEAD_BYTES);
        let mut connection =
            std::pin::pin!(http.serve_connection(TokioIo::new(stream), service).with_upgrades());
        // A client that breaks off is no error of ours.
        if self.serving.run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = timeout(super::GRACE, connection).await;
        }
    }
}

pub(super) fn tls(certificate: &Path, key: &Path) -> Result<TlsAcceptor> {
    let unusable = |path: &Path, problem: &dyn std::fmt::Display| {
        Error::Invalid(format!("{}: {problem}", path.display()))
    };
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .map_err(|error| unusable(certificate, &error))?;
    let private = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(key, &error))?;
    let config = ServerConfig::builder_with_provider(Arc::new(cryptography()))
        .with_safe_default_protocol_versions();
    let config =
        config.and_then(|config| config.with_no_client_auth().with_single_cert(chain, private));
    Ok(Arc::new(config.map_err(|error| unusable(certificate, &error))?).into())
}

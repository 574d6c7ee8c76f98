//! Serves the Tinker API from any host of adapters.

mod checkpoints;
mod losses;
mod model;
mod refusal;
mod results;
mod routes;
mod sampling;
mod sessions;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::serve::ListenerExt;
use rllm_common::keys::{KeyDigest, digest};
use rllm_trainer_core::internal::AdapterHost;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use self::checkpoints::Checkpoints;
use self::refusal::Refusal;
use self::results::Results;
use self::sampling::Sampling;
use self::sessions::Sessions;

/// This limits the total size of the training requests that wait for their turn.
const MAX_QUEUED_BYTES: usize = 1 << 30;
const UPKEEP_INTERVAL: Duration = Duration::from_secs(30);

/// Where a server listens, and what it serves.
pub struct ServerConfig {
    /// The address to listen on. One beyond loopback needs a key.
    pub host: String,
    /// The port to listen on, or 0 for any free one.
    pub port: u16,
    /// The key that clients must send.
    pub api_key: Option<String>,
    /// The base model, as a hub name or a folder.
    pub model: String,
    /// Where checkpoints are kept.
    pub folder: PathBuf,
}

/// A server that has its port, and does not answer yet.
pub struct TinkerServer {
    config: ServerConfig,
    listener: TcpListener,
    checkpoints: Checkpoints,
    other_routes: axum::Router,
}

/// What all the routes share.
struct ServerState {
    /// The base model's name.
    model: String,
    key: Option<KeyDigest>,
    host: Arc<dyn AdapterHost>,
    sampling: Sampling,
    sessions: Sessions,
    results: Arc<Results>,
    checkpoints: Checkpoints,
    /// A training request holds a permit for each of its bytes until it has run.
    queued_bytes: Arc<Semaphore>,
}

impl TinkerServer {
    /// Takes the port and the folder, so that those failures come before the model is loaded.
    pub async fn bind(config: ServerConfig) -> Result<Self> {
        let ServerConfig {
            host,
            port,
            api_key,
            ..
        } = &config;
        let cannot_listen = || format!("cannot listen on {host}:{port}");
        let address = rllm_common::net::resolve(host, *port)
            .await
            .with_context(cannot_listen)?;
        ensure!(
            address.ip().is_loopback() || api_key.is_some(),
            "{host} is not a loopback address, so anyone on the network could use this machine: \
             set --api-key"
        );
        ensure!(
            api_key.as_ref().is_none_or(|key| key.starts_with("tml-")),
            "the key must start with `tml-`, or the SDK refuses it"
        );
        let listener = rllm_common::net::listen(address).with_context(cannot_listen)?;
        Ok(Self {
            checkpoints: Checkpoints::open(&config.folder, &config.model)?,
            config,
            listener,
            other_routes: axum::Router::new(),
        })
    }

    /// Ties checkpoints to `weights` and not to the model's name, which may be that of a run that
    /// has gone on by the next start.
    #[doc(hidden)]
    pub fn over_weights(mut self, weights: String) -> Self {
        self.checkpoints.base_model = weights;
        self
    }

    /// Also answers these routes, which must check keys themselves.
    #[doc(hidden)]
    pub fn with_routes(mut self, routes: axum::Router) -> Self {
        self.other_routes = routes;
        self
    }

    /// Calls `ready` once it answers, and serves until `stop`.
    pub async fn serve(
        self,
        host: Arc<dyn AdapterHost>,
        stop: CancellationToken,
        ready: impl FnOnce(SocketAddr),
    ) -> Result<()> {
        let state = Arc::new(ServerState {
            key: self.config.api_key.as_deref().map(digest),
            sampling: Sampling::open(&self.config.model, &*host).await?,
            model: self.config.model,
            sessions: Sessions::default(),
            results: Arc::default(),
            checkpoints: self.checkpoints,
            queued_bytes: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
            host,
        });
        ready(self.listener.local_addr()?);

        let listener = self.listener.tap_io(|socket| {
            let _ = socket.set_nodelay(true);
        });
        tokio::select! {
            served = axum::serve(listener, routes::router(Arc::clone(&state)).merge(self.other_routes)) => Ok(served?),
            () = state.upkeep() => Ok(()),
            () = stop.cancelled() => Ok(()),
        }
    }
}

impl ServerState {
    async fn upkeep(&self) {
        loop {
            self.sessions.expire();
            self.results.expire();
            self.checkpoints.expire();
            tokio::time::sleep(UPKEEP_INTERVAL).await;
        }
    }

    fn check_model(&self, name: &str) -> Result<()> {
        ensure!(
            name == self.model,
            "this server has the model `{}`, and not `{name}`",
            self.model
        );
        Ok(())
    }
}

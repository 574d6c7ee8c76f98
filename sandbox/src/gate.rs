//! A sandbox's only way out: a Unix socket that passes calls on to one session of the gateway.
//!
//! Each call gets that session's key in place of its own. So even a gateway that needs no key lets
//! it reach only the session's inference routes.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::http::{Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use reqwest::Url;
use tokio::net::UnixListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

/// Further connections wait, so that one agent cannot take all of the trainer's files.
const MAX_CONNECTIONS: usize = 256;

/// It serves until it is dropped.
pub(crate) struct Gate {
    _serving: AbortOnDropHandle<()>,
}

struct Session {
    client: reqwest::Client,
    /// It ends in `/sessions/UID/`.
    url: Url,
    key: String,
}

impl Gate {
    /// `base_url` is the session's, and ends in `/v1`.
    pub fn open(socket: &Path, client: reqwest::Client, base_url: &str, key: &str) -> Result<Self> {
        let listener = UnixListener::bind(socket)
            .with_context(|| format!("cannot listen at {}", socket.display()))?;
        let session = Session {
            client,
            url: Url::parse(base_url.strip_suffix("v1").unwrap_or(base_url))?,
            key: key.into(),
        };
        Ok(Self {
            _serving: AbortOnDropHandle::new(tokio::spawn(serve(listener, Arc::new(session)))),
        })
    }
}

async fn serve(listener: UnixListener, session: Arc<Session>) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let session = Arc::clone(&session);
        let service = hyper::service::service_fn(move |request| {
            let session = Arc::clone(&session);
            async move { Ok::<_, Infallible>(session.forward(request).await) }
        });
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

impl Session {
    async fn forward(&self, request: Request<Incoming>) -> Response {
        let (mut head, body) = request.into_parts();
        // The path is looked at only after this has resolved any `..` in it.
        let mut url = self.url.clone();
        url.set_path(head.uri.path());
        url.set_query(head.uri.query());
        if !url.path().starts_with(self.url.path()) {
            return refuse(
                StatusCode::FORBIDDEN,
                "a sandbox reaches only its own session",
            );
        }

        for name in [
            header::HOST.as_str(),
            header::AUTHORIZATION.as_str(),
            "x-api-key",
        ] {
            head.headers.remove(name);
        }
        let call = self
            .client
            .request(head.method, url)
            .headers(head.headers)
            .bearer_auth(&self.key)
            .body(reqwest::Body::wrap(body));
        match call.send().await {
            Ok(response) => axum::http::Response::from(response).map(Body::new),
            Err(_) => refuse(StatusCode::BAD_GATEWAY, "the gateway cannot be reached"),
        }
    }
}

fn refuse(status: StatusCode, message: &str) -> Response {
    (
        status,
        axum::Json(serde_json::json!({"error": {"message": message}})),
    )
        .into_response()
}

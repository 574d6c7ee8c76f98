//! Serves the viewer on runs' folders, which it only reads.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::response::{IntoResponse, Redirect, Response};
use http::request::Parts;
use serde_json::Value;
use tokio::net::TcpListener;

use super::run::Run;
use super::{Query, Vocabularies, to_api_error};
use crate::access::Access;
use crate::chat::Vocabulary;
use crate::error::ApiError;
use rllm_common::drained::drain_when_dropped;
use rllm_common::hub::ModelFiles;
use rllm_common::net;

/// A server that shows runs.
pub struct RunViewer {
    /// The host to listen on.
    pub host: String,
    /// The port to listen on.
    pub port: u16,
    /// The key that readers must send. It is required unless the host is a loopback address.
    pub admin_key: Option<String>,
    /// The runs to show.
    pub runs: Vec<Run>,
}

struct State {
    runs: Vec<Run>,
    access: Access,
    /// The vocabulary of each run's model, if it is on this machine.
    vocabularies: HashMap<String, Option<Arc<Vocabulary>>>,
}

impl RunViewer {
    /// Calls `ready` once it listens, and serves until it is dropped.
    pub async fn serve(self, ready: impl FnOnce(SocketAddr)) -> Result<()> {
        let listener = self.listen().await?;

        let mut vocabularies = HashMap::new();
        for Run { model, .. } in &self.runs {
            if vocabularies.contains_key(model) {
                continue;
            }
            let vocabulary = local_vocabulary(model).await.map(Arc::new);
            if vocabulary.is_none() {
                tracing::warn!(
                    "the tokenizer of `{model}` is not on this machine, so tokens are shown as ids"
                );
            }
            vocabularies.insert(model.clone(), vocabulary);
        }

        let state = Arc::new(State {
            access: Access::for_admin(self.admin_key.as_deref()),
            vocabularies,
            runs: self.runs,
        });
        let router = axum::Router::new()
            .fallback(move |head| answer(Arc::clone(&state), head))
            .layer(axum::middleware::map_request(drain_when_dropped));

        ready(listener.local_addr()?);
        axum::serve(listener, router).await?;
        Ok(())
    }

    async fn listen(&self) -> Result<TcpListener> {
        let cannot_listen = || format!("cannot listen on {}:{}", self.host, self.port);
        let address = net::resolve(&self.host, self.port)
            .await
            .with_context(cannot_listen)?;
        ensure!(
            address.ip().is_loopback() || self.admin_key.is_some(),
            "{} is not a loopback address, so anyone on the network could read the run: \
             set --admin-key",
            self.host
        );
        net::listen(address).with_context(cannot_listen)
    }
}

/// Loads the model's vocabulary if that needs no download.
async fn local_vocabulary(model: &str) -> Option<Vocabulary> {
    let files = ModelFiles::new(model).ok()?.offline();
    let Ok(Some(path)) = files.find("tokenizer.json").await else {
        return None;
    };
    let json = rllm_common::text::read(&path).ok()?;
    Vocabulary::parse(json.as_bytes()).ok()
}

async fn answer(state: Arc<State>, head: Parts) -> Result<Response, ApiError> {
    let path = head.uri.path();
    let Some(endpoint) = path.strip_prefix("/ui/api/") else {
        return Ok(super::file(path).unwrap_or_else(|| Redirect::temporary("/ui").into_response()));
    };
    state.access.allow_admin(&head.headers)?;

    let endpoint = endpoint.to_owned();
    let query = crate::wire::query(&head)?;
    let result = tokio::task::spawn_blocking(move || state.read(&endpoint, &query))
        .await
        .map_err(ApiError::internal)?;
    let body = result.map_err(to_api_error)?;
    Ok(axum::Json(body).into_response())
}

impl State {
    /// Answers `/ui/api/{endpoint}` for the run that the query names.
    fn read(&self, endpoint: &str, query: &Query) -> Result<Value> {
        let run = match &query.run {
            Some(name) => self.runs.iter().find(|run| run.name == *name),
            None => self.runs.first(),
        };
        let run = run.context("this server does not show that run")?;
        let vocabulary = self.vocabularies.get(&run.model).cloned().flatten();
        let vocabularies: Vocabularies = Arc::new(move |_model| vocabulary.clone());

        let mut answer = run.read(endpoint, query, &vocabularies)?;
        if endpoint == "overview" {
            answer["runs"] = self.runs.iter().map(|run| run.name.as_str()).collect();
        }
        Ok(answer)
    }
}

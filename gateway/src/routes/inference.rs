//! Admits a model call, finds its session, and hands it to an upstream.

use std::sync::Arc;
use std::time::Instant;

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue};
use hyper::body::Incoming;
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;

use super::path::{self, Endpoint, Target};
use super::{Result, body, ok};
use crate::access::Caller;
use crate::app::App;
use crate::call::Call;
use crate::error::ApiError;
use crate::proxy::{self, Route};
use crate::session::Session;
use crate::{generate, sse};

const SESSION_HEADER: HeaderName = HeaderName::from_static("x-session-uid");

/// A call that may go ahead.
struct Admitted {
    session: Arc<Session>,
    body: Bytes,
    ticket: (Instant, OwnedSemaphorePermit),
}

pub(super) async fn serve(app: Arc<App>, target: Target, head: Parts, body: Incoming) -> Response {
    let admitted = match admit(&app, &target, &head.headers, body).await {
        Ok(admitted) => admitted,
        Err(error) => {
            app.metrics.refused.inc();
            return error.into_response();
        }
    };
    let named = target.session.is_none().then(|| HeaderValue::from_bytes(admitted.session.uid.as_bytes()));
    let mut response = answer(app, target, head, admitted).await.into_response();
    response.headers_mut().extend(named.and_then(|uid| Some((SESSION_HEADER, uid.ok()?))));
    response
}

async fn admit(app: &App, target: &Target, headers: &HeaderMap, body: Incoming) -> Result<Admitted> {
    let arrived = Instant::now();
    let (session, slot) = match reserve(app, target, headers) {
        Ok(reserved) => reserved,
        Err(error) => {
            body::discard(body);
            return Err(error);
        }
    };
    Ok(Admitted { session, body: body::read(app, body).await?, ticket: (arrived, slot) })
}

/// All that can refuse a call without reading its body.
fn reserve(app: &App, target: &Target, headers: &HeaderMap) -> Result<(Arc<Session>, OwnedSemaphorePermit)> {
    let caller = app.access.identify(headers, &app.store)?;
    match &target.endpoint {
        Endpoint::Other(path) if !is_inference(path) => app.access.allow_management(&caller, headers)?,
        _ => app.access.allow_inference(&caller, target.session.as_deref(), &app.store)?,
    }
    let session = app.sessions.get(&session_uid(target, caller, headers)?)?;
    session.check_open()?;
    let too_many =
        |_| ApiError::overloaded(format!("{} calls are in flight; try again", app.config.max_calls_in_flight));
    Ok((session, Arc::clone(&app.call_slots).try_acquire_owned().map_err(too_many)?))
}

/// Workers also have routes under `/v1` that change them, such as vLLM's `load_lora_adapter`.
fn is_inference(path: &str) -> bool {
    let first = path.split('/').next().unwrap_or_default();
    ["audio", "embeddings", "moderations", "rerank", "score"].contains(&first)
}

/// The one in the URL, else the key's, else the header's, else a new one.
fn session_uid(target: &Target, caller: Caller, headers: &HeaderMap) -> Result<String> {
    match (target.session.clone(), caller, headers.get(SESSION_HEADER)) {
        (Some(uid), ..) | (None, Caller::Session(uid), _) => Ok(uid),
        (None, _, Some(header)) => {
            let uid = str::from_utf8(header.as_bytes()).map_err(|_| ApiError::invalid("X-Session-Uid is not UTF-8"))?;
            path::check_session_uid(uid)?;
            Ok(uid.to_owned())
        }
        (None, _, None) => Ok(uuid::Uuid::now_v7().to_string()),
    }
}

async fn answer(app: Arc<App>, target: Target, head: Parts, Admitted { session, body, ticket }: Admitted) -> Result {
    let policy = app.policy.read().clone();
    let route = match (target.endpoint, &policy) {
        (Endpoint::Chat, _) => Route::Chat,
        (Endpoint::Completions, _) => Route::Completions,
        (Endpoint::Models(_), Some(policy)) => {
            let model = json!({"id": policy.model, "object": "model", "created": 0, "owned_by": "rllm"});
            return ok(if head.uri.path().ends_with("/models") {
                json!({"object": "list", "data": [model]})
            } else {
                model
            });
        }
        (Endpoint::Models(path) | Endpoint::Other(path), _) => {
            return Box::pin(proxy::pass_through(&app, &session.worker, &path, &head, body)).await;
        }
    };
    let members = body::members(&body).inspect_err(|_| _ = app.metrics.refused.inc())?;
    let call = Call::begin(app, session, target.agent, body.clone(), ticket);
    let reply = match policy {
        Some(policy) => Box::pin(generate::chat(call, policy, body.clone())).await?,
        None => proxy::forward(call, route, members).await?,
    };
    Ok(reply.respond(|error| {
        let mut event = Vec::new();
        sse::push_data(&mut event, &error.body());
        event.into()
    }))
}

//! Admits a model call, finds its session, and hands it to an upstream.

use std::sync::Arc;
use std::time::Instant;

use axum::response::{IntoResponse, Response};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use hyper::body::Incoming;
use serde_json::json;

use super::path::{self, Endpoint, Target};
use super::{Result, body, ok};
use crate::access::Caller;
use crate::app::App;
use crate::call::Call;
use crate::error::ApiError;
use crate::{generate, sse};

const SESSION_HEADER: HeaderName = HeaderName::from_static("x-session-uid");

pub(super) async fn serve(app: Arc<App>, target: Target, head: Parts, body: Incoming) -> Response {
    let in_url = target.session.is_some();
    let uid = match authorize(&app, target.session, &head.headers) {
        Ok(uid) => uid,
        Err(error) => {
            body::discard(body);
            return error.into_response();
        }
    };
    let mut response = match target.endpoint {
        Endpoint::Chat => call(app, &uid, target.agent, body).await.into_response(),
        Endpoint::Models => return models(&app).into_response(),
    };
    if !in_url && let Ok(uid) = HeaderValue::from_bytes(uid.as_bytes()) {
        response.headers_mut().insert(SESSION_HEADER, uid);
    }
    response
}

/// The session is the one in the URL, else the key's, else the header's, else a new one.
fn authorize(app: &App, in_url: Option<String>, headers: &HeaderMap) -> Result<String> {
    let caller = app.access.identify(headers, &app.store)?;
    app.access.allow_inference(&caller, in_url.as_deref(), &app.store)?;
    match (in_url, caller, headers.get(SESSION_HEADER)) {
        (Some(uid), ..) | (None, Caller::Session(uid), _) => Ok(uid),
        (None, _, Some(header)) => {
            let uid = str::from_utf8(header.as_bytes()).map_err(|_| ApiError::invalid("X-Session-Uid is not UTF-8"))?;
            path::check_session_uid(uid)?;
            Ok(uid.to_owned())
        }
        (None, _, None) => Ok(uuid::Uuid::now_v7().to_string()),
    }
}

async fn call(app: Arc<App>, uid: &str, agent: Option<String>, body: Incoming) -> Result {
    let arrived = Instant::now();
    let Ok(slot) = Arc::clone(&app.call_slots).try_acquire_owned() else {
        body::discard(body);
        return Err(ApiError::overloaded(format!("{} calls are in flight; try again", app.config.max_calls_in_flight)));
    };
    let body = body::read(&app, body).await?;
    body::members(&body)?;
    let session = app.sessions.get(uid)?;
    session.check_open()?;
    let policy = app.policy.read().clone().ok_or_else(no_model)?;
    let call = Call::begin(app, session, agent, body.clone(), (arrived, slot));
    Ok(generate::chat(call, policy, body).await?.respond(|error| {
        let mut event = Vec::new();
        sse::push_data(&mut event, &error.body());
        event.into()
    }))
}

fn models(app: &App) -> Result {
    let policy = app.policy.read().clone().ok_or_else(no_model)?;
    ok(json!({"object": "list", "data": [{"id": policy.model, "object": "model", "created": 0, "owned_by": "rllm"}]}))
}

fn no_model() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_workers", "the gateway has no model to call")
}

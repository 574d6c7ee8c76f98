//! Answers ordinary clients, through a gateway of the server's own that renders as a run's does.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use rllm_common::keys::{KeyDigest, digest, new_key};
use rllm_gateway::{Gateway, GatewayConfig, Policy, StoreKind};
use serde_json::{Map, Value, json};

const MAX_BODY_BYTES: usize = 64 << 20;
/// The gateway holds this much of the latest calls, from whose ids later turns go on.
const REMEMBERED_MB: f64 = 256.0;

struct Chat {
    gateway: Gateway,
    gateway_key: String,
    client: reqwest::Client,
    /// The key that clients must send.
    key: Option<KeyDigest>,
}

/// Returns the routes under `/v1`.
pub(super) async fn routes(policy: Policy, key: Option<&str>) -> Result<Router> {
    let gateway_key = new_key();
    let mut settings = GatewayConfig::default();
    settings.port = 0;
    settings.store = StoreKind::Memory;
    settings.retention_mb = Some(REMEMBERED_MB);
    settings.admin_key = Some(new_key());
    settings.api_key = Some(gateway_key.clone());
    let gateway = Gateway::start(settings).await?;
    gateway.set_policy(policy);
    let chat = Chat {
        gateway,
        gateway_key,
        client: reqwest::Client::builder().no_proxy().build()?,
        key: key.map(digest),
    };
    Ok(Router::new()
        .route("/v1/{*rest}", any(answer))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(chat)))
}

async fn answer(
    State(chat): State<Arc<Chat>>,
    method: Method,
    uri: Uri,
    mut headers: HeaderMap,
    body: Bytes,
) -> Response {
    if let Some(refusal) = chat.refusal(&headers) {
        return refusal;
    }
    let session = match serde_json::from_slice(&body) {
        Ok(request) if !refers_to_response(&request) => {
            format!("/sessions/{:016x}", opening_hash(&request))
        }
        _ => String::new(),
    };

    for name in [
        "host",
        "authorization",
        "x-api-key",
        "content-length",
        "transfer-encoding",
    ] {
        headers.remove(name);
    }
    let url = format!("{}{session}{}", chat.gateway.url(), uri.path());
    let call = chat
        .client
        .request(method, url)
        .headers(headers)
        .bearer_auth(&chat.gateway_key);
    match call.body(body).send().await {
        Ok(response) => axum::http::Response::from(response).map(Body::new),
        Err(error) => refuse(StatusCode::BAD_GATEWAY, &error.to_string()),
    }
}

/// A call that names no session may refer to a response of any session, and goes on in that one.
fn refers_to_response(request: &Map<String, Value>) -> bool {
    let previous = request.get("previous_response_id");
    let items = request.get("input").and_then(Value::as_array);
    let is_reference = |item: &Value| item["type"] == "item_reference";
    previous.is_some_and(Value::is_string) || items.is_some_and(|it| it.iter().any(is_reference))
}

/// Calls that open alike share a session, so that a later turn finds the ids of the one before.
fn opening_hash(request: &Map<String, Value>) -> u64 {
    let messages = request
        .get("messages")
        .or(request.get("input"))
        .unwrap_or(&Value::Null);
    let first = messages
        .as_array()
        .and_then(|all| all.iter().find(|it| it["role"] == "user"));
    let mut hasher = DefaultHasher::new();
    first
        .map_or(messages, |message| &message["content"])
        .to_string()
        .hash(&mut hasher);
    hasher.finish()
}

impl Chat {
    fn refusal(&self, headers: &HeaderMap) -> Option<Response> {
        let text = |name: &str| {
            headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .unwrap_or_default()
        };
        let Some(key) = self.key else {
            // Any page could otherwise drive a server on its visitor's loopback.
            let message = "a server without a key takes no browser's requests";
            return headers
                .contains_key(header::ORIGIN)
                .then(|| refuse(StatusCode::FORBIDDEN, message));
        };
        let given = [
            text("authorization").trim_start_matches("Bearer "),
            text("x-api-key"),
        ];
        let is_known = given.into_iter().any(|given| digest(given) == key);
        (!is_known).then(|| {
            refuse(
                StatusCode::UNAUTHORIZED,
                "send this server's key as your API key",
            )
        })
    }
}

fn refuse(status: StatusCode, message: &str) -> Response {
    (status, axum::Json(json!({"error": {"message": message}}))).into_response()
}

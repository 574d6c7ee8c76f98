//! A client for the gateway's management routes.

use anyhow::{Context, Result, bail};
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::routes::path::encode;
use crate::trace::Trace;

/// Makes sessions and reads their traces.
#[derive(Clone)]
pub struct GatewayClient {
    http: reqwest::Client,
    url: String,
    admin_key: Option<String>,
}

/// What an agent needs to make calls in a session.
#[derive(Clone, Deserialize)]
#[non_exhaustive]
pub struct NewSession {
    /// The session's id.
    pub session_uid: String,
    /// The agent's `OPENAI_BASE_URL`.
    #[serde(rename = "url")]
    pub base_url: String,
    /// Reaches this session's inference routes and nothing else.
    pub api_key: String,
}

impl GatewayClient {
    /// A client for the gateway at `url`, such as `http://127.0.0.1:9090`.
    pub fn new(url: &str, admin_key: Option<String>) -> Result<Self> {
        let http = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self { http, url: url.trim_end_matches('/').to_owned(), admin_key })
    }

    /// Makes a session whose `sampling_params` replace those of its calls. Both values are objects, or null.
    pub async fn create_session(&self, uid: &str, metadata: Value, sampling_params: Value) -> Result<NewSession> {
        let body = json!({"session_uid": uid, "metadata": metadata, "sampling_params": sampling_params});
        let mut session: NewSession = self.send(self.request(Method::POST, "/sessions").json(&body)).await?;
        session.base_url.insert_str(0, &self.url);
        Ok(session)
    }

    /// Makes the session refuse later calls.
    pub async fn close_session(&self, uid: &str) -> Result<()> {
        self.send::<Value>(self.request(Method::POST, &format!("/sessions/{}/close", encode(uid)))).await.map(drop)
    }

    /// All of a session's traces, oldest first, with aborted and failed calls.
    pub async fn traces(&self, uid: &str) -> Result<Vec<Trace>> {
        self.send(self.request(Method::GET, &format!("/sessions/{}/traces?status=all", encode(uid)))).await
    }

    /// The version that was last set.
    pub async fn weight_version(&self) -> Result<Option<i64>> {
        let reply: Value = self.send(self.request(Method::GET, "/admin/weight_version")).await?;
        Ok(reply["weight_version"].as_i64())
    }

    /// Sets the version that new traces carry, unless their reply names one.
    pub async fn set_weight_version(&self, version: i64) -> Result<()> {
        let request = self.request(Method::POST, "/admin/weight_version").json(&json!({"weight_version": version}));
        self.send::<Value>(request).await.map(drop)
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.url));
        match &self.admin_key {
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }

    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let response = request.send().await.with_context(|| format!("cannot reach the gateway at {}", self.url))?;
        let status = response.status();
        let body = response.bytes().await.context("the gateway's reply broke off")?;
        if !status.is_success() {
            let error: Value = serde_json::from_slice(&body).unwrap_or_default();
            bail!("the gateway answered {status}: {}", error["error"]["message"].as_str().unwrap_or("no reason given"));
        }
        serde_json::from_slice(&body).context("cannot read the gateway's reply")
    }
}

//! HTTP to a worker. Every way in which that can fail comes back as an error for the client.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Body;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Sleep;

use super::{Worker, refusal};
use crate::error::ApiError;
use crate::limits::MAX_REPLY_BYTES;

const JSON: HeaderValue = HeaderValue::from_static("application/json");
/// A shorter key is not hidden in error messages, where it would match ordinary words.
const MIN_HIDDEN_KEY_BYTES: usize = 4;

/// A successful response whose body is still to be read.
/// Dropping it makes the worker stop generating.
pub(crate) struct Incoming {
    pub content_type: Option<HeaderValue>,
    body: hyper::body::Incoming,
    worker_id: Arc<str>,
    timeout: Duration,
    /// This fires once the worker has sent nothing for `timeout`.
    silence: Pin<Box<Sleep>>,
}

impl Worker {
    pub async fn get(&self, url: &str) -> Result<Incoming, ApiError> {
        self.send(Method::GET, url, None, Bytes::new()).await
    }

    pub async fn post(&self, url: &str, json: impl Into<Bytes>) -> Result<Incoming, ApiError> {
        self.send(Method::POST, url, Some(JSON), json.into()).await
    }

    pub(super) async fn get_bytes(&self, url: &str) -> Result<Bytes, ApiError> {
        self.get(url).await?.whole().await
    }

    pub async fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<T, ApiError> {
        let body = self.get_bytes(url).await?;
        serde_json::from_slice(&body).map_err(|error| {
            ApiError::upstream(format!("the reply of {url} cannot be read: {error}"))
        })
    }

    /// Posts a request whose status is its whole answer.
    pub async fn command(&self, url: &str, body: Value) -> Result<(), ApiError> {
        let mut request =
            self.build_request(Method::POST, url, Some(JSON), body.to_string().into())?;
        // After an error, vLLM hangs up without a word, so the next command could be lost on this
        // connection.
        let close = HeaderValue::from_static("close");
        request.headers_mut().insert(header::CONNECTION, close);
        self.exchange(request).await?.whole().await?;
        Ok(())
    }

    pub async fn post_for_json(
        &self,
        url: &str,
        json: impl Into<Bytes>,
    ) -> Result<Value, ApiError> {
        let body = self.post(url, json).await?.whole().await?;
        serde_json::from_slice(&body).map_err(|error| {
            ApiError::upstream(format!("worker {}'s reply is not JSON: {error}", self.id))
        })
    }

    /// Sends a request and waits for the head of its response. Any status but 2xx is an error.
    pub async fn send(
        &self,
        method: Method,
        url: &str,
        content_type: Option<HeaderValue>,
        body: Bytes,
    ) -> Result<Incoming, ApiError> {
        let request = self.build_request(method, url, content_type, body)?;
        self.exchange(request).await
    }

    async fn exchange(&self, request: http::Request<Full<Bytes>>) -> Result<Incoming, ApiError> {
        let mut silence = Box::pin(tokio::time::sleep(self.timeout));
        let response = tokio::select! {
            biased;
            response = self.client.request(request) => response,
            () = &mut silence => return Err(timed_out(&self.id, self.timeout)),
        };
        let (mut head, body) = match response {
            Ok(response) => response.into_parts(),
            Err(error) => {
                if error.is_connect() {
                    self.set_healthy(false);
                }
                return Err(no_answer(&self.id, error.into()));
            }
        };

        let incoming = Incoming {
            content_type: head.headers.remove(header::CONTENT_TYPE),
            body,
            worker_id: self.id.as_str().into(),
            timeout: self.timeout,
            silence,
        };
        if head.status.is_success() {
            return Ok(incoming);
        }

        let body = incoming.whole().await.unwrap_or_default();
        let mut error = self.error(head.status, &body);
        error.retry_after = head.headers.remove(header::RETRY_AFTER);
        Err(error)
    }

    /// Builds a request with none of the client's headers, since any of them may hold its key.
    fn build_request(
        &self,
        method: Method,
        url: &str,
        content_type: Option<HeaderValue>,
        body: Bytes,
    ) -> Result<http::Request<Full<Bytes>>, ApiError> {
        let mut request = http::Request::builder().method(method).uri(url);
        if let Some(content_type) = content_type {
            request = request.header(header::CONTENT_TYPE, content_type);
        }
        if let Some(key) = &self.config.api_key {
            request = request.header(header::AUTHORIZATION, format!("Bearer {key}"));
        }
        request
            .body(Full::new(body))
            .map_err(|error| ApiError::invalid(error.to_string()))
    }

    /// The client's error for an error that this worker sent.
    pub fn error(&self, status: StatusCode, body: &[u8]) -> ApiError {
        let mut text = String::from_utf8_lossy(body);
        // Some servers quote the key that they refuse.
        if let Some(key) = &self.config.api_key
            && key.len() >= MIN_HIDDEN_KEY_BYTES
        {
            text = text.replace(key, "[the worker's key]").into();
        }
        refusal::to_error(status, &text)
    }
}

impl Incoming {
    /// The next piece of the body, or `None` at its end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, ApiError> {
        let deadline = tokio::time::Instant::now() + self.timeout;
        self.silence.as_mut().reset(deadline);
        let frame = tokio::select! {
            biased;
            frame = self.body.frame() => frame,
            () = &mut self.silence => return Err(timed_out(&self.worker_id, self.timeout)),
        };
        match frame {
            Some(Ok(frame)) => Ok(Some(frame.into_data().unwrap_or_default())),
            Some(Err(error)) => Err(broke_off(&self.worker_id, error.into())),
            None => Ok(None),
        }
    }

    /// Reads the rest of the body.
    pub async fn whole(mut self) -> Result<Bytes, ApiError> {
        // Most bodies come in one piece, which needs no copy.
        let first = self.chunk().await?.unwrap_or_default();
        if self.body.is_end_stream() {
            return Ok(first);
        }

        let announced = self.body.size_hint().lower() as usize;
        let mut body = Vec::with_capacity(first.len() + announced.min(MAX_REPLY_BYTES));
        body.extend_from_slice(&first);
        while let Some(chunk) = self.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_REPLY_BYTES {
                return Err(ApiError::upstream(format!(
                    "a worker's reply is larger than {} MiB",
                    MAX_REPLY_BYTES >> 20
                )));
            }
        }
        Ok(body.into())
    }

    /// Reads what follows a stream's last event, so that the connection can be used again.
    pub fn finish(self) {
        tokio::spawn(tokio::time::timeout(Duration::from_secs(1), self.whole()));
    }
}

fn no_answer(worker: &str, cause: anyhow::Error) -> ApiError {
    ApiError::upstream(format!("worker {worker} did not answer: {cause:#}"))
}

fn broke_off(worker: &str, cause: anyhow::Error) -> ApiError {
    ApiError::upstream(format!("worker {worker}'s reply broke off: {cause:#}"))
}

fn timed_out(worker: &str, timeout: Duration) -> ApiError {
    let message = format!(
        "worker {worker} was silent for {} s (`worker_timeout`)",
        timeout.as_secs_f64()
    );
    ApiError::new(StatusCode::GATEWAY_TIMEOUT, "worker_timeout", message)
}

//! Agents and evaluators behind a URL, for programs that are too slow to start for each rollout.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use reqwest::{Body, Response, StatusCode, Url};
use rllm_trainer_core::internal::room::{Readers, SMALL_BYTES, Turn};
use rllm_trainer_core::internal::{AgentForm, Prompts};
use rllm_trainer_core::{
    AgentConfig, AgentFlow, Episode, EvalOutput, Evaluator, GroupEvaluator, Retry, Task,
    async_trait,
};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::evaluator_input::{self, EvaluatorInput};
use crate::{episode, size, verdict};

/// An error quotes this much of the end of a failed reply.
const QUOTED_BYTES: usize = 2000;
const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A service asks for a retry with 503. A proxy in front of one that is down answers the others.
const UNAVAILABLE: [StatusCode; 3] = [
    StatusCode::BAD_GATEWAY,
    StatusCode::SERVICE_UNAVAILABLE,
    StatusCode::GATEWAY_TIMEOUT,
];

pub(crate) struct Service {
    url: Url,
    /// The URL's host and port.
    address: String,
    client: reqwest::Client,
    readers: Readers,
}

/// A service's reply. A large one holds its turn until it is dropped.
struct Reply<'a> {
    text: String,
    _turn: Turn<'a>,
}

impl Service {
    /// Makes sure that something listens at `url`.
    pub async fn connect(url: &str) -> Result<Self> {
        let url = Url::parse(url).context("its URL is not valid")?;
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or(80);
        let address = format!("{host}:{port}");
        probe(&address)
            .await
            .with_context(|| format!("nothing answers at {address}"))?;

        // Simple servers close idle connections without a word, and a rollout outweighs a
        // handshake.
        let client = reqwest::Client::builder()
            .no_proxy()
            .pool_max_idle_per_host(0)
            .build()?;
        Ok(Self {
            url,
            address,
            client,
            readers: Readers::default(),
        })
    }

    async fn post(&self, body: Value) -> Result<Reply<'_>> {
        let sent = self.client.post(self.url.clone()).json(&body).send().await;
        self.receive(sent).await
    }

    async fn judge(&self, input: EvaluatorInput) -> Result<EvalOutput> {
        // Simple servers read a body only by its `Content-Length`.
        let length = input.length().await;
        let mut url = self.url.clone();
        for _ in 0..MAX_REDIRECTS {
            let chunks = futures::stream::iter(input.chunks().map(Ok::<_, Infallible>));
            let request = self
                .client
                .post(url)
                .header(CONTENT_TYPE, "application/json")
                .header(CONTENT_LENGTH, length)
                .body(Body::wrap_stream(chunks));
            let sent = request.send().await;
            match sent.as_ref().ok().and_then(redirection) {
                Some(next) => url = self.with_credentials(next),
                None => return verdict::parse(&self.receive(sent).await?.text),
            }
        }
        bail!("it redirected the request {MAX_REDIRECTS} times")
    }

    /// A redirection within the service keeps the user and the password of its URL.
    fn with_credentials(&self, mut url: Url) -> Url {
        if url.origin() == self.url.origin() {
            // These fail only for a URL without a host.
            let _ = url.set_username(self.url.username());
            let _ = url.set_password(self.url.password());
        }
        url
    }

    async fn receive(&self, sent: reqwest::Result<Response>) -> Result<Reply<'_>> {
        // Errors leave the URL out, since it may hold a secret.
        let response = match sent {
            Ok(response) => response,
            Err(error) => return Err(self.explain(error.without_url()).await),
        };
        let status = response.status();
        let reply = read_reply(response, &self.readers).await?;
        if !status.is_success() {
            let start = reply.text.len().saturating_sub(QUOTED_BYTES);
            let end = &reply.text[reply.text.ceil_char_boundary(start)..];
            let error = anyhow!("it answered {status}: {}", end.trim());
            if UNAVAILABLE.contains(&status) {
                return Err(error.context(Retry));
            }
            return Err(error);
        }
        Ok(reply)
    }

    /// Simple servers drop the connection when a handler raises. But if the whole service is gone,
    /// it took every rollout with it, and no reply is to blame.
    async fn explain(&self, error: reqwest::Error) -> anyhow::Error {
        let error = anyhow::Error::new(error);
        match probe(&self.address).await {
            Ok(_) => error,
            Err(_) => error.context("its service is down").context(Retry),
        }
    }
}

/// Returns where a request must be sent again. reqwest cannot do that with a streamed body.
fn redirection(response: &Response) -> Option<Url> {
    if !matches!(response.status().as_u16(), 307 | 308) {
        return None;
    }
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    response.url().join(location).ok()
}

async fn probe(address: &str) -> std::io::Result<TcpStream> {
    tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await?
}

/// A service that has begun its reply got through its work. It may have tired of waiting for us.
fn cut_off(error: reqwest::Error) -> anyhow::Error {
    anyhow::Error::new(error.without_url())
        .context("its reply broke off")
        .context(Retry)
}

async fn read_reply(mut response: reqwest::Response, readers: &Readers) -> Result<Reply<'_>> {
    const TOO_LARGE: &str = "cannot read its reply";
    size::check_text(response.content_length().unwrap_or(0)).context(TOO_LARGE)?;
    let mut body = Vec::new();
    let mut turn = None;
    while let Some(chunk) = response.chunk().await.map_err(cut_off)? {
        let length = body.len() + chunk.len();
        size::check_text(length as u64).context(TOO_LARGE)?;
        if length > SMALL_BYTES && turn.is_none() {
            turn = readers.turn().await;
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Reply {
        text: String::from_utf8_lossy(&body).into_owned(),
        _turn: turn,
    })
}

#[async_trait]
impl AgentFlow for Service {
    fn form(&self) -> AgentForm {
        AgentForm::Service
    }

    async fn run(&self, task: &Task, config: &AgentConfig) -> Result<Episode> {
        let reply = self.post(json!({"task": task, "config": config})).await?;
        episode::parse(reply.text)
            .await
            .context("cannot read its reply")
    }
}

#[async_trait]
impl Evaluator for Service {
    async fn evaluate(&self, task: &Task, episode: &Episode) -> Result<EvalOutput> {
        self.judge(EvaluatorInput::new(task, episode)).await
    }

    async fn evaluate_compact(
        &self,
        episode: &Episode,
        prompts: &Arc<Prompts>,
    ) -> Result<EvalOutput> {
        self.judge(EvaluatorInput::with_prompts(episode, prompts))
            .await
    }
}

#[async_trait]
impl GroupEvaluator for Service {
    async fn evaluate_group(&self, task: &Task, episodes: &[&Episode]) -> Result<Vec<EvalOutput>> {
        let reply = self.post(evaluator_input::of_group(task, episodes)).await?;
        verdict::parse_list(&reply.text)
    }
}

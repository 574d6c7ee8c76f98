//! A teacher behind vLLM, which scores a row as the prompt of a call.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use backon::{ExponentialBuilder, Retryable};
use futures::{StreamExt, TryStreamExt};
use rllm_gateway::ChatTokenizer;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::backend::{Logprobs, Row};

const KEY_VARIABLE: &str = "RLLM_TEACHER_API_KEY";
const ROWS_IN_FLIGHT: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(600);
/// With pauses that double from a second, a server has about four minutes to come back.
const RETRIES: usize = 9;
/// This many of the student's tokens go into the text by which the tokenizers are compared.
const PROBED_TOKENS: usize = 500;

pub(crate) struct Server {
    client: reqwest::Client,
    /// It has no `/v1`.
    url: String,
    key: Option<String>,
    model: String,
    /// Its context length, if it says.
    pub context: Option<usize>,
}

#[derive(Deserialize)]
struct Completion {
    choices: [Choice; 1],
}

#[derive(Deserialize)]
struct Choice {
    /// For each token but the first, its logprob under its id.
    prompt_logprobs: Vec<Option<HashMap<u32, Score>>>,
}

#[derive(Deserialize)]
struct Score {
    logprob: f32,
}

impl Server {
    pub async fn connect(
        url: &str,
        tokenizer: &ChatTokenizer,
        vocabulary: &HashMap<String, u32>,
    ) -> Result<Self> {
        let mut server = Self {
            client: reqwest::Client::builder().timeout(TIMEOUT).build()?,
            url: url.trim_end_matches('/').trim_end_matches("/v1").into(),
            key: std::env::var(KEY_VARIABLE).ok(),
            model: String::new(),
            context: None,
        };
        let models: Value = server
            .send(server.client.get(format!("{}/v1/models", server.url)))
            .await?;
        server.model = models["data"][0]["id"]
            .as_str()
            .context("it lists no model")?
            .into();
        let context = models["data"][0]["max_model_len"].as_u64();
        server.context = context.map(|tokens| tokens as usize);

        // The last tokens are the special ones, in which related models differ most.
        let mut tokens = Vec::from_iter(vocabulary);
        tokens.sort_by_key(|(_, id)| std::cmp::Reverse(**id));
        let spread = tokens
            .iter()
            .step_by(tokens.len().div_ceil(PROBED_TOKENS).max(1));
        let probed = tokens.iter().take(PROBED_TOKENS / 10).chain(spread);
        let text: String = probed.map(|(token, _)| format!("{token} ")).collect();
        for text in Vec::from_iter(text.split_inclusive(' '))
            .chunks(50)
            .map(<[&str]>::concat)
        {
            let request =
                json!({"model": server.model, "prompt": text, "add_special_tokens": false});
            let theirs: Value = server.post("tokenize", &request).await?;
            ensure!(
                theirs["tokens"] == json!(tokenizer.encode(&text)?),
                "it has another tokenizer than the model"
            );
        }
        Ok(server)
    }

    pub async fn score(&self, rows: &[Row]) -> Result<Logprobs> {
        // Its logprobs cover all tokens, and the student's only those that the grammar allowed.
        ensure!(
            rows.iter().all(|row| row.grammars.is_empty()),
            "a server cannot score a reply under its schema or forced call; give --teacher a \
             model to load on this machine"
        );
        let requests: Vec<_> = rows.iter().map(|row| self.score_row(row)).collect();
        futures::stream::iter(requests)
            .buffered(ROWS_IN_FLIGHT)
            .try_collect()
            .await
    }

    async fn score_row(&self, row: &Row) -> Result<Vec<f32>> {
        let request = json!({"model": self.model, "prompt": row.tokens, "max_tokens": 1, "prompt_logprobs": 0});
        let ask = || self.post::<Completion>("v1/completions", &request);
        let patience = ExponentialBuilder::new().with_max_times(RETRIES);
        let [choice] = ask.retry(patience).when(is_outage).await?.choices;
        let logprob_at = |position: usize| {
            let scores = choice.prompt_logprobs.get(position)?.as_ref()?;
            Some(scores.get(&row.tokens[position])?.logprob)
        };
        let logprobs: Option<_> = row
            .targets
            .iter()
            .map(|target| logprob_at(target.position))
            .collect();
        logprobs.context("it did not give a logprob for each token")
    }

    async fn post<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        self.send(self.client.post(format!("{}/{path}", self.url)).json(body))
            .await
    }

    async fn send<T: DeserializeOwned>(&self, mut request: reqwest::RequestBuilder) -> Result<T> {
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let response = request.send().await?;
        if let Err(error) = response.error_for_status_ref() {
            let text = response.text().await.unwrap_or_default();
            return Err(anyhow::Error::new(error).context(format!("it says: {text:.500}")));
        }
        let body = response.bytes().await?;
        serde_json::from_slice(&body).context("its reply is not vLLM's")
    }
}

fn is_outage(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<reqwest::Error>();
    error.is_some_and(|error| {
        error
            .status()
            .is_none_or(|status| status.is_server_error() || status == 429)
    })
}

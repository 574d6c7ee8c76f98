//! The built-in group evaluator, which asks a model to score a task's rollouts side by side.

mod prompt;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::StatusCode;
use rllm_trainer_core::{Episode, EvalOutput, GroupEvaluator, Task, TrainConfig, async_trait};
use serde::Deserialize;
use serde_json::{Value, json};

const OPENAI: &str = "https://api.openai.com/v1";
/// The waits before each further attempt at a request that the server is too busy for.
const WAITS: [Duration; 3] = [
    Duration::from_secs(1),
    Duration::from_secs(4),
    Duration::from_secs(16),
];

pub(crate) struct Judge {
    client: reqwest::Client,
    url: String,
    api_key: Option<String>,
    model: String,
    rubric: Option<String>,
    /// If the run has an evaluator too, that says which rollouts are correct.
    decides_correctness: bool,
}

#[derive(Deserialize)]
struct Scores {
    scores: Vec<Score>,
}

#[derive(Deserialize)]
struct Score {
    rollout: usize,
    #[serde(default)]
    reason: String,
    score: f64,
    #[serde(default)]
    solved: bool,
}

impl Judge {
    pub fn new(config: &TrainConfig) -> Result<Self> {
        let judge = &config.judge;
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let mut api_key = variable("RLLM_JUDGE_API_KEY");
        let base_url = judge.base_url.clone().unwrap_or_else(|| {
            // OpenAI's key goes only where the user's own OpenAI client would send it.
            api_key = api_key.take().or(variable("OPENAI_API_KEY"));
            variable("OPENAI_BASE_URL").unwrap_or(OPENAI.into())
        });
        reqwest::Url::parse(&base_url).context("`judge.base_url` is not a URL")?;
        Ok(Self {
            client: reqwest::Client::new(),
            url: format!("{}/chat/completions", base_url.trim_end_matches('/')),
            api_key,
            model: judge.model.clone().context("it needs `judge.model`")?,
            rubric: judge.rubric.clone(),
            decides_correctness: config.evaluator.is_none(),
        })
    }

    /// Returns the text of the model's reply.
    async fn ask(&self, messages: Value) -> Result<String> {
        let mut body = json!({"model": self.model, "messages": messages, "response_format": prompt::response_format()});
        let mut waits = WAITS.into_iter();
        loop {
            let mut request = self.client.post(&self.url).json(&body);
            if let Some(key) = &self.api_key {
                request = request.bearer_auth(key);
            }
            let response = request.send().await.map_err(reqwest::Error::without_url)?;
            let status = response.status();
            let text = response.text().await.map_err(reqwest::Error::without_url)?;
            if status.is_success() {
                let reply: Value =
                    serde_json::from_str(&text).context("the judge's reply is not JSON")?;
                let content = reply["choices"][0]["message"]["content"].as_str();
                return Ok(content.context("the judge's reply has no text")?.into());
            }

            let is_busy = status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error();
            let fields = body.as_object_mut().context("the request is an object")?;
            if is_busy && let Some(wait) = waits.next() {
                tokio::time::sleep(wait).await;
            // Not every server takes a schema, and the prompt describes the form too.
            } else if status != StatusCode::BAD_REQUEST
                || fields.remove("response_format").is_none()
            {
                bail!("the judge answered {status}: {:.500}", text.trim());
            }
        }
    }
}

#[async_trait]
impl GroupEvaluator for Judge {
    async fn evaluate_group(&self, task: &Task, episodes: &[&Episode]) -> Result<Vec<EvalOutput>> {
        let reply = self
            .ask(prompt::messages(self.rubric.as_deref(), task, episodes))
            .await?;
        let scores = read_scores(&reply, episodes.len());
        let scores =
            scores.with_context(|| format!("cannot read the judge's reply {reply:.300}"))?;
        let mut outputs = Vec::new();
        for score in scores {
            let mut output = EvalOutput::from(score.score);
            output.is_correct = self.decides_correctness.then_some(score.solved);
            output.reason = Some(score.reason);
            outputs.push(output);
        }
        Ok(outputs)
    }
}

/// The whole answer must be the scores. Searching it for JSON could find a rollout's own, quoted.
fn read_scores(reply: &str, rollouts: usize) -> Result<Vec<Score>> {
    let mut answer = reply.trim();
    if !answer.starts_with(['{', '`']) {
        answer = answer.rsplit("</think>").next().unwrap_or(answer).trim();
    }
    let json = answer.trim_matches('`').trim_start_matches("json");
    let Scores { mut scores } = serde_json::from_str(json)?;
    scores.sort_by_key(|score| score.rollout);
    ensure!(
        scores.iter().map(|score| score.rollout).eq(1..=rollouts),
        "it must score each of the {rollouts} rollouts once"
    );
    ensure!(
        scores
            .iter()
            .all(|score| (0.0..=1.0).contains(&score.score)),
        "a score is not from 0 to 1"
    );
    Ok(scores)
}

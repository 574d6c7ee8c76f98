//! Finds out by experiment whether a server samples what the trainer trains.
//!
//! Names would not show it: one model has many paths, and any model can be served under any name.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rllm_gateway::internal::InferenceServer;
use rllm_gateway::{ChatTokenizer, LogprobKind, SampleRequest, SampledToken};

use crate::backend::{Backend, Batch, GrammarSpan, Row, Target, Weights};
use crate::metrics::mean;

/// It stops in mid-sentence, so that a model is unsure of what follows.
const TEXT: &str =
    "In 1987 the baker of a small harbour town sold 24 loaves a day. One morning she";
const REPLIES: u64 = 4;
const REPLY_TOKENS: usize = 16;
/// In the mean logprob, bf16 differs from f32 by about 0.04, and another model by 0.5 or more.
const LARGEST_GAP: f64 = 0.2;
/// Doubling the temperature lowers the likeliest token's logprob by more than this.
const TEMPERATURE_EFFECT: f64 = 0.15;

/// It forces some tokens and leaves others to the model.
const SCHEMA: &str = r#"{"type": "object", "required": ["sold", "why"], "properties":
    {"sold": {"type": "integer", "maximum": 99, "minimum": 0}, "why": {"type": "string"}}}"#;

/// A prompt to try servers with.
pub(super) struct Probe {
    prompt: Vec<u32>,
    stop_tokens: Vec<u32>,
}

impl Probe {
    pub fn new(tokenizer: &ChatTokenizer) -> Result<Self> {
        Ok(Self {
            prompt: tokenizer.encode(TEXT)?,
            stop_tokens: tokenizer.stop_tokens().to_vec(),
        })
    }

    pub async fn check_tokenizer(&self, server: &InferenceServer) -> Result<()> {
        let ids = server
            .tokenize(TEXT)
            .await
            .context("cannot try its tokenizer")?;
        ensure!(
            ids == self.prompt,
            "its tokenizer is not that of --model; start it with the same model, and no other \
             --tokenizer"
        );
        Ok(())
    }

    /// Compares the logprobs of a few replies with those that the trainer's `weights` give them.
    pub async fn check_agreement(
        &self,
        server: &InferenceServer,
        adapter: Option<&str>,
        backend: &dyn Backend,
        weights: Weights,
    ) -> Result<()> {
        let request = SampleRequest::new(self.prompt.clone(), REPLY_TOKENS);
        let replies = sample_several(server, adapter, &request).await?;
        let gap = gap(&request, &replies, backend, weights).await;
        let gap = gap.context("its replies do not fit --model; start it with the same model")?;
        ensure!(
            gap <= LARGEST_GAP,
            "it serves another model than --model: their logprobs differ by {gap:.2} a token. \
             Start it with the same model"
        );
        Ok(())
    }

    /// Checks that the server's logprobs under a grammar are those that training finds again.
    pub async fn check_grammars(
        &self,
        server: &InferenceServer,
        adapter: Option<&str>,
        backend: &dyn Backend,
    ) -> Result<()> {
        let ends: Vec<String> = self.stop_tokens.iter().map(u32::to_string).collect();
        let ends = ends.join(",");
        let mut request = SampleRequest::new(self.prompt.clone(), REPLY_TOKENS);
        request.stop_tokens = self.stop_tokens.clone();
        request.grammar = Some(format!("start: reply <[{ends}]>\nreply: %json {SCHEMA}\n"));
        let replies = sample_several(server, adapter, &request).await?;
        let gap = gap(&request, &replies, backend, Weights::Current).await?;
        ensure!(
            gap <= LARGEST_GAP,
            "its logprobs under a grammar differ from the trainer's by {gap:.2} a token"
        );
        Ok(())
    }

    /// No route says which kind a server was started with, so the likeliest token is drawn twice.
    pub async fn logprob_kind(
        &self,
        server: &InferenceServer,
        adapter: Option<&str>,
    ) -> Result<LogprobKind> {
        let at_one = self.likeliest_logprob(server, adapter, 1.0).await?;
        if at_one == 0.0 {
            // It is the only token that is left after top-p.
            return Ok(LogprobKind::Processed);
        }
        let at_two = self.likeliest_logprob(server, adapter, 2.0).await?;
        if at_one - at_two > TEMPERATURE_EFFECT {
            Ok(LogprobKind::Tempered)
        } else {
            Ok(LogprobKind::Raw)
        }
    }

    async fn likeliest_logprob(
        &self,
        server: &InferenceServer,
        adapter: Option<&str>,
        temperature: f64,
    ) -> Result<f64> {
        let mut request = SampleRequest::new(self.prompt.clone(), 1);
        request.temperature = temperature;
        // SGLang takes a top-k of 1 for greedy sampling, to which it applies no temperature.
        request.top_p = 1e-6;
        let reply = sample(server, adapter, &request).await?;
        Ok(reply.first().context("it sampled no token")?.logprob)
    }

    /// vLLM takes only some temperatures, and it is better to learn that before the first rollout.
    pub async fn check_temperature(
        &self,
        server: &InferenceServer,
        temperature: f64,
    ) -> Result<()> {
        let mut request = SampleRequest::new(self.prompt.clone(), 1);
        request.temperature = temperature;
        let sampled = sample(server, None, &request).await;
        sampled.with_context(|| format!("it cannot sample at a temperature of {temperature}"))?;
        Ok(())
    }
}

/// The mean difference between the logprobs of replies and those that `weights` give them.
async fn gap(
    request: &SampleRequest,
    replies: &[Vec<SampledToken>],
    backend: &dyn Backend,
    weights: Weights,
) -> Result<f64> {
    let rows = replies.iter().map(|reply| row(request, reply)).collect();
    let scored = backend
        .forward(Arc::new(Batch::new(rows, 1.0)), weights)
        .await?;
    let pairs = replies.iter().flatten().zip(scored.iter().flatten());
    let gaps = pairs.map(|(token, logprob)| (token.logprob - f64::from(*logprob)).abs());
    mean(gaps).context("it sampled no token")
}

fn row(request: &SampleRequest, reply: &[SampledToken]) -> Row {
    let mut row = Row::new(request.prompt.clone(), Vec::new());
    for token in reply {
        row.targets.push(Target::new(row.tokens.len(), 0.0, 0.0));
        row.tokens.push(token.id);
    }
    if let Some(grammar) = request.grammar.as_deref() {
        let positions = request.prompt.len()..row.tokens.len();
        row.grammars
            .push(GrammarSpan::new(positions, grammar.into()));
    }
    row
}

async fn sample_several(
    server: &InferenceServer,
    adapter: Option<&str>,
    request: &SampleRequest,
) -> Result<Vec<Vec<SampledToken>>> {
    let requests = (0..REPLIES).map(|seed| async move {
        let mut request = request.clone();
        request.seed = seed;
        sample(server, adapter, &request).await
    });
    futures::future::try_join_all(requests).await
}

async fn sample(
    server: &InferenceServer,
    adapter: Option<&str>,
    request: &SampleRequest,
) -> Result<Vec<SampledToken>> {
    let mut tokens = server.sample(adapter, request).await?;
    let mut reply = Vec::new();
    while let Some(token) = tokens.next().await? {
        reply.push(token);
    }
    Ok(reply)
}

//! One sequence that a worker samples, through the route on which it takes token ids.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use crate::call::{Choice, MISSING_LOGPROB, Record};
use crate::config::WorkerKind;
use crate::error::ApiError;
use crate::sampler::{Finish, SampleRequest, SampledToken};
use crate::upstream::proxy::{Raw, Reading, Relay, llamacpp};
use crate::wire::CompletionRoute;
use crate::workers::{Worker, lower_limit};

/// The settings that every server names alike. All are given, since servers fill in the model's
/// defaults or their own.
#[derive(Serialize)]
struct CommonFields<'a> {
    prompt: &'a [u32],
    temperature: f64,
    top_p: f64,
    top_k: i64,
    min_p: f64,
    presence_penalty: f64,
    frequency_penalty: f64,
    seed: u64,
}

impl<'a> CommonFields<'a> {
    fn new(request: &'a SampleRequest, kind: WorkerKind) -> Self {
        let top_k = match request.top_k {
            Some(top_k) => top_k.min(1 << 30) as i64,
            None if kind == WorkerKind::Llamacpp => 0,
            None => -1,
        };
        Self {
            prompt: &request.prompt,
            temperature: request.temperature,
            top_p: request.top_p,
            top_k,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            // llama.cpp has 32 bits, and takes all ones for no seed.
            seed: request.seed % i32::MAX as u64,
        }
    }
}

/// The body for the Completions route of vLLM and SGLang.
#[derive(Serialize)]
struct CompletionsBody<'a> {
    #[serde(flatten)]
    common: CommonFields<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<&'a str>,
    max_tokens: usize,
    repetition_penalty: f64,
    stop_token_ids: &'a [u32],
    logprobs: u8,
    return_token_ids: bool,
    stream: bool,
    stream_options: StreamOptions,
    #[serde(skip_serializing_if = "Option::is_none")]
    structured_outputs: Option<StructuredOutputs<'a>>,
}

/// Only vLLM is given this, and only with llguidance as its engine.
#[derive(Serialize)]
struct StructuredOutputs<'a> {
    grammar: &'a str,
}

#[derive(Serialize)]
struct StreamOptions {
    include_usage: bool,
}

/// The body for llama.cpp's own route.
#[derive(Serialize)]
struct LlamacppBody<'a> {
    #[serde(flatten)]
    common: CommonFields<'a>,
    n_predict: usize,
    n_probs: u8,
    return_tokens: bool,
    repeat_penalty: f64,
}

/// The tokens of one sequence. The newest waits for what follows it, which may say that it was the
/// last.
pub(crate) struct TokenStream {
    /// It is `None` once all has arrived.
    relay: Option<Box<Relay<Raw>>>,
    record: Record,
    ready: VecDeque<SampledToken>,
    taken: usize,
    prompt: Vec<u32>,
}

impl TokenStream {
    /// Returns once the worker has begun its reply. Without a `model`, its base model answers.
    pub async fn start(
        worker: &Arc<Worker>,
        kind: WorkerKind,
        model: Option<&str>,
        request: &SampleRequest,
    ) -> Result<Self, ApiError> {
        match kind {
            WorkerKind::Vllm | WorkerKind::Sglang => {
                let ask = |limit| Self::from_completions(worker, kind, model, request, limit);
                match ask(request.max_tokens).await {
                    Err(error) => {
                        match lower_limit(&error, request.prompt.len(), request.max_tokens) {
                            Some(limit) => ask(limit).await,
                            None => Err(error),
                        }
                    }
                    started => started,
                }
            }
            WorkerKind::Llamacpp => Self::from_llamacpp(worker, request).await,
            WorkerKind::Openai => Err(ApiError::upstream(format!(
                "worker {} takes no token ids, as --tokenizer needs",
                worker.id
            ))),
        }
    }

    fn new(request: &SampleRequest) -> Self {
        Self {
            relay: None,
            record: Record::default(),
            ready: VecDeque::new(),
            taken: 0,
            prompt: request.prompt.clone(),
        }
    }

    async fn from_completions(
        worker: &Arc<Worker>,
        kind: WorkerKind,
        model: Option<&str>,
        request: &SampleRequest,
        max_tokens: usize,
    ) -> Result<Self, ApiError> {
        let body = CompletionsBody {
            common: CommonFields::new(request, kind),
            model,
            max_tokens,
            repetition_penalty: 1.0,
            stop_token_ids: &request.stop_tokens,
            logprobs: 0,
            return_token_ids: true,
            stream: true,
            stream_options: StreamOptions {
                include_usage: true,
            },
            structured_outputs: request
                .grammar
                .as_deref()
                .map(|grammar| StructuredOutputs { grammar }),
        };
        let body = serde_json::to_vec(&body).map_err(ApiError::internal)?;
        let url = worker.api_url() + CompletionRoute::Completions.path();
        let incoming = worker.post(&url, body).await?;
        let reading = Reading::new(Default::default(), 1, kind);

        let mut stream = Self::new(request);
        stream.relay = Some(Box::new(Relay::new(incoming, reading, Arc::clone(worker))));
        stream.read().await?;
        Ok(stream)
    }

    async fn from_llamacpp(worker: &Worker, request: &SampleRequest) -> Result<Self, ApiError> {
        let body = LlamacppBody {
            common: CommonFields::new(request, WorkerKind::Llamacpp),
            n_predict: request.max_tokens,
            n_probs: 1,
            return_tokens: true,
            repeat_penalty: 1.0,
        };
        let body = serde_json::to_vec(&body).map_err(ApiError::internal)?;
        let url = worker.root_url() + "/completion";
        let reply = worker.post_for_json(&url, body).await?;

        let mut stream = Self::new(request);
        stream.record.choices = vec![llamacpp_choice(worker, &request.prompt, &reply).await?];
        stream.take_in()?;
        Ok(stream)
    }

    /// The model that the worker says is answering.
    pub fn model(&self) -> &str {
        &self.record.model
    }

    /// The next token, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<SampledToken>, ApiError> {
        while self.ready.is_empty() && self.relay.is_some() {
            self.read().await?;
        }
        Ok(self.ready.pop_front())
    }

    async fn read(&mut self) -> Result<(), ApiError> {
        let Some(relay) = &mut self.relay else {
            return Ok(());
        };
        let has_ended = relay.read(&mut self.record).await?.is_empty();
        if has_ended && let Some(relay) = self.relay.take() {
            // A worker need not send the prompt back. If it does, the two are compared.
            for choice in &mut self.record.choices {
                if choice.prompt_ids.is_empty() {
                    choice.prompt_ids = self.prompt.clone();
                }
            }
            relay.end(&mut self.record);
        }
        self.take_in()
    }

    /// Makes ready the tokens that have arrived since the last call.
    fn take_in(&mut self) -> Result<(), ApiError> {
        let Some(choice) = self.record.choices.first() else {
            return Ok(());
        };
        let has_ended = self.relay.is_none();
        if let Some(fault) = fault_in_ids(choice, &self.prompt, has_ended) {
            return Err(ApiError::upstream(fault));
        }
        let ids = &choice.completion_ids;
        let available = if has_ended {
            ids.len()
        } else {
            ids.len().saturating_sub(1)
        };
        let finish = match choice.finish_reason.as_deref() {
            Some("stop") => Finish::Stop,
            _ => Finish::Length,
        };
        let has_all_logprobs = choice.logprobs.len() == ids.len();
        for position in self.taken..available {
            let logprob = if has_all_logprobs {
                choice.logprobs[position]
            } else {
                MISSING_LOGPROB
            };
            let is_last = position + 1 == ids.len();
            self.ready.push_back(SampledToken::new(
                ids[position],
                logprob,
                self.record.weight_version,
                is_last.then_some(finish),
            ));
        }
        self.taken = available;
        Ok(())
    }
}

/// Without whole ids there is no text either. A fault in the logprobs alone only marks the trace.
fn fault_in_ids(choice: &Choice, prompt: &[u32], has_ended: bool) -> Option<String> {
    if choice.untrainable.is_some() && choice.untrainable != choice.logprob_fault() {
        return choice.untrainable.clone();
    }
    if has_ended && choice.completion_ids.is_empty() {
        return Some("the worker returned no token ids".into());
    }
    if !choice.prompt_ids.is_empty() && choice.prompt_ids != prompt {
        return Some("the worker changed the prompt's token ids".into());
    }
    None
}

async fn llamacpp_choice(
    worker: &Worker,
    prompt: &[u32],
    reply: &Value,
) -> Result<Choice, ApiError> {
    let completion_ids = llamacpp::ids(&reply["tokens"]);
    let counted = reply["tokens_predicted"].as_u64();
    if counted.is_some_and(|counted| counted != completion_ids.len() as u64) {
        return Err(ApiError::upstream(format!(
            "worker {}'s token ids do not match its own count",
            worker.id
        )));
    }
    let given = &reply["completion_probabilities"];
    let entries = llamacpp::whole_logprobs(worker, prompt, &completion_ids, given).await?;
    let logprobs = entries
        .iter()
        .map(|entry| entry["logprob"].as_f64().unwrap_or(MISSING_LOGPROB));
    let finish_reason = if reply["stop_type"] == "limit" {
        "length"
    } else {
        "stop"
    };
    Ok(Choice {
        logprobs: logprobs.collect(),
        finish_reason: Some(finish_reason.into()),
        completion_ids,
        ..Choice::default()
    })
}

//! Answers a call from a token-level [`Sampler`]: renders the prompt, samples, and reads the reply as it comes.

mod reader;
mod request;
mod stop;
mod wire;

use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{BoxStream, SelectAll};

use self::reader::{Piece, Reader};
use self::request::Request;
use self::wire::Wire;
use crate::call::{Call, Choice};
use crate::chat::ChatTokenizer;
use crate::error::ApiError;
use crate::reply::{EventSource, Reply};
use crate::sampler::{SampleRequest, SampledToken, Sampler};

/// A model that the gateway samples from by token id.
#[derive(Clone)]
#[non_exhaustive]
pub struct Policy {
    /// The name in replies and traces. The one that a client asks for is not looked at.
    pub model: String,
    /// Renders prompts and reads replies.
    pub tokenizer: Arc<ChatTokenizer>,
    /// Continues them.
    pub sampler: Arc<dyn Sampler>,
    /// Longer prompts are refused, even if they fit the context.
    pub max_prompt_length: Option<usize>,
}

impl Policy {
    /// A policy that takes any prompt that fits the context.
    pub fn new(model: impl Into<String>, tokenizer: Arc<ChatTokenizer>, sampler: Arc<dyn Sampler>) -> Self {
        Self { model: model.into(), tokenizer, sampler, max_prompt_length: None }
    }

    fn check_prompt_length(&self, tokens: usize, qualifier: &str) -> Result<(), ApiError> {
        let context = self.sampler.context_length();
        let limit = self.max_prompt_length.unwrap_or(usize::MAX).min(context.saturating_sub(1));
        if tokens > limit {
            // Agents look for "maximum context length" to know that they should compact.
            return Err(ApiError::context_length(format!(
                "this model's maximum context length is {context} tokens and a prompt may take {limit}, \
                 but this one has {qualifier}{tokens}"
            )));
        }
        Ok(())
    }

    fn prompt(&self, request: &Request) -> Result<Vec<u32>, ApiError> {
        let text = self.tokenizer.render(&request.conversation)?;
        self.check_prompt_length(self.tokenizer.vocabulary.fewest_tokens(&text), "at least ")?;
        let ids = self.tokenizer.vocabulary.encode(&text)?;
        self.check_prompt_length(ids.len(), "")?;
        if ids.is_empty() {
            return Err(ApiError::invalid("the prompt is empty"));
        }
        Ok(ids)
    }
}

/// The tokens of one choice. `None` marks the end of the sampler's stream.
type Tokens = BoxStream<'static, (usize, Option<anyhow::Result<SampledToken>>)>;

struct Generation {
    call: Call,
    policy: Arc<Policy>,
    tokens: SelectAll<futures::stream::Abortable<Tokens>>,
    cancellers: Vec<futures::stream::AbortHandle>,
    readers: Vec<Reader>,
    wire: Wire,
    ended: bool,
}

pub(crate) async fn chat(mut call: Call, policy: Arc<Policy>, body: Bytes) -> Result<Reply, ApiError> {
    call.record.model = policy.model.clone();
    let (request, prompt) = match prepare(&call, Arc::clone(&policy), body).await {
        Ok(prepared) => prepared,
        Err(error) => return Err(call.fail(error).await),
    };
    let mut generation = Generation::start(call, policy, &request, prompt);
    if request.stream {
        // An error before the first token still gets its status code.
        let first = generation.next_events().await?;
        return Ok(generation.into_reply(first));
    }
    while !generation.is_finished() {
        generation.advance().await?;
    }
    let body = generation.wire.whole(&generation.call.record.choices, &generation.policy.tokenizer.vocabulary);
    generation.call.complete().await?;
    Ok(Reply::Json(body))
}

/// Parses and tokenizes away from the threads that serve connections.
async fn prepare(call: &Call, policy: Arc<Policy>, body: Bytes) -> Result<(Request, Vec<u32>), ApiError> {
    let slot = Arc::clone(&call.app.tokenizer_slots).acquire_owned().await.map_err(ApiError::internal)?;
    let settings = call.session.settings();
    let work = move || {
        let _slot = slot;
        let request = Request::parse(&body, &settings.sampling_params)?;
        let prompt = policy.prompt(&request)?;
        Ok((request, prompt))
    };
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

impl Generation {
    fn start(mut call: Call, policy: Arc<Policy>, request: &Request, prompt: Vec<u32>) -> Self {
        let wire = Wire::new(&call.id, &policy.model, request);
        call.record.response_id = Some(wire.id.clone());
        call.record.logprob_kind = Some(policy.sampler.logprob_kind());
        let (mut tokens, mut cancellers, mut readers) = (SelectAll::new(), Vec::new(), Vec::new());
        for index in 0..request.choices {
            let sampled = policy.sampler.sample(SampleRequest {
                prompt: prompt.clone(),
                max_tokens: request.max_tokens.min(policy.sampler.context_length() - prompt.len()),
                temperature: request.temperature,
                top_p: request.top_p,
                top_k: request.top_k,
                seed: request.seed.for_choice(index, &call.session, &prompt),
                stop_tokens: policy.tokenizer.stop_tokens.clone(),
            });
            let marked = sampled.map(Some).chain(futures::stream::iter([None])).map(move |token| (index, token));
            let (stream, canceller) = futures::stream::abortable(marked.boxed());
            tokens.push(stream);
            cancellers.push(canceller);
            readers.push(Reader::new(request));
            call.record.choices.push(Choice { prompt_ids: prompt.clone(), ..Choice::default() });
        }
        Self { call, policy, tokens, cancellers, readers, wire, ended: false }
    }

    fn is_finished(&self) -> bool {
        self.call.record.choices.iter().all(|choice| choice.finish_reason.is_some())
    }

    /// Takes in one token of any choice, and returns that choice and what the token adds to it.
    async fn advance(&mut self) -> Result<(usize, Vec<Piece>), ApiError> {
        let read = match self.tokens.next().await {
            Some((index, Some(Ok(token)))) => self.read(index, token).map(|pieces| (index, pieces)),
            Some((_, Some(Err(error)))) => Err(error.downcast().unwrap_or_else(ApiError::internal)),
            _ => Err(ApiError::upstream("the sampler stopped before the reply's end")),
        };
        match read {
            Ok(read) => Ok(read),
            Err(error) => Err(self.call.fail(error).await),
        }
    }

    fn read(&mut self, index: usize, token: SampledToken) -> Result<Vec<Piece>, ApiError> {
        let record = &mut self.call.record;
        record.weight_version = token.weight_version.or(record.weight_version);
        let choice = &mut record.choices[index];
        let pieces = self.readers[index].push(&self.policy.tokenizer.vocabulary, token, choice)?;
        if choice.finish_reason.is_some() {
            self.cancellers[index].abort();
        }
        Ok(pieces)
    }
}

impl EventSource for Generation {
    async fn next_events(&mut self) -> Result<Option<Bytes>, ApiError> {
        let mut events = Vec::new();
        while events.is_empty() && !self.ended {
            let (index, pieces) = self.advance().await?;
            let choices = &self.call.record.choices;
            self.wire.push_token(&mut events, index, &choices[index], pieces, &self.policy.tokenizer.vocabulary);
            if self.is_finished() {
                self.wire.push_end(&mut events, choices);
                self.ended = true;
                self.call.complete().await?;
            }
        }
        Ok(Some(Bytes::from(events)).filter(|events| !events.is_empty()))
    }
}

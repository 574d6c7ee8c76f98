//! A reply that is being sampled. Each token goes into the call's record, and from there into
//! events.

use std::collections::HashSet;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::{self, AbortHandle, Abortable, BoxStream, SelectAll};

use super::reader::Reader;
use super::request::{Input, Request};
use super::{Policy, Prepared};
use crate::budget::Share;
use crate::call::{Call, Choice, Constraint, Record};
use crate::error::ApiError;
use crate::reply::{Delta, EventSource, Part, Reply, ReplyEvent, TokenLogprob, TypedReply};
use crate::sampler::{Refusal, SampleRequest, SampledToken};
use crate::trace::{SamplingParams, TokenCounts};
use crate::upstream::cursor::ChoiceCursor;

pub(super) struct Generation {
    call: Call,
    policy: Arc<Policy>,
    /// The tokens of all choices, in the order in which they arrive.
    tokens: SelectAll<Abortable<BoxStream<'static, Sampled>>>,
    choices: Vec<ChoiceState>,
    wants_logprobs: bool,
    wants_usage: bool,
    wants_token_ids: bool,
    custom_tools: HashSet<String>,
    /// The events that the next batch starts with.
    unsent: Vec<ReplyEvent>,
    has_ended: bool,
    _share: Share,
}

struct Sampled {
    choice: usize,
    token: Result<SampledToken, ApiError>,
}

struct ChoiceState {
    reader: Reader,
    cursor: ChoiceCursor,
    sent_tokens: usize,
    /// Stops the sampler, which does not know of stop strings.
    canceller: AbortHandle,
}

impl Generation {
    pub fn start(mut call: Call, policy: Arc<Policy>, prepared: Prepared) -> Self {
        let Prepared {
            request,
            prompt,
            grammar,
            reader,
            ..
        } = &prepared;
        let id = call
            .record
            .response_id
            .get_or_insert_with(|| reply_id(request, &call.id));
        let started = ReplyEvent::Started {
            id: id.clone(),
            model: policy.model.clone(),
            prompt_ids: request.returns_token_ids.then(|| prompt.ids.clone()),
        };
        record_settings(&mut call.record, &policy, &prepared);

        let room = policy.sampler.context_length() - prompt.ids.len();
        let mut tokens = SelectAll::new();
        let mut choices = Vec::new();
        for index in 0..request.choices {
            let sampled = policy.sampler.sample(SampleRequest {
                prompt: prompt.ids.clone(),
                max_tokens: request.max_tokens.min(room),
                temperature: request.temperature,
                top_p: request.top_p,
                top_k: request.top_k,
                seed: request.seed.for_choice(index, &call.session, &prompt.ids),
                stop_tokens: policy.tokenizer.stop_tokens.clone(),
                grammar: grammar.as_ref().map(|grammar| grammar.text.clone()),
                session: Some(call.session.uid.clone()),
            });
            let (sampled, canceller) = stream::abortable(of_choice(index, sampled));
            tokens.push(sampled);
            choices.push(ChoiceState {
                reader: reader.clone(),
                cursor: ChoiceCursor::default(),
                sent_tokens: 0,
                canceller,
            });

            let mut choice = Choice {
                prompt_ids: prompt.ids.clone(),
                ..Choice::default()
            };
            if grammar.is_some() && !policy.sampler.grammars_are_replayed() {
                choice.untrainable = Some(Constraint::Grammar.fault());
            }
            call.record.choices.push(choice);
        }
        Self {
            call,
            policy,
            tokens,
            choices,
            wants_logprobs: request.logprobs,
            wants_usage: request.include_usage || !request.stream,
            wants_token_ids: request.returns_token_ids,
            custom_tools: request.custom_tools.clone(),
            unsent: vec![started],
            has_ended: false,
            _share: prepared.share,
        }
    }

    /// Waits for the first token, so that an error before it still gets its status code.
    pub async fn stream(mut self) -> Result<TypedReply, ApiError> {
        let first = self.next_events().await?;
        Ok(self.into_reply(first))
    }

    pub async fn whole(mut self) -> Result<TypedReply, ApiError> {
        while !self.is_finished() {
            self.advance().await?;
        }
        let mut events = std::mem::take(&mut self.unsent);
        for index in 0..self.choices.len() {
            events.push(ReplyEvent::Delta(self.delta(index)));
        }
        events.push(self.end().await?);
        Ok(Reply::Whole(events))
    }

    fn is_finished(&self) -> bool {
        let choices = &self.call.record.choices;
        choices.iter().all(|choice| choice.finish_reason.is_some())
    }

    /// Records the next token of any choice, and returns that choice's index. An error fails the
    /// call.
    async fn advance(&mut self) -> Result<usize, ApiError> {
        let recorded = match self.tokens.next().await {
            Some(sampled) => self.record(sampled),
            None => Err(stopped_early()),
        };
        match recorded {
            Ok(index) => Ok(index),
            Err(error) => Err(self.call.fail(error).await),
        }
    }

    fn record(&mut self, sampled: Sampled) -> Result<usize, ApiError> {
        let token = sampled.token?;
        self.record_weights(token.weight_version);
        let state = &mut self.choices[sampled.choice];
        let choice = &mut self.call.record.choices[sampled.choice];
        state
            .reader
            .push(&self.policy.tokenizer.vocabulary, token, choice)?;
        if choice.finish_reason.is_some() {
            state.canceller.abort();
        }
        Ok(sampled.choice)
    }

    /// The call's first token says which weights answer. A later one may come from others.
    fn record_weights(&mut self, version: Option<i64>) {
        let record = &mut self.call.record;
        let is_first_token = record
            .choices
            .iter()
            .all(|choice| choice.completion_ids.is_empty());
        if is_first_token {
            record.weight_version = version.or(record.weight_version);
            if let Some(model) = self.policy.stand_in.get() {
                record.model.clone_from(model);
            }
        } else if let Some(version) = version
            && Some(version) != record.weight_version
            && !record.facts.later_weight_versions.contains(&version)
        {
            record.facts.later_weight_versions.push(version);
        }
    }

    /// What a choice has gained since its last delta.
    fn delta(&mut self, index: usize) -> Delta {
        let state = &mut self.choices[index];
        let choice = &self.call.record.choices[index];
        let mut delta = if choice.finish_reason.is_some() {
            state.cursor.last_delta(index, choice)
        } else {
            state.cursor.delta(index, choice)
        };
        if self.wants_logprobs {
            let vocabulary = &self.policy.tokenizer.vocabulary;
            let new_tokens = state.sent_tokens..choice.completion_ids.len();
            let logprobs = new_tokens.map(|position| TokenLogprob {
                text: vocabulary
                    .decode(&[choice.completion_ids[position]])
                    .unwrap_or_default(),
                logprob: choice.logprobs[position],
            });
            delta.logprobs = Some(logprobs.collect());
        }
        if self.wants_token_ids {
            delta.token_ids = Some(choice.completion_ids[state.sent_tokens..].to_vec());
        }
        for part in &mut delta.parts {
            if let Part::ToolCall(call) = part {
                call.is_custom = self.custom_tools.contains(&call.name);
            }
        }
        state.sent_tokens = choice.completion_ids.len();
        delta
    }

    /// Stores the call, and returns the event that may then be sent.
    async fn end(&mut self) -> Result<ReplyEvent, ApiError> {
        let choices = &self.call.record.choices;
        let usage = TokenCounts {
            prompt: choices.first().map_or(0, |choice| choice.prompt_ids.len()),
            completion: choices
                .iter()
                .map(|choice| choice.completion_ids.len())
                .sum(),
        };
        self.has_ended = true;
        self.call.complete().await?;
        Ok(ReplyEvent::Ended {
            usage: self.wants_usage.then_some(usage),
        })
    }
}

impl EventSource<Vec<ReplyEvent>> for Generation {
    async fn next_events(&mut self) -> Result<Option<Vec<ReplyEvent>>, ApiError> {
        if self.has_ended {
            return Ok(None);
        }
        let index = self.advance().await?;
        let mut events = std::mem::take(&mut self.unsent);
        events.push(ReplyEvent::Delta(self.delta(index)));
        if self.is_finished() {
            events.push(self.end().await?);
        }
        Ok(Some(events))
    }
}

fn reply_id(request: &Request, call_id: &str) -> String {
    match request.input {
        Input::Chat(_) => format!("chatcmpl-{call_id}"),
        Input::Text(_) | Input::Ids(_) => format!("cmpl-{call_id}"),
    }
}

/// Records all that is known before the first token.
fn record_settings(record: &mut Record, policy: &Policy, prepared: &Prepared) {
    let Prepared {
        request,
        prompt,
        grammar,
        ..
    } = prepared;
    record.logprob_kind = Some(policy.sampler.logprob_kind());
    record.sampling_params = Some(SamplingParams {
        temperature: Some(request.temperature),
        top_p: Some(request.top_p),
        top_k: Some(request.top_k.unwrap_or(0) as u64),
        ..SamplingParams::NEUTRAL
    });
    record.facts.branch = prompt.branch.clone();
    record.facts.continues = prompt.continues.clone();
    record.facts.run = policy
        .registrant
        .as_ref()
        .map(|registrant| registrant.run.clone());
    record.facts.ignored.extend(request.ignored.iter().cloned());
    record.facts.steered_by = prepared.steered_by;
    if let Input::Chat(conversation) = &request.input {
        let has_tools = !conversation.tools.is_empty();
        record.facts.generic_tool_format = has_tools && policy.tokenizer.has_generic_tool_format();
        record.facts.chat_template_kwargs = conversation.template_variables.clone();
    }
    if let Some(grammar) = grammar {
        record.constraint = Some(Constraint::Grammar);
        record
            .facts
            .ignored
            .extend(grammar.unenforced.iter().cloned());
        if policy.sampler.grammars_are_replayed() {
            record.facts.grammar = Some(grammar.text.clone());
        } else {
            record.is_knowingly_untrainable = true;
        }
    }
}

/// A finished choice is cancelled, so a stream that is read to its end has stopped too early.
fn of_choice(
    choice: usize,
    tokens: BoxStream<'static, anyhow::Result<SampledToken>>,
) -> BoxStream<'static, Sampled> {
    tokens
        .map(|token| token.map_err(client_error))
        .chain(stream::once(async { Err(stopped_early()) }))
        .map(move |token| Sampled { choice, token })
        .boxed()
}

fn client_error(error: anyhow::Error) -> ApiError {
    if error.is::<Refusal>() {
        return ApiError::unsupported(error.to_string());
    }
    error.downcast().unwrap_or_else(ApiError::internal)
}

fn stopped_early() -> ApiError {
    ApiError::upstream("the sampler stopped before the reply's end")
}

//! Words a sampled reply as Chat Completions JSON or chunks.

use bytes::Bytes;
use serde_json::{Value, json};

use super::reader::Piece;
use super::request::Request;
use crate::call::Choice;
use crate::chat::Vocabulary;
use crate::clock::unix_now;
use crate::sse;

pub(super) struct Wire {
    pub id: String,
    model: String,
    created: u64,
    logprobs: bool,
    include_usage: bool,
}

impl Wire {
    pub fn new(call_id: &str, model: &str, request: &Request) -> Self {
        Self {
            id: format!("chatcmpl-{call_id}"),
            model: model.to_owned(),
            created: unix_now() as u64,
            logprobs: request.logprobs,
            include_usage: request.include_usage,
        }
    }

    fn envelope(&self, object: &str, choices: Value) -> Value {
        json!({"id": self.id, "object": object, "created": self.created, "model": self.model, "choices": choices})
    }

    pub fn whole(&self, choices: &[Choice], vocabulary: &Vocabulary) -> Bytes {
        let worded = choices.iter().enumerate().map(|(index, choice)| {
            let logprobs = self.logprobs_from(0, choice, vocabulary);
            json!({"index": index, "message": choice.message, "logprobs": logprobs, "finish_reason": choice.finish_reason})
        });
        let mut body = self.envelope("chat.completion", worded.collect());
        body["usage"] = usage(choices);
        body.to_string().into()
    }

    /// The chunks for the token that `choice` has just gained.
    pub fn push_token(
        &self,
        events: &mut Vec<u8>,
        index: usize,
        choice: &Choice,
        pieces: Vec<Piece>,
        words: &Vocabulary,
    ) {
        let mut push = |delta: Value, logprobs: Value, finish_reason: Option<&str>| {
            let choice =
                json!([{"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}]);
            sse::push_data(events, &self.envelope("chat.completion.chunk", choice));
        };
        if choice.completion_ids.len() == 1 {
            push(json!({"role": "assistant", "content": ""}), Value::Null, None);
        }
        let mut logprobs = self.logprobs_from(choice.completion_ids.len() - 1, choice, words);
        for piece in pieces {
            let delta = match piece {
                Piece::Text(text) => json!({"content": text}),
            };
            push(delta, logprobs.take(), None);
        }
        if choice.finish_reason.is_some() || !logprobs.is_null() {
            push(json!({}), logprobs, choice.finish_reason.as_deref());
        }
    }

    pub fn push_end(&self, events: &mut Vec<u8>, choices: &[Choice]) {
        if self.include_usage {
            let mut chunk = self.envelope("chat.completion.chunk", json!([]));
            chunk["usage"] = usage(choices);
            sse::push_data(events, &chunk);
        }
        events.extend_from_slice(sse::DONE);
    }

    fn logprobs_from(&self, first: usize, choice: &Choice, vocabulary: &Vocabulary) -> Value {
        if !self.logprobs {
            return Value::Null;
        }
        let entries = choice.completion_ids.iter().zip(&choice.logprobs).skip(first).map(|(id, logprob)| {
            let token = vocabulary.decode(&[*id]).unwrap_or_default();
            json!({"token": token, "logprob": logprob, "bytes": token.as_bytes(), "top_logprobs": []})
        });
        json!({"content": entries.collect::<Value>()})
    }
}

fn usage(choices: &[Choice]) -> Value {
    let prompt = choices.first().map_or(0, |choice| choice.prompt_ids.len());
    let completion: usize = choices.iter().map(|choice| choice.completion_ids.len()).sum();
    json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion})
}

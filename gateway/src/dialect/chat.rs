//! Encodes a sampled reply as Chat Completions or as Completions. A proxied one never comes here.

use rllm_common::clock::unix_now;
use serde_json::{Value, json};

use super::Encoder;
use crate::chat::custom_tool;
use crate::error::ApiError;
use crate::reply::{Delta, Ending, Part, ReplyEvent, TokenLogprob, ToolCall};
use crate::trace::TokenCounts;
use crate::wire::{CompletionRoute, sse};

const CHUNK: &str = "chat.completion.chunk";

pub(crate) struct ChatEncoder {
    route: CompletionRoute,
    id: String,
    model: String,
    created: u64,
    /// The choices whose opening chunk has been sent.
    opened: Vec<usize>,
    /// The prompt, if the client asked for token ids.
    prompt_ids: Option<Vec<u32>>,
}

/// One entry of `choices`.
struct ChoiceEntry {
    index: usize,
    /// A whole message, or what a chunk adds to one.
    message: Value,
    logprobs: Value,
    token_ids: Option<Vec<u32>>,
    ending: Ending,
}

impl ChatEncoder {
    pub fn new(route: CompletionRoute) -> Self {
        Self {
            route,
            id: String::new(),
            model: String::new(),
            created: 0,
            opened: Vec::new(),
            prompt_ids: None,
        }
    }

    fn start(&mut self, id: String, model: String, prompt_ids: Option<Vec<u32>>) {
        self.prompt_ids = prompt_ids;
        self.id = id;
        self.model = model;
        self.created = unix_now() as u64;
    }

    /// `chat_object` is its `object` on the Chat route.
    fn envelope(&self, chat_object: &str, choices: Vec<Value>) -> Value {
        let object = match self.route {
            CompletionRoute::Chat => chat_object,
            CompletionRoute::Completions => "text_completion",
        };
        let mut envelope =
            json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        envelope["choices"] = choices.into();
        envelope
    }

    /// `chat_key` is the name of its message on the Chat route.
    fn choice(&self, chat_key: &str, entry: ChoiceEntry) -> Value {
        let mut choice = json!({"index": entry.index});
        match self.route {
            CompletionRoute::Chat => choice[chat_key] = entry.message,
            CompletionRoute::Completions => {
                choice["text"] = entry.message["content"].as_str().unwrap_or_default().into();
            }
        }
        choice["logprobs"] = entry.logprobs;
        if let Some(ids) = entry.token_ids {
            choice["token_ids"] = ids.into();
        }
        choice["finish_reason"] = entry.ending.finish_reason.into();
        if let Some(stop) = entry.ending.matched_stop {
            choice["matched_stop"] = stop.into();
        }
        choice
    }

    fn chunk(&self, entry: ChoiceEntry) -> Value {
        self.envelope(CHUNK, vec![self.choice("delta", entry)])
    }

    /// As in vLLM, the prompt's ids stand beside the choices of Chat, and within those of
    /// Completions.
    fn add_prompt_ids(&self, body: &mut Value) {
        let Some(ids) = &self.prompt_ids else {
            return;
        };
        if self.route == CompletionRoute::Chat {
            body["prompt_token_ids"] = json!(ids);
        } else if let Value::Array(choices) = &mut body["choices"] {
            for choice in choices {
                choice["prompt_token_ids"] = json!(ids);
            }
        }
    }

    /// One chunk for each part. The first carries the token data, and the ending has its own.
    fn push_delta(&mut self, out: &mut Vec<u8>, delta: Delta) {
        let index = delta.choice;
        let bare = |message| ChoiceEntry {
            index,
            message,
            logprobs: Value::Null,
            token_ids: None,
            ending: Ending::default(),
        };
        if !self.opened.contains(&index) {
            self.opened.push(index);
            let mut chunk = self.chunk(bare(json!({"role": "assistant", "content": ""})));
            self.add_prompt_ids(&mut chunk);
            sse::push_data(out, &chunk);
        }

        let mut entry = ChoiceEntry {
            logprobs: self.logprobs(delta.logprobs),
            token_ids: delta.token_ids,
            ..bare(json!({}))
        };
        let mut calls_sent = 0;
        for part in delta.parts {
            entry.message = match part {
                Part::Reasoning(text) => json!({"reasoning_content": text}),
                Part::Text(text) => json!({"content": text}),
                Part::ToolCall(call) => {
                    let mut call = tool_call(call);
                    call["index"] = calls_sent.into();
                    calls_sent += 1;
                    json!({"tool_calls": [call]})
                }
            };
            sse::push_data(out, &self.chunk(entry));
            entry = bare(json!({}));
        }
        if delta.ending.is_some() || !entry.logprobs.is_null() || entry.token_ids.is_some() {
            entry.ending = delta.ending.unwrap_or_default();
            sse::push_data(out, &self.chunk(entry));
        }
    }

    fn whole_choice(&self, delta: Delta) -> Value {
        let entry = ChoiceEntry {
            index: delta.choice,
            message: whole_message(delta.parts),
            logprobs: self.logprobs(delta.logprobs),
            token_ids: delta.token_ids,
            ending: delta.ending.unwrap_or_default(),
        };
        self.choice("message", entry)
    }

    fn logprobs(&self, tokens: Option<Vec<TokenLogprob>>) -> Value {
        let Some(tokens) = tokens else {
            return Value::Null;
        };
        match self.route {
            CompletionRoute::Chat => {
                let entries: Value = tokens.iter().map(logprob_entry).collect();
                json!({"content": entries})
            }
            CompletionRoute::Completions => {
                let texts: Vec<&str> = tokens.iter().map(|token| token.text.as_str()).collect();
                let logprobs: Vec<f64> = tokens.iter().map(|token| token.logprob).collect();
                json!({"tokens": texts, "token_logprobs": logprobs})
            }
        }
    }
}

impl Encoder for ChatEncoder {
    fn encode(&mut self, event: ReplyEvent, out: &mut Vec<u8>) {
        match event {
            ReplyEvent::Started {
                id,
                model,
                prompt_ids,
            } => self.start(id, model, prompt_ids),
            ReplyEvent::Delta(delta) => self.push_delta(out, delta),
            ReplyEvent::KeepAlive => out.extend_from_slice(sse::KEEP_ALIVE),
            ReplyEvent::Ended { usage } => {
                if let Some(counts) = usage {
                    let mut chunk = self.envelope(CHUNK, Vec::new());
                    chunk["usage"] = usage_of(counts);
                    sse::push_data(out, &chunk);
                }
                out.extend_from_slice(sse::DONE);
            }
        }
    }

    fn encode_error(&mut self, error: &ApiError, out: &mut Vec<u8>) {
        sse::push_data(out, &error.body());
    }

    fn encode_whole(&mut self, events: Vec<ReplyEvent>) -> Value {
        let mut choices = Vec::new();
        let mut counts = TokenCounts::default();
        for event in events {
            match event {
                ReplyEvent::Started {
                    id,
                    model,
                    prompt_ids,
                } => self.start(id, model, prompt_ids),
                ReplyEvent::Delta(delta) => choices.push(self.whole_choice(delta)),
                ReplyEvent::KeepAlive => {}
                ReplyEvent::Ended { usage } => counts = usage.unwrap_or_default(),
            }
        }
        let mut body = self.envelope("chat.completion", choices);
        body["usage"] = usage_of(counts);
        self.add_prompt_ids(&mut body);
        body
    }
}

/// A whole reply has each kind of text in one part.
fn whole_message(parts: Vec<Part>) -> Value {
    let mut message = json!({"role": "assistant", "content": ""});
    let mut calls = Vec::new();
    for part in parts {
        match part {
            Part::Reasoning(text) => message["reasoning_content"] = text.into(),
            Part::Text(text) => message["content"] = text.into(),
            Part::ToolCall(call) => calls.push(tool_call(call)),
        }
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
        if message["content"] == "" {
            message["content"] = Value::Null;
        }
    }
    message
}

fn tool_call(call: ToolCall) -> Value {
    if call.is_custom {
        let custom = json!({"name": call.name, "input": custom_tool::input(&call.arguments)});
        return json!({"id": call.id, "type": "custom", "custom": custom});
    }
    json!({
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    })
}

fn logprob_entry(token: &TokenLogprob) -> Value {
    // The text of a token that holds part of a character does not give its bytes.
    let is_whole = !token.text.contains(char::REPLACEMENT_CHARACTER);
    json!({
        "token": token.text,
        "logprob": token.logprob,
        "bytes": is_whole.then_some(token.text.as_bytes()),
        "top_logprobs": [],
    })
}

fn usage_of(counts: TokenCounts) -> Value {
    json!({
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.completion,
        "total_tokens": counts.prompt + counts.completion,
    })
}

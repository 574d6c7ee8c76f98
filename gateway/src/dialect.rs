//! The APIs that clients speak. A Responses or Messages request is translated into Chat
//! Completions on the way in, and each dialect encodes a reply's typed events on the way out.

mod blocks;
mod chat;
mod messages;
mod responses;
mod transcript;

use axum::response::Response;
use bytes::Bytes;
use futures::StreamExt;
use serde_json::{Value, json};

use self::blocks::{BlockEncoder, BlockFormat};
pub(crate) use self::chat::ChatEncoder;
pub(crate) use self::responses::Earlier;
use crate::chat::{ChatMessage, ChatRequest};
use crate::error::ApiError;
use crate::reply::{Reply, ReplyEvent, TypedReply};
use crate::wire::fields::Fields;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// Chat Completions and Completions, whose requests need no translation.
    OpenAi,
    Responses,
    Messages,
}

/// Writes one reply in a dialect.
pub(crate) trait Encoder: Send + 'static {
    /// Appends the server-sent events that stand for `event`, if any do.
    fn encode(&mut self, event: ReplyEvent, out: &mut Vec<u8>);

    /// Appends the event that ends a stream which has failed.
    fn encode_error(&mut self, error: &ApiError, out: &mut Vec<u8>);

    /// The body of a reply that is not streamed.
    fn encode_whole(&mut self, events: Vec<ReplyEvent>) -> Value;
}

pub(crate) fn encode(mut encoder: impl Encoder, reply: TypedReply) -> Reply {
    let batches = match reply {
        Reply::Whole(events) => {
            return Reply::Whole(encoder.encode_whole(events).to_string().into());
        }
        Reply::Stream(batches) => batches,
    };
    let encoded = batches.map(move |batch| {
        let mut out = Vec::with_capacity(256);
        match batch {
            Ok(events) => {
                for event in events {
                    encoder.encode(event, &mut out);
                }
            }
            Err(error) => encoder.encode_error(&error, &mut out),
        }
        Ok(Bytes::from(out))
    });
    Reply::Stream(encoded.boxed())
}

/// A Responses or Messages request as Chat Completions, with the encoder for its reply.
pub(crate) struct Translated {
    pub chat: ChatRequest,
    /// The JSON of `chat.messages`.
    pub messages_json: Bytes,
    /// The parts of the request that only the client's own provider could serve.
    pub ignored: Vec<String>,
    pub encoder: BlockEncoder,
}

/// What a dialect gives back once it has rewritten a request's fields.
struct Translation {
    messages: Vec<ChatMessage>,
    ignored: Vec<String>,
    format: Box<dyn BlockFormat>,
}

impl Dialect {
    /// `is_rendered` says that the gateway renders the prompt, and so can set its thinking.
    pub fn translate(
        self,
        body: &[u8],
        earlier: &Earlier,
        is_rendered: bool,
    ) -> Result<Translated, ApiError> {
        let mut fields = Fields::parse(body)?;
        let Translation {
            messages,
            mut ignored,
            format,
        } = match self {
            Self::Messages => messages::translate(&mut fields)?,
            _ => responses::translate(&mut fields, earlier)?,
        };
        // Servers disagree on which values they know.
        if !is_rendered && !fields.remove("reasoning_effort").is_null() {
            ignored.push("reasoning effort".into());
        }
        if !is_rendered && !fields.remove("enable_thinking").is_null() {
            ignored.push("enable_thinking".into());
        }
        // Neither dialect has a place for them.
        if fields.remove("return_token_ids") == true {
            ignored.push("return_token_ids".into());
        }
        if fields.get("tools")[0].is_null() {
            remove_tool_settings(&mut fields);
        }
        // Both dialects end a stream with its usage.
        if fields.get("stream") == true {
            fields.set("stream_options", json!({"include_usage": true}));
        }
        Ok(Translated {
            messages_json: serde_json::to_vec(&messages)
                .map_err(ApiError::internal)?
                .into(),
            chat: ChatRequest { messages, fields },
            ignored,
            encoder: BlockEncoder::new(format),
        })
    }

    /// The dialect of a path that is no valid route, whose client still needs an error that it can
    /// read.
    pub fn of_path(path: &str) -> Self {
        if path
            .trim_end_matches("/count_tokens")
            .ends_with("/messages")
        {
            Self::Messages
        } else {
            Self::OpenAi
        }
    }

    pub fn refuse(self, error: ApiError) -> Response {
        let body = match self {
            Self::Messages => messages::error_body(&error),
            Self::OpenAi | Self::Responses => error.body(),
        };
        error.respond_with(body)
    }

    pub fn token_count(self, tokens: usize) -> Value {
        match self {
            Self::Messages => json!({"input_tokens": tokens}),
            _ => json!({"object": "response.input_tokens", "input_tokens": tokens}),
        }
    }
}

/// Servers refuse these without tools. A choice that forces a call stays, so that it is refused.
fn remove_tool_settings(fields: &mut Fields) {
    fields.remove("tools");
    fields.remove("parallel_tool_calls");
    if matches!(fields.get("tool_choice").as_str(), Some("auto" | "none")) {
        fields.remove("tool_choice");
    }
}

/// Returns the tools of a recorded request in any dialect, as Chat Completions has them.
pub(crate) fn tools_of(request: &Value) -> Vec<Value> {
    let given = request["tools"].as_array().cloned().unwrap_or_default();
    let is_chat = |tool: &Value| tool["function"].is_object() || tool["custom"].is_object();
    if given.iter().all(is_chat) {
        return given;
    }
    let mut fields = Fields::default();
    fields.set("tools", given.into());
    // The request was answered, so its tools can be read.
    let _ = match request.get("input") {
        Some(_) => responses::translate_tools(&mut fields),
        None => messages::translate_tools(&mut fields, &mut Vec::new()),
    };
    fields.take_list("tools").unwrap_or_default()
}

//! A Chat Completions or Completions request, checked. Each field works, is refused by name, or
//! cannot affect a reply.

mod neutral;
mod thinking;

use std::collections::HashSet;
use std::num::NonZeroUsize;

use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::chat::conversation::{Conversation, Message};
use crate::chat::{ChatMessage, ChatRequest, ChatTokenizer, custom_tool};
use crate::error::ApiError;
use crate::limits::{MAX_CHOICES, MAX_STOP_BYTES, MAX_STOP_STRINGS};
use crate::session::Session;
use crate::wire::fields::Fields;
use crate::wire::{CompletionRoute, shape};

/// A request as it reaches this upstream.
pub(crate) enum RequestBody {
    /// The client's own JSON.
    Json {
        route: CompletionRoute,
        bytes: Bytes,
    },
    /// A Responses or Messages request, which its dialect has parsed already.
    Translated(ChatRequest),
}

pub(super) struct Request {
    pub input: Input,
    pub tool_choice: ToolChoice,
    pub parallel_tool_calls: bool,
    /// The JSON schema that the reply must fit.
    pub schema: Option<Value>,
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
    pub choices: usize,
    pub max_tokens: usize,
    pub temperature: f64,
    pub top_p: f64,
    pub top_k: Option<usize>,
    pub seed: Seed,
    pub stop: Vec<String>,
    pub returns_token_ids: bool,
    /// Whether the last message is the start of the reply, if the client has said.
    pub continues_last_message: Option<bool>,
    /// The tools that take free text.
    pub custom_tools: HashSet<String>,
    /// The wishes that the model's template cannot meet.
    pub ignored: Vec<String>,
}

pub(super) enum Input {
    Chat(Conversation),
    Text(String),
    Ids(Vec<u32>),
}

#[derive(PartialEq)]
pub(super) enum ToolChoice {
    Auto,
    None,
    Required,
    Named(String),
}

impl ToolChoice {
    pub fn must_call(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Seed {
    Random,
    /// The same call gets the same reply.
    Client(u64),
    /// Every call gets another reply, and a session with the same seed gets the same ones.
    Session(u64),
}

impl Seed {
    pub fn for_choice(self, index: usize, session: &Session, prompt: &[u32]) -> u64 {
        match self {
            Self::Random => uuid::Uuid::new_v4().as_u64_pair().1,
            Self::Client(seed) => seed.wrapping_add(index as u64),
            Self::Session(seed) => session.derive_seed(seed, prompt),
        }
    }
}

impl Request {
    /// The session's `overrides` win, except that the client may ask for a shorter reply.
    pub fn parse(
        body: RequestBody,
        overrides: &Map<String, Value>,
        tokenizer: &ChatTokenizer,
    ) -> Result<Self, ApiError> {
        match body {
            RequestBody::Json { route, bytes } => {
                shape::count_body(&bytes)?;
                Self::from_fields(route, Fields::parse(&bytes)?, None, overrides, tokenizer)
            }
            RequestBody::Translated(chat) => {
                let route = CompletionRoute::Chat;
                Self::from_fields(
                    route,
                    chat.fields,
                    Some(chat.messages),
                    overrides,
                    tokenizer,
                )
            }
        }
    }

    /// Adds the template variables that the request has not set.
    pub fn default_to(&mut self, defaults: &Map<String, Value>) {
        let Input::Chat(conversation) = &mut self.input else {
            return;
        };
        for (name, value) in defaults {
            let variable = conversation.template_variables.entry(name);
            variable.or_insert_with(|| value.clone());
        }
    }

    /// `translated` stands in for the `messages` field.
    fn from_fields(
        route: CompletionRoute,
        mut fields: Fields,
        translated: Option<Vec<ChatMessage>>,
        overrides: &Map<String, Value>,
        tokenizer: &ChatTokenizer,
    ) -> Result<Self, ApiError> {
        let asked_tokens = take_max_tokens(&mut fields)?;
        fields.0.extend(overrides.clone());
        let seed = match fields.take::<i128>("seed")? {
            Some(seed) if overrides.contains_key("seed") => Seed::Session(seed as u64),
            Some(seed) => Seed::Client(seed as u64),
            None => Seed::Random,
        };

        let mut tool_choice = ToolChoice::None;
        let mut schema = None;
        let mut continues_last_message = None;
        let mut custom_tools = HashSet::new();
        let mut ignored = Vec::new();
        let input = match route {
            CompletionRoute::Chat => {
                let mut tools = fields.take_list("tools")?;
                custom_tools = custom_tool::replace_all(&mut tools);
                let mut conversation = take_conversation(&mut fields, translated, tools)?;
                conversation.template_variables =
                    thinking::take_variables(&mut fields, tokenizer, &mut ignored)?;
                continues_last_message = take_continuation(&mut fields)?;
                tool_choice = take_tool_choice(&mut fields, &conversation.tools)?;
                schema = take_schema(&mut fields)?;
                Input::Chat(conversation)
            }
            CompletionRoute::Completions => take_prompt(&mut fields)?,
        };
        let logprobs = match route {
            CompletionRoute::Chat => fields.take("logprobs")?.unwrap_or(false),
            // A number above 0 asks for other tokens' logprobs too, which a sampler does not give.
            CompletionRoute::Completions => fields.take_within("logprobs", 0..=0)?.is_some(),
        };

        let request = Self {
            parallel_tool_calls: fields.take("parallel_tool_calls")?.unwrap_or(true),
            stream: fields.take("stream")?.unwrap_or(false),
            include_usage: fields.remove("stream_options")["include_usage"] == true,
            choices: fields.take_within("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            max_tokens: take_max_tokens(&mut fields)?.min(asked_tokens),
            temperature: fields
                .take_within("temperature", 0.0..=100.0)?
                .unwrap_or(1.0),
            top_p: take_top_p(&mut fields)?,
            top_k: take_top_k(&mut fields)?,
            stop: take_stop(&mut fields)?,
            returns_token_ids: fields.take("return_token_ids")?.unwrap_or(false),
            continues_last_message,
            custom_tools,
            ignored,
            input,
            tool_choice,
            schema,
            logprobs,
            seed,
        };
        // A chat template writes its own special tokens, and a plain prompt gets the tokenizer's.
        if *fields.get("add_special_tokens") == (route == CompletionRoute::Completions) {
            fields.remove("add_special_tokens");
        }
        neutral::refuse_the_rest(fields)?;
        Ok(request)
    }
}

/// The lower of the limit's two names, or `usize::MAX` if neither is given.
fn take_max_tokens(fields: &mut Fields) -> Result<usize, ApiError> {
    let mut lowest = usize::MAX;
    for name in ["max_tokens", "max_completion_tokens"] {
        if let Some(limit) = fields.take::<NonZeroUsize>(name)? {
            lowest = lowest.min(limit.get());
        }
    }
    Ok(lowest)
}

/// Clients send 0 for the likeliest token alone, and a sampler needs a value above 0.
fn take_top_p(fields: &mut Fields) -> Result<f64, ApiError> {
    let top_p: f64 = fields.take_within("top_p", 0.0..=1.0)?.unwrap_or(1.0);
    Ok(top_p.max(f64::MIN_POSITIVE))
}

/// Both 0 and -1 stand for the whole vocabulary.
fn take_top_k(fields: &mut Fields) -> Result<Option<usize>, ApiError> {
    match fields.take::<i64>("top_k")? {
        Some(top_k) if top_k > 0 => Ok(usize::try_from(top_k).ok()),
        _ => Ok(None),
    }
}

fn take_stop(fields: &mut Fields) -> Result<Vec<String>, ApiError> {
    if let Some(single @ Value::String(_)) = fields.0.get_mut("stop") {
        *single = json!([single.take()]);
    }
    let mut stop: Vec<String> = fields.take("stop")?.unwrap_or_default();
    stop.retain(|text| !text.is_empty());
    if stop.len() > MAX_STOP_STRINGS || stop.iter().any(|text| text.len() > MAX_STOP_BYTES) {
        return Err(ApiError::invalid(format!(
            "`stop` may hold {MAX_STOP_STRINGS} strings of up to {MAX_STOP_BYTES} bytes"
        )));
    }
    Ok(stop)
}

fn take_prompt(fields: &mut Fields) -> Result<Input, ApiError> {
    fields.0.remove("chat_template_kwargs");
    let prompt = match fields.remove("prompt") {
        Value::Array(mut prompts) if prompts.len() == 1 && !prompts[0].is_number() => {
            prompts.remove(0)
        }
        prompt => prompt,
    };
    match prompt {
        Value::String(text) => Ok(Input::Text(text)),
        ids => serde_json::from_value(ids)
            .map(Input::Ids)
            .map_err(|_| ApiError::invalid("`prompt` must be one text or one list of ids")),
    }
}

fn take_conversation(
    fields: &mut Fields,
    translated: Option<Vec<ChatMessage>>,
    tools: Vec<Value>,
) -> Result<Conversation, ApiError> {
    let parsed: Vec<Result<Message, ApiError>> = match (translated, fields.remove("messages")) {
        (Some(messages), _) => messages.into_iter().map(Message::try_from).collect(),
        (None, Value::Array(messages)) => messages.iter().map(Message::parse).collect(),
        (None, _) => Vec::new(),
    };
    if parsed.is_empty() {
        return Err(ApiError::invalid(
            "`messages` must be a list of at least one message",
        ));
    }
    if !tools
        .iter()
        .all(|tool| tool["function"]["name"].is_string())
    {
        return Err(ApiError::unsupported(
            "each of `tools` must be a function or a custom tool, with a name",
        ));
    }

    let mut messages = Vec::with_capacity(parsed.len());
    for (index, message) in parsed.into_iter().enumerate() {
        messages.push(message.map_err(|error| ApiError {
            message: format!("message {index}: {error}"),
            ..error
        })?);
    }
    Ok(Conversation {
        messages,
        tools,
        ..Conversation::default()
    })
}

fn take_tool_choice(fields: &mut Fields, tools: &[Value]) -> Result<ToolChoice, ApiError> {
    let choice = fields.remove("tool_choice");
    if choice.is_null() || choice == "auto" {
        return Ok(ToolChoice::Auto);
    }
    if choice == "none" {
        return Ok(ToolChoice::None);
    }
    if choice == "required" && !tools.is_empty() {
        return Ok(ToolChoice::Required);
    }
    let tool = choice.get("custom").unwrap_or(&choice["function"]);
    if let Some(name) = tool["name"].as_str()
        && tools.iter().any(|tool| tool["function"]["name"] == name)
    {
        return Ok(ToolChoice::Named(name.into()));
    }
    Err(ApiError::invalid(
        "`tool_choice` must be auto, none, or, with `tools`, required or one of them",
    ))
}

fn take_schema(fields: &mut Fields) -> Result<Option<Value>, ApiError> {
    let format = fields.remove("response_format");
    match (format["type"].as_str(), &format["json_schema"]["schema"]) {
        _ if format.is_null() || format["type"] == "text" => Ok(None),
        (Some("json_object"), _) => Ok(Some(json!({"type": "object"}))),
        (Some("json_schema"), schema @ Value::Object(_)) => Ok(Some(schema.clone())),
        _ => Err(ApiError::invalid(
            "`response_format` must be text, json_object, or json_schema with a `schema`",
        )),
    }
}

/// Reads whether the last message is to be continued, which vLLM has two fields for.
fn take_continuation(fields: &mut Fields) -> Result<Option<bool>, ApiError> {
    let continues: Option<bool> = fields.take("continue_final_message")?;
    let opens_turn: Option<bool> = fields.take("add_generation_prompt")?;
    if continues.is_some() && continues == opens_turn {
        return Err(ApiError::invalid(
            "exactly one of `continue_final_message` and `add_generation_prompt` must be true",
        ));
    }
    Ok(continues.or(opens_turn.map(|opens_turn| !opens_turn)))
}

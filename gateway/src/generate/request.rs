//! A Chat Completions request, checked. Each field works, is refused by name, or cannot affect a reply.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::chat::conversation::{Conversation, Message};
use crate::error::ApiError;
use crate::limits::{MAX_CHOICES, MAX_STOP_BYTES, MAX_STOP_STRINGS};
use crate::session::Session;

/// Billing, routing and storage hints for hosted APIs.
const WITHOUT_EFFECT: [&str; 12] = [
    "cache_salt",
    "metadata",
    "model",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "reasoning_effort",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
];

pub(super) struct Request {
    pub conversation: Conversation,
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

struct Fields(Map<String, Value>);

impl Request {
    /// The session's `overrides` win, except that the client may ask for a shorter reply.
    pub fn parse(body: &[u8], overrides: &Map<String, Value>) -> Result<Self, ApiError> {
        let mut fields = Fields(serde_json::from_slice(body).map_err(|error| ApiError::invalid(error.to_string()))?);
        let asked_tokens = fields.take_max_tokens()?;
        fields.0.extend(overrides.clone());
        let seed = match fields.take::<i128>("seed")? {
            Some(seed) if overrides.contains_key("seed") => Seed::Session(seed as u64),
            Some(seed) => Seed::Client(seed as u64),
            None => Seed::Random,
        };
        let request = Self {
            conversation: fields.take_conversation()?,
            stream: fields.take("stream")?.unwrap_or(false),
            include_usage: fields.take::<Value>("stream_options")?.is_some_and(|it| it["include_usage"] == true),
            logprobs: fields.take("logprobs")?.unwrap_or(false),
            choices: fields.take_within("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            max_tokens: fields.take_max_tokens()?.min(asked_tokens),
            temperature: fields.take_within("temperature", 0.0..=100.0)?.unwrap_or(1.0),
            top_p: fields.take_within("top_p", 0.0..=1.0)?.unwrap_or(1.0_f64).max(f64::MIN_POSITIVE),
            top_k: fields.take::<i64>("top_k")?.and_then(|k| usize::try_from(k).ok()).filter(|k| *k > 0),
            stop: fields.take_stop()?,
            seed,
        };
        fields.refuse_the_rest()?;
        Ok(request)
    }
}

impl Fields {
    /// A null counts as absent.
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, ApiError> {
        serde_json::from_value(self.0.remove(name).unwrap_or_default())
            .map_err(|error| ApiError::invalid(format!("`{name}`: {error}")))
    }

    fn take_within<T>(&mut self, name: &str, range: std::ops::RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + std::fmt::Display,
    {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(ApiError::invalid(format!("`{name}` must be from {} to {}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    fn take_max_tokens(&mut self) -> Result<usize, ApiError> {
        let mut limit = |name| self.take::<std::num::NonZeroUsize>(name).map(|it| it.map_or(usize::MAX, usize::from));
        Ok(limit("max_tokens")?.min(limit("max_completion_tokens")?))
    }

    fn take_stop(&mut self) -> Result<Vec<String>, ApiError> {
        if let Some(single @ Value::String(_)) = self.0.get_mut("stop") {
            *single = json!([single.take()]);
        }
        let mut stop: Vec<String> = self.take("stop")?.unwrap_or_default();
        stop.retain(|text| !text.is_empty());
        if stop.len() > MAX_STOP_STRINGS || stop.iter().any(|text| text.len() > MAX_STOP_BYTES) {
            let message = format!("`stop` may hold {MAX_STOP_STRINGS} strings of up to {MAX_STOP_BYTES} bytes");
            return Err(ApiError::invalid(message));
        }
        Ok(stop)
    }

    fn take_conversation(&mut self) -> Result<Conversation, ApiError> {
        let Some(Value::Array(messages)) = self.0.remove("messages").filter(|messages| !messages[0].is_null()) else {
            return Err(ApiError::invalid("`messages` must be a list of at least one message"));
        };
        let parse = |(index, message)| {
            Message::parse(message).map_err(|it| ApiError { message: format!("message {index}: {it}"), ..it })
        };
        Ok(Conversation {
            messages: messages.iter().enumerate().map(parse).collect::<Result<_, _>>()?,
            template_variables: self.take("chat_template_kwargs")?.unwrap_or_default(),
        })
    }

    fn refuse_the_rest(self) -> Result<(), ApiError> {
        let is_neutral = |name: &str, value: &Value| match name {
            "frequency_penalty" | "presence_penalty" | "min_p" | "top_logprobs" => value.as_f64() == Some(0.0),
            "repetition_penalty" => value.as_f64() == Some(1.0),
            "logit_bias" => *value == json!({}),
            "tools" => *value == json!([]),
            "response_format" => value["type"] == "text",
            "modalities" => *value == json!(["text"]),
            _ => WITHOUT_EFFECT.contains(&name),
        };
        match self.0.iter().find(|(name, value)| !value.is_null() && !is_neutral(name, value)) {
            Some((name, _)) => Err(ApiError::unsupported(format!("`{name}` is not supported by this model's sampler"))),
            None => Ok(()),
        }
    }
}

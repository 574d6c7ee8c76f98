//! A policy, and the settings that it puts over a call's own.

use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value};

use crate::chat::ChatTokenizer;
use crate::error::ApiError;
use crate::sampler::Sampler;
use crate::store::SessionSettings;

/// A model that the gateway samples from by token id.
#[derive(Clone)]
#[non_exhaustive]
pub struct Policy {
    /// The model name in replies and traces. The name that a client asks for is ignored.
    pub model: String,
    /// The tokenizer that renders prompts and decodes replies.
    pub tokenizer: Arc<ChatTokenizer>,
    /// The sampler that generates the tokens of each reply.
    pub sampler: Arc<dyn Sampler>,
    /// Longer prompts are refused, even if they fit the context.
    pub max_prompt_length: Option<usize>,
    /// Whether a request that extends an earlier call starts with that call's exact ids.
    pub token_continuation: bool,
    /// Whether to continue a call's ids even where the template would drop earlier thinking.
    /// Otherwise such a turn is rendered afresh.
    pub keep_thinking: bool,
    /// The chat template gets each of these variables, unless the request has set it.
    #[doc(hidden)]
    pub default_template_variables: Map<String, Value>,
    pub(crate) registrant: Option<Registrant>,
    /// The model that answers in place of `model`, once a worker has refused that name.
    pub(crate) stand_in: Arc<OnceLock<String>>,
}

/// The training run that registered a policy.
#[derive(Clone)]
pub(crate) struct Registrant {
    pub run: String,
    pub sampling_params: Map<String, Value>,
}

impl Policy {
    /// Makes a policy that takes any prompt that fits, continues tokens and keeps thinking.
    pub fn new(
        model: impl Into<String>,
        tokenizer: Arc<ChatTokenizer>,
        sampler: Arc<dyn Sampler>,
    ) -> Self {
        Self {
            model: model.into(),
            tokenizer,
            sampler,
            max_prompt_length: None,
            token_continuation: true,
            keep_thinking: true,
            default_template_variables: Map::new(),
            registrant: None,
            stand_in: Arc::default(),
        }
    }

    /// The fields that replace those of each request in `session`.
    pub(super) fn overrides(&self, session: &SessionSettings) -> Map<String, Value> {
        let mut overrides = session.sampling_params.clone();
        let Some(registrant) = &self.registrant else {
            return overrides;
        };
        // A run configures its own sessions, since it samples differently for validation.
        if session.run.as_ref() == Some(&registrant.run) {
            return overrides;
        }

        // The run's settings win, but a limit that the session puts on replies is kept.
        let session_limit = take_reply_limit(&mut overrides);
        overrides.extend(registrant.sampling_params.clone());
        if let Some(limit) = session_limit {
            overrides.insert("max_completion_tokens".into(), limit.into());
        }
        overrides
    }

    /// The most tokens that a prompt may have.
    pub(super) fn prompt_limit(&self) -> usize {
        // The reply needs room for at least one token.
        let room = self.sampler.context_length().saturating_sub(1);
        self.max_prompt_length.unwrap_or(usize::MAX).min(room)
    }

    /// Refuses a prompt that is too long. In the error, `qualifier` stands before the number of
    /// tokens: it is "at least " if that is only a lower bound.
    pub(super) fn check_prompt_length(
        &self,
        tokens: usize,
        qualifier: &str,
    ) -> Result<(), ApiError> {
        let context = self.sampler.context_length();
        let limit = self.prompt_limit();
        if tokens > limit {
            // Agents look for "maximum context length" to know that they should compact.
            return Err(ApiError::context_length(format!(
                "this model's maximum context length is {context} tokens \
                 and a prompt may take {limit}, but this one has {qualifier}{tokens}"
            )));
        }
        Ok(())
    }
}

/// Removes both fields that limit a reply's length, and returns the lower limit.
fn take_reply_limit(params: &mut Map<String, Value>) -> Option<u64> {
    let mut limits = Vec::new();
    for key in ["max_tokens", "max_completion_tokens"] {
        if let Some(limit) = params.remove(key).as_ref().and_then(Value::as_u64) {
            limits.push(limit);
        }
    }
    limits.into_iter().min()
}

//! The built-in agents. They call the gateway as any other agent does.

mod calculator;
mod chat;
mod math_tool;
mod shell;
mod solver_judge;

use anyhow::{Context, Result};
use async_openai::Client;
use async_openai::config::OpenAIConfig;
use async_openai::error::OpenAIError;
use rllm_trainer_core::{AgentConfig, Retry};
use serde_json::{Value, json};

pub(crate) use self::chat::Chat;
pub(crate) use self::math_tool::MathTool;
pub(crate) use self::shell::Shell;
pub(crate) use self::solver_judge::SolverJudge;

/// A pool of connections to the gateway.
struct ChatClient(reqwest::Client);

/// The assistant's message from one Chat Completions call.
struct ChatReply {
    id: String,
    /// The message is kept as it came, so that it can be sent back unchanged.
    message: Value,
}

impl ChatClient {
    fn new() -> Result<Self> {
        Ok(Self(reqwest::Client::builder().no_proxy().build()?))
    }

    /// Makes one call. `request` is a Chat Completions request, without the model's name.
    async fn ask(
        &self,
        base_url: &str,
        config: &AgentConfig,
        mut request: Value,
    ) -> Result<ChatReply> {
        let endpoint = OpenAIConfig::new()
            .with_api_base(base_url)
            .with_api_key(&config.api_key);
        request["model"] = json!(config.model);
        let response: Value = Client::build(self.0.clone(), endpoint)
            .chat()
            .create_byot(request)
            .await
            .map_err(retry_if_unsent)?;
        let message = response["choices"][0]
            .get("message")
            .context("the reply has no message")?
            .clone();
        Ok(ChatReply {
            id: response["id"].as_str().unwrap_or_default().into(),
            message,
        })
    }
}

/// A call that did not reach the gateway left no trace, so nothing else shows it to be an outage.
fn retry_if_unsent(error: OpenAIError) -> anyhow::Error {
    match error {
        OpenAIError::Reqwest(error) => anyhow::Error::new(error).context(Retry),
        error => error.into(),
    }
}

impl ChatReply {
    fn calls(&self) -> Vec<Value> {
        self.message["tool_calls"]
            .as_array()
            .cloned()
            .unwrap_or_default()
    }

    fn text(&self) -> &str {
        self.message["content"].as_str().unwrap_or_default()
    }
}

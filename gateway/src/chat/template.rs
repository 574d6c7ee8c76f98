//! Runs a model's Jinja chat template the way that `transformers` does.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::python_json;
use crate::error::ApiError;

/// The name of a model's main template.
const DEFAULT: &str = "default";
/// The name of the template that some models keep for conversations with tools.
const WITH_TOOLS: &str = "tool_use";

/// A model's compiled chat template.
pub(super) struct Template {
    environment: Environment<'static>,
    /// The variables that name special tokens, such as `bos_token`.
    special_tokens: Map<String, Value>,
}

/// What follows a conversation's last message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    /// The opening of an assistant's turn.
    Opened,
    Closed,
}

impl Template {
    /// Compiles the template in `tokenizer_config`, the content of `tokenizer_config.json`.
    pub fn new(tokenizer_config: &Value) -> Result<Self> {
        let mut environment = transformers_environment()?;
        for (name, source) in sources_by_name(&tokenizer_config["chat_template"]) {
            environment
                .add_template_owned(name.to_owned(), standard_jinja(source))
                .context("its chat template")?;
        }
        if environment.get_template(DEFAULT).is_err() {
            bail!("it has no chat template; use an instruction-tuned model");
        }

        Ok(Self {
            environment,
            special_tokens: special_tokens(tokenizer_config),
        })
    }

    /// The text of the token that a variable such as `eos_token` names.
    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.special_tokens.get(name)?.as_str()
    }

    /// Whether `text` stands anywhere in the template's source.
    pub fn mentions(&self, text: &str) -> bool {
        let mut templates = self.environment.templates();
        templates.any(|(_, template)| template.source().contains(text))
    }

    pub fn render(
        &self,
        messages: &[Value],
        tools: &[Value],
        variables: &Map<String, Value>,
        turn: Turn,
    ) -> Result<String, ApiError> {
        let tools = if tools.is_empty() { None } else { Some(tools) };
        let has_tool_template = self.environment.get_template(WITH_TOOLS).is_ok();
        let name = if tools.is_some() && has_tool_template {
            WITH_TOOLS
        } else {
            DEFAULT
        };
        let template = self.environment.get_template(name).map_err(refusal)?;

        let mut context: BTreeMap<&str, minijinja::Value> = BTreeMap::new();
        for (name, value) in self.special_tokens.iter().chain(variables) {
            context.insert(name, Serde(value).into());
        }
        context.insert("messages", Serde(messages).into());
        context.insert("tools", Serde(tools).into());
        context.insert("add_generation_prompt", (turn == Turn::Opened).into());

        template.render(Serde(context)).map_err(refusal)
    }
}

fn refusal(error: Error) -> ApiError {
    let reason = match error.detail() {
        Some(detail) => detail.to_owned(),
        None => error.to_string(),
    };
    ApiError::invalid(format!(
        "the model's chat template refuses this conversation: {reason}"
    ))
}

/// Makes an environment with the syntax, filters and functions that `transformers` provides.
fn transformers_environment() -> Result<Environment<'static>> {
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build()?;

    let mut environment = Environment::new();
    environment.set_syntax(syntax);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", python_json::tojson);
    environment.add_filter("string", python_json::string);
    environment.add_test("iterable", is_iterable);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", rllm_common::clock::local_time);
    Ok(environment)
}

/// Replaces minijinja's own test, which unlike Python's says that `none` is iterable.
fn is_iterable(value: &minijinja::Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

fn raise_exception(message: String) -> Result<String, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

/// Reads `chat_template`, which is either one template or a list of named ones.
fn sources_by_name(chat_template: &Value) -> Vec<(&str, &str)> {
    match chat_template {
        Value::String(source) => vec![(DEFAULT, source)],
        Value::Array(entries) => entries
            .iter()
            .filter_map(|entry| entry["name"].as_str().zip(entry["template"].as_str()))
            .collect(),
        _ => Vec::new(),
    }
}

/// Collects the settings that end in `_token`. Each is a text, or an object with a `content`.
fn special_tokens(tokenizer_config: &Value) -> Map<String, Value> {
    let mut tokens = Map::new();
    let Some(settings) = tokenizer_config.as_object() else {
        return tokens;
    };
    for (name, token) in settings {
        if name.ends_with("_token")
            && let Some(text) = token.as_str().or(token["content"].as_str())
        {
            tokens.insert(name.clone(), text.into());
        }
    }
    tokens
}

/// Rewrites what minijinja would read differently. Jinja reads any line ending as `\n`, and a
/// `generation` block is an extension of `transformers` that just prints its body.
fn standard_jinja(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n");
    for (tag, standard) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            source = source.replace(
                &format!("{open} {tag} {close}"),
                &format!("{open} {standard} {close}"),
            );
        }
    }
    source
}

//! Turns conversations into token ids, with a model's tokenizer and chat template.

mod bridge;
pub(crate) mod conversation;
pub(crate) mod custom_tool;
mod detokenize;
mod files;
mod format;
mod history;
mod python_json;
mod request;
mod template;
mod transcript;
mod vocabulary;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use self::conversation::{Conversation, Message, Role};
pub(crate) use self::detokenize::Detokenizer;
pub use self::files::TokenizerFiles;
use self::format::Format;
pub(crate) use self::python_json::dumps as print_json;
pub(crate) use self::request::{ChatMessage, ChatRequest, ChatToolCall, Content, ContentPart};
use self::template::{Template, Turn};
pub use self::transcript::{Flaw, RenderedTranscript, Transcript};
use self::vocabulary::unique_marker;
pub(crate) use self::vocabulary::{Segment, Vocabulary};
use crate::error::ApiError;
use crate::markup::ReplyFormat;

/// A model's tokenizer, chat template and stop tokens.
pub struct ChatTokenizer {
    pub(crate) vocabulary: Arc<Vocabulary>,
    pub(crate) stop_tokens: Vec<u32>,
    /// The context length in the model's files. It is used if a worker does not state its own.
    pub(crate) context_length: Option<usize>,
    /// A hash of the tokenizer and the template, so that ids made by others are not continued.
    pub(crate) fingerprint: u64,
    template: Template,
    format: Format,
}

impl ChatTokenizer {
    /// Loads a model's tokenizer and chat template from a folder or the Hugging Face hub.
    pub async fn load(model: &str) -> Result<Self> {
        Self::load_adapted(model, None).await
    }

    /// As [`Self::load`], but the tokenizer files in an adapter's folder win over the model's.
    #[doc(hidden)]
    pub async fn load_adapted(model: &str, adapter: Option<&Path>) -> Result<Self> {
        let files = TokenizerFiles::load_adapted(model, adapter).await?;
        Self::from_files(files)
            .await
            .with_context(|| match adapter {
                Some(adapter) => format!("cannot load the tokenizer of `{}`", adapter.display()),
                None => format!("cannot load the tokenizer of `{model}`"),
            })
    }

    pub(crate) async fn from_files(files: TokenizerFiles) -> Result<Self> {
        tokio::task::spawn_blocking(move || Self::parse(&files)).await?
    }

    fn parse(files: &TokenizerFiles) -> Result<Self> {
        let vocabulary = Vocabulary::parse(files.tokenizer_json.as_bytes())?;
        let template = Template::new(&files.tokenizer_config)?;

        let mut stop_tokens = files.end_tokens();
        if let Some(name) = template.special_token("eos_token") {
            stop_tokens.extend(vocabulary.id(name));
        }
        let response_template = &files.tokenizer_config["response_template"];
        let format = Format::probe(&template, &vocabulary, response_template, stop_tokens)?;

        Ok(Self {
            vocabulary: Arc::new(vocabulary),
            stop_tokens: format.turn_ends.stop_tokens.clone(),
            context_length: files.context_length(),
            fingerprint: files.fingerprint(),
            template,
            format,
        })
    }

    /// The ids of plain text, with no special token added.
    #[doc(hidden)]
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.vocabulary.encode(text)?)
    }

    /// The tokens that end a reply.
    #[doc(hidden)]
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// The context length that the model's files name, if they do.
    #[doc(hidden)]
    pub fn model_context(&self) -> Option<usize> {
        self.context_length
    }

    pub(crate) fn reply_format(&self) -> &Arc<ReplyFormat> {
        &self.format.reply
    }

    /// What stands between an answer and the token that ends its turn.
    pub(crate) fn after_answer(&self) -> &str {
        &self.format.turn_ends.after_answer
    }

    /// Whether the model is known to think.
    pub(crate) fn thinks(&self) -> bool {
        self.format.thinks
    }

    /// Whether nothing says how this model calls a tool, so that it is taught our way.
    pub(crate) fn has_generic_tool_format(&self) -> bool {
        self.format.has_generic_tool_format
    }

    /// Whether the template accepts this value of a variable, and shows it in some way.
    pub(crate) fn takes_variable(&self, name: &str, value: &Value) -> bool {
        let render = |value| {
            let trial = Conversation {
                messages: vec![Message::new(Role::User, "Hello".into())],
                template_variables: Map::from_iter([(name.to_owned(), value)]),
                ..Conversation::default()
            };
            self.render(&trial).ok()
        };
        let other = match value {
            Value::Bool(is_on) => Value::from(!is_on),
            _ => Value::from("unheard of"),
        };
        self.template.mentions(name)
            && render(value.clone()).is_some_and(|prompt| Some(prompt) != render(other))
    }

    /// Renders the prompt for the conversation's next reply, as text for [`Vocabulary::encode`].
    pub(crate) fn render(&self, conversation: &Conversation) -> Result<String, ApiError> {
        self.render_with(conversation.messages.clone(), conversation)
    }

    /// Renders `conversation` with `messages` in place of its own.
    fn render_with(
        &self,
        mut messages: Vec<Message>,
        conversation: &Conversation,
    ) -> Result<String, ApiError> {
        let Some(prefill) = messages.last_mut().filter(|_| conversation.ends_in_prefill) else {
            return self.run_template(messages, conversation, Turn::Opened);
        };
        let marker = unique_marker();
        prefill.content += &marker;
        let mut text = self.run_template(messages, conversation, Turn::Closed)?;
        let Some(end) = text.rfind(&marker) else {
            return Err(ApiError::invalid(
                "the model's chat template does not show the last message, so it cannot be continued",
            ));
        };
        text.truncate(end);
        Ok(text)
    }

    fn run_template(
        &self,
        messages: Vec<Message>,
        conversation: &Conversation,
        turn: Turn,
    ) -> Result<String, ApiError> {
        let vocabulary = &self.vocabulary;
        let messages = messages.into_iter().map(|message| self.escape(message));
        let tools = conversation.tools.iter().cloned();
        let tools = tools.map(|tool| vocabulary.escape_special_tokens(tool));
        let input = self
            .format
            .adapt(messages.collect(), tools.collect(), vocabulary);
        let variables = &conversation.template_variables;
        self.template
            .render(&input.messages, &input.tools, variables, turn)
    }

    /// Keeps the names of special tokens in a message from being encoded as those tokens.
    fn escape(&self, mut message: Message) -> Message {
        let vocabulary = &self.vocabulary;
        message.content = vocabulary.escape_text(message.content);
        message.reasoning = vocabulary.escape_text(message.reasoning);
        for label in message.labels.values_mut() {
            *label = vocabulary.escape_special_tokens(label.take());
        }
        for call in &mut message.tool_calls {
            call.id = vocabulary.escape_special_tokens(call.id.take());
            call.name = vocabulary.escape_text(std::mem::take(&mut call.name));
            call.arguments = vocabulary.escape_special_tokens(call.arguments.take());
        }
        message
    }
}

//! Between conversations and token ids: a model's tokenizer with its chat template.

pub(crate) mod conversation;
mod detokenize;
mod python_json;
mod template;
mod vocabulary;

use anyhow::{Context, Result};
use serde_json::Value;

use self::conversation::Conversation;
pub(crate) use self::detokenize::Detokenizer;
use self::template::Template;
pub(crate) use self::vocabulary::Vocabulary;
use crate::error::ApiError;
use crate::files::hub::ModelFiles;
use crate::files::text;

/// A model's tokenizer, chat template and stop tokens.
pub struct ChatTokenizer {
    pub(crate) vocabulary: Vocabulary,
    pub(crate) stop_tokens: Vec<u32>,
    template: Template,
}

impl ChatTokenizer {
    /// Reads them from a folder or the Hugging Face hub.
    pub async fn load(model: &str) -> Result<Self> {
        let files = ModelFiles::new(model)?;
        let tokenizer = files.require("tokenizer.json").await?;
        let mut settings = files.json("tokenizer_config.json").await?;
        if let Some(path) = files.find("chat_template.jinja").await? {
            let source = text::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            settings = Value::from_iter(object_entries(settings).chain([("chat_template".into(), source.into())]));
        }
        let model_settings = [files.json("generation_config.json").await?, files.json("config.json").await?];
        let load = move || Self::new(Vocabulary::parse(&std::fs::read(tokenizer)?)?, &settings, &model_settings);
        tokio::task::spawn_blocking(load).await?.with_context(|| format!("cannot load the tokenizer of `{model}`"))
    }

    fn new(vocabulary: Vocabulary, settings: &Value, model_settings: &[Value]) -> Result<Self> {
        let template = Template::new(settings)?;
        let listed = model_settings.iter().map(|settings| &settings["eos_token_id"]);
        let listed = listed.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let mut stop_tokens: Vec<u32> = listed.filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect();
        stop_tokens.extend(template.special_token("eos_token").and_then(|token| vocabulary.id(token)));
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Ok(Self { vocabulary, stop_tokens, template })
    }

    /// The prompt that asks for the conversation's next assistant turn.
    pub(crate) fn render(&self, conversation: &Conversation) -> Result<String, ApiError> {
        let messages: Vec<Value> = conversation.messages.iter().map(conversation::Message::to_template).collect();
        self.template.render(&messages, &[], &conversation.template_variables)
    }
}

fn object_entries(value: Value) -> impl Iterator<Item = (String, Value)> {
    match value {
        Value::Object(entries) => entries.into_iter(),
        _ => serde_json::Map::new().into_iter(),
    }
}

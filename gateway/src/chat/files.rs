//! Reads and writes the files of a tokenizer and its chat template.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rllm_common::hub::{self, ModelFiles};
use rllm_common::text;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Vocabulary;

const TOKENIZER: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const GENERATION: &str = "generation_config.json";
const ADDED_TOKENS: &str = "added_tokens.json";
/// The files in which other libraries keep a tokenizer. Most do not say how a text is split before
/// it is encoded, which only the model's Python code knows, so reading them could give wrong ids.
const OTHER_TOKENIZERS: [&str; 6] = [
    "tiktoken.model",
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "merges.txt",
];
/// The key of the template in [`SETTINGS`].
const TEMPLATE_KEY: &str = "chat_template";

/// What a [`ChatTokenizer`](super::ChatTokenizer) is made from.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenizerFiles {
    /// The text of `tokenizer.json`.
    pub tokenizer_json: String,
    /// `tokenizer_config.json`, with the template in its `chat_template`.
    pub(super) tokenizer_config: Value,
    /// `generation_config.json` and `config.json`, which name stop tokens.
    model_configs: Vec<Value>,
}

impl TokenizerFiles {
    /// The files in which an adapter may bring a tokenizer, a template and stop tokens of its own.
    pub const NAMES: [&str; 5] = [TOKENIZER, SETTINGS, TEMPLATE, GENERATION, ADDED_TOKENS];

    /// Reads a model's tokenizer files from a folder or the Hugging Face hub.
    pub async fn load(model: &str) -> Result<Self> {
        Self::load_adapted(model, None).await
    }

    /// As [`Self::load`], but each file in an adapter's folder wins over the model's.
    pub async fn load_adapted(model: &str, adapter: Option<&Path>) -> Result<Self> {
        let base = ModelFiles::new(model)?;
        let tokenizer = match adapter.map(|folder| folder.join(TOKENIZER)) {
            Some(own) if own.is_file() => own,
            _ => find_tokenizer(&base).await?,
        };
        let mut files = Self {
            tokenizer_json: read_file(&tokenizer)?,
            tokenizer_config: settings_with_template(&base).await?,
            model_configs: base.configs().await?,
        };
        if let Some(folder) = adapter {
            let taking = files.take_settings_of(folder).await;
            taking.with_context(|| format!("cannot use the tokenizer in {}", folder.display()))?;
        }
        Ok(files)
    }

    async fn take_settings_of(&mut self, adapter: &Path) -> Result<()> {
        ensure!(adapter.is_dir(), "that folder is gone");
        let own = ModelFiles::new(&adapter.to_string_lossy())?;
        let settings = settings_with_template(&own).await?;
        if !adapter.join(TOKENIZER).is_file() {
            self.check_has_tokens(&own.json(ADDED_TOKENS).await?, &settings)?;
        }

        let template = match &settings[TEMPLATE_KEY] {
            Value::Null => self.tokenizer_config[TEMPLATE_KEY].take(),
            own => own.clone(),
        };
        if adapter.join(SETTINGS).is_file() {
            self.tokenizer_config = settings;
        }
        self.tokenizer_config[TEMPLATE_KEY] = template;

        let generation = own.json(GENERATION).await?;
        if !generation.is_null() {
            self.model_configs[0] = generation;
        }
        Ok(())
    }

    /// A tokenizer that was saved in the older format lists its added tokens in other files. The
    /// base model's can stand in for it only if it has those tokens too.
    fn check_has_tokens(&self, added_tokens: &Value, settings: &Value) -> Result<()> {
        let mut wanted = Vec::new();
        if let Some(by_text) = added_tokens.as_object() {
            wanted.extend(by_text.keys().map(String::as_str));
        }
        if let Some(by_id) = settings["added_tokens_decoder"].as_object() {
            wanted.extend(by_id.values().filter_map(|token| token["content"].as_str()));
        }
        if wanted.is_empty() {
            return Ok(());
        }

        let vocabulary = Vocabulary::parse(self.tokenizer_json.as_bytes())?;
        for token in wanted {
            ensure!(
                vocabulary.id(token).is_some(),
                "it adds the token `{token}` but has no {TOKENIZER}; save it as a fast tokenizer"
            );
        }
        Ok(())
    }

    /// Writes the files as `transformers` does, over any that are in `folder`.
    pub fn write(&self, folder: &Path) -> Result<()> {
        fs::write(folder.join(TOKENIZER), &self.tokenizer_json)?;

        let mut settings = self
            .tokenizer_config
            .as_object()
            .cloned()
            .unwrap_or_default();
        if let Some(template) = self.tokenizer_config[TEMPLATE_KEY].as_str() {
            fs::write(folder.join(TEMPLATE), template)?;
            settings.shift_remove(TEMPLATE_KEY);
        } else if folder.join(TEMPLATE).exists() {
            // It would win over the named templates that stay in the settings.
            fs::remove_file(folder.join(TEMPLATE))?;
        }
        fs::write(folder.join(SETTINGS), serde_json::to_vec_pretty(&settings)?)?;

        if let Some(generation) = self.model_configs.first()
            && !generation.is_null()
        {
            fs::write(
                folder.join(GENERATION),
                serde_json::to_vec_pretty(generation)?,
            )?;
        }
        Ok(())
    }

    /// Returns the ids that the model's settings name as the end of a text.
    pub fn end_tokens(&self) -> Vec<u32> {
        hub::end_tokens(&self.model_configs)
    }

    /// Hashes the tokenizer and the template. Stored histories depend on this value.
    pub(super) fn fingerprint(&self) -> u64 {
        let template = self.tokenizer_config[TEMPLATE_KEY].to_string();
        xxh3_64_with_seed(template.as_bytes(), xxh3_64(self.tokenizer_json.as_bytes()))
    }

    /// The context length that the files name, if they do.
    pub fn context_length(&self) -> Option<usize> {
        hub::context_length(&self.model_configs)
    }
}

/// Returns the path of a model's `tokenizer.json`, or says how to make one from what it has.
async fn find_tokenizer(files: &ModelFiles) -> Result<PathBuf> {
    if let Some(path) = files.find(TOKENIZER).await? {
        return Ok(path);
    }
    let mut found = Vec::new();
    for name in OTHER_TOKENIZERS {
        if files.find(name).await?.is_some() {
            found.push(name);
        }
    }
    if found.is_empty() {
        return files.require(TOKENIZER).await;
    }
    let model = files.name();
    bail!(
        "model `{model}` has its tokenizer in {}, and only a {TOKENIZER} can be read. Put the \
         model's files into a folder, and convert the tokenizer there with `transformers`; \
         docs/models.md has the script, under \"Other tokenizers\". Then give rllm-train `--model \
         FOLDER`, with `remote.model={model}` on the remote backend, or give rllm-gateway \
         `--tokenizer FOLDER`",
        found.join(" and ")
    )
}

fn read_file(path: &Path) -> Result<String> {
    text::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Returns the tokenizer's settings as an object, with the template in it wherever that is stored.
async fn settings_with_template(files: &ModelFiles) -> Result<Value> {
    let settings = files.json(SETTINGS).await?;
    let mut settings = settings.as_object().cloned().unwrap_or_default();
    if let Some(path) = files.find(TEMPLATE).await? {
        settings.insert(TEMPLATE_KEY.into(), read_file(&path)?.into());
    }
    Ok(settings.into())
}

impl TokenizerFiles {
    /// Returns the id of each token, by its spelling in the tokenizer.
    pub fn token_ids(&self) -> Result<std::collections::HashMap<String, u32>> {
        let tokenizer = tokenizers::Tokenizer::from_bytes(&self.tokenizer_json);
        Ok(tokenizer
            .map_err(anyhow::Error::from_boxed)?
            .get_vocab(true))
    }
}

//! Finds a model's files, in a folder or on the Hugging Face hub, and datasets on the hub.

mod datasets;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use futures::future::BoxFuture;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use serde_json::Value;

pub use self::datasets::{DatasetRepository, Listing};

/// A model, of which files are fetched as they are asked for.
pub struct ModelFiles {
    name: String,
    /// It is `None` for a model in a folder.
    repository: Option<HFRepository<RepoTypeModel>>,
    is_offline: bool,
}

impl ModelFiles {
    /// Takes a folder or a name on the hub. A folder wins over a hub model of the same name.
    pub fn new(name: &str) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self {
                name: name.into(),
                repository: None,
                is_offline: true,
            });
        }
        ensure!(
            is_hub_name(name),
            "model `{name}` is neither a folder nor a hub name such as Qwen/Qwen3-8B"
        );
        let (owner, model) = hf_hub::split_id(name);
        Ok(Self {
            name: name.into(),
            repository: Some(HFClient::new()?.model(owner, model)),
            is_offline: is_offline(),
        })
    }

    /// Finds only what is on this machine.
    pub fn offline(self) -> Self {
        Self {
            is_offline: true,
            ..self
        }
    }

    /// The name or folder, as it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the path of a file that the model must have.
    pub async fn require(&self, file: &str) -> Result<PathBuf> {
        if let Some(path) = self.find(file).await? {
            return Ok(path);
        }
        let name = &self.name;
        if self.repository.is_some() {
            bail!("model `{name}` is not a folder, and the hub has no {file} under that name");
        }
        bail!("the model folder `{name}` has no {file}")
    }

    /// Returns the path of a file, if the model has it.
    ///
    /// What is in the cache is used without asking the hub.
    pub fn find<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<PathBuf>>> {
        Box::pin(async move {
            if let Some(repository) = &self.repository {
                return self.find_on_hub(repository, file).await;
            }
            let path = Path::new(&self.name).join(file);
            Ok(path.is_file().then_some(path))
        })
    }

    async fn find_on_hub(
        &self,
        repository: &HFRepository<RepoTypeModel>,
        file: &str,
    ) -> Result<Option<PathBuf>> {
        let name = &self.name;
        let request = || repository.download_file().filename(file);
        let mut found = request().local_files_only(true).send().await;
        if !self.is_offline && matches!(found, Err(HFError::LocalEntryNotFound { .. })) {
            if file.ends_with(".safetensors") {
                tracing::info!("downloading {file} of {name}");
            }
            found = request().local_files_only(false).send().await;
        }

        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(
                HFError::RepoNotFound { .. }
                | HFError::AuthRequired { .. }
                | HFError::Forbidden { .. },
            ) => bail!(
                "model `{name}` is not a folder, and the hub does not give it out: check the name, \
                 or set HF_TOKEN"
            ),
            Err(error) => bail!("cannot download {file} of model `{name}`: {error}"),
        }
    }

    /// Reads a JSON file, or returns null if the model has no such file.
    pub async fn json(&self, file: &str) -> Result<Value> {
        let Some(path) = self.find(file).await? else {
            return Ok(Value::Null);
        };
        read_json(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Reads `generation_config.json` and `config.json`.
    pub async fn configs(&self) -> Result<Vec<Value>> {
        Ok(vec![
            self.json("generation_config.json").await?,
            self.json("config.json").await?,
        ])
    }

    /// Returns the ids that the model's settings name as the end of a text.
    pub async fn end_tokens(&self) -> Result<Vec<u32>> {
        Ok(end_tokens(&self.configs().await?))
    }
}

/// Tells whether `name` has the form `MODEL` or `OWNER/MODEL`.
fn is_hub_name(name: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(is_allowed)
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}

fn read_json(path: &Path) -> Result<Value> {
    Ok(serde_json::from_str(&crate::text::read(path)?)?)
}

/// Returns the ids that the `eos_token_id` of any of these settings names, also under
/// `text_config`.
pub fn end_tokens(configs: &[Value]) -> Vec<u32> {
    let token_id = |id: &Value| u32::try_from(id.as_u64()?).ok();
    let mut tokens = Vec::new();
    for config in configs {
        for part in [config, &config["text_config"]] {
            match &part["eos_token_id"] {
                Value::Array(ids) => tokens.extend(ids.iter().filter_map(token_id)),
                id => tokens.extend(token_id(id)),
            }
        }
    }
    tokens
}

/// Returns the context length that any of these settings states, also for the text part of a model
/// that has several parts.
#[doc(hidden)]
pub fn context_length(configs: &[Value]) -> Option<usize> {
    const TEXT_PARTS: [&str; 5] = [
        "/text_config",
        "/llm_config",
        "/language_config",
        "/thinker_config/text_config",
        "",
    ];
    const KEYS: [&str; 4] = [
        "max_position_embeddings",
        "n_positions",
        "seq_length",
        "max_seq_len",
    ];
    for config in configs {
        for part in TEXT_PARTS.iter().filter_map(|path| config.pointer(path)) {
            if let Some(length) = KEYS.iter().find_map(|key| part[key].as_u64()) {
                return usize::try_from(length).ok();
            }
        }
    }
    None
}

fn is_offline() -> bool {
    let value = std::env::var("HF_HUB_OFFLINE").unwrap_or_default();
    matches!(value.to_lowercase().as_str(), "1" | "true" | "yes" | "on")
}

//! Lets `model.name` be a run's folder, a checkpoint or a PEFT adapter, as well as a whole model.

mod export;
mod locate;
mod remote;
mod suffix;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rllm_common::hub::ModelFiles;
use rllm_common::text;
use rllm_gateway::ChatTokenizer;
use rllm_gateway::internal::TokenizerFiles;
use serde_json::Value;

pub use self::export::export;
pub use self::remote::RemoteCheckpoint;
use crate::adapters::{ADAPTER_SETTINGS, ADAPTER_WEIGHTS, AdapterSettings};
use crate::config::{BackendKind, ModelConfig, TrainConfig};
use crate::run_folder::{KeptFile, RunFolder, check_weights, run_of};

/// The model that `model.name` stands for.
pub struct Resolved {
    /// The settings for a backend. For an adapter or a remote checkpoint, `model.name` is now the
    /// base model, and `model.start` is the folder of what was trained over it.
    pub config: TrainConfig,
    /// The name as it was given, but with a run's folder replaced by one of its checkpoints.
    pub name: String,
}

impl Resolved {
    /// Finds the model to sample from or to export. An adapter brings its own rank and alpha.
    pub async fn new(given: &TrainConfig) -> Result<Self> {
        let given = &suffix::split_off(given)?;
        let name = locate::pin(&given.model.name)?;
        let start = locate::start(&name).await?;
        Self::with_start(given, name, start).await
    }

    /// Finds the model that the run in `folder` starts from, or started from if it is resumed.
    pub(crate) async fn for_training(given: &TrainConfig, folder: &RunFolder) -> Result<Self> {
        let given = &suffix::split_off(given)?;
        let mut resolved = match folder.saved_model_settings() {
            Some(saved) => {
                let name = locate::pin_as_before(&given.model.name, &saved.name);
                Self::with_start(given, name, folder.kept_start()).await?
            }
            None => Self::new(given).await?,
        };
        resolved.apply_lora_settings(&given.model)?;
        resolved.config.validate_for_training()?;
        folder.check_same_model(&resolved.settings())?;
        Ok(resolved)
    }

    /// Announces the run's weights, and begins its folder with them and with its settings.
    pub(crate) fn begin_run(
        &self,
        folder: &mut RunFolder,
        resumed_step: Option<usize>,
    ) -> Result<()> {
        self.announce();
        folder.begin_start(&self.files_to_keep()?, &self.settings(), resumed_step)
    }

    /// Says what a run starts from, if that is more than a plain model.
    fn announce(&self) {
        let name = &self.name;
        let model = &self.config.model;
        let Some(start) = &model.start else {
            if run_of(Path::new(name)).is_some() {
                tracing::info!("the run's model is {name}, so that checkpoint must be kept");
            }
            return;
        };
        let Some(rank) = model.lora_rank else {
            tracing::info!("the run trains all weights, starting from those of {name}");
            return;
        };
        let alpha = model.lora_alpha;
        tracing::info!("the run goes on from the adapter {name}, at rank {rank} and alpha {alpha}");
        if AdapterSettings::read(start).is_ok_and(|adapter| adapter.has_modules_to_save()) {
            tracing::info!("the adapter's `modules_to_save` are used and kept, but not trained");
        }
    }

    async fn with_start(given: &TrainConfig, name: String, start: Option<PathBuf>) -> Result<Self> {
        check_weights(start.as_deref().unwrap_or(Path::new(&name)))?;
        let mut config = given.clone();
        match &start {
            None => config.model.name = name.clone(),
            Some(folder) if RemoteCheckpoint::is_in(folder) => {
                RemoteCheckpoint::read(folder)?.apply_to(&mut config);
            }
            Some(folder) => {
                ensure!(
                    config.backend == BackendKind::Local,
                    "--backend remote cannot send the adapter {name} to a server; use --backend \
                     local, or export the adapter and start the server with that model"
                );
                let adapter = AdapterSettings::read(folder)?;
                if !adapter.unknown_keys.is_empty() {
                    let keys = adapter.unknown_keys.join("`, `");
                    tracing::warn!("the adapter {name} has settings that are not used: `{keys}`");
                }
                config.model.name = base_model(&adapter, folder).await?;
                check_weights(Path::new(&config.model.name))?;
                config.model.lora_rank = Some(adapter.highest_rank());
                config.model.lora_alpha = adapter.default_alpha();
            }
        }
        config.model.start = start;
        config
            .validate()
            .with_context(|| format!("cannot use {name}"))?;
        Ok(Self { config, name })
    }

    /// An adapter keeps its shape, so a rank or an alpha that would have no effect is refused.
    fn apply_lora_settings(&mut self, given: &ModelConfig) -> Result<()> {
        let own = &mut self.config.model;
        let Some(start) = &own.start else {
            return Ok(());
        };
        let defaults = ModelConfig::default();
        let mut ranks = vec![defaults.lora_rank, own.lora_rank];
        if self.config.backend == BackendKind::Local {
            if given.lora_rank.is_none() {
                // The backend merges the adapter, and then trains all weights.
                own.lora_rank = None;
                return Ok(());
            }
            ranks.push(Some(AdapterSettings::read(start)?.default_rank()));
        }

        let name = &self.name;
        let remedy = "leave it unset, or export the adapter and train a new one over that model";
        ensure!(
            ranks.contains(&given.lora_rank),
            "{name} has rank {}, which --lora-rank (`model.lora_rank`) cannot change; {remedy}",
            Value::from(own.lora_rank)
        );
        ensure!(
            [defaults.lora_alpha, own.lora_alpha].contains(&given.lora_alpha),
            "{name} has alpha {}, which `model.lora_alpha` cannot change; {remedy}",
            own.lora_alpha
        );
        Ok(())
    }

    /// Returns the settings as a run saves them.
    pub(crate) fn settings(&self) -> TrainConfig {
        let mut settings = self.config.clone();
        settings.model.name = self.name.clone();
        settings
    }

    pub(crate) async fn tokenizer(&self) -> Result<Arc<ChatTokenizer>> {
        let model = &self.config.model;
        let tokenizer = ChatTokenizer::load_adapted(&model.name, model.start.as_deref()).await?;
        Ok(Arc::new(tokenizer))
    }

    /// Lists what a run must keep, to start from the same weights again when it is resumed.
    fn files_to_keep(&self) -> Result<Vec<KeptFile>> {
        let Some(folder) = &self.config.model.start else {
            return Ok(Vec::new());
        };
        let copied = |name| KeptFile::Copied {
            name,
            from: folder.join(name),
        };
        if RemoteCheckpoint::is_in(folder) {
            return Ok(vec![copied(RemoteCheckpoint::FILE)]);
        }

        let settings = text::read(&folder.join(ADAPTER_SETTINGS))?;
        let mut content: serde_json::Map<String, Value> = serde_json::from_str(&settings)?;
        let base_model = self.config.model.name.clone();
        content.insert("base_model_name_or_path".into(), base_model.into());
        let settings = KeptFile::Json {
            name: ADAPTER_SETTINGS,
            content: content.into(),
        };
        let mut files = vec![settings, copied(ADAPTER_WEIGHTS)];
        for name in TokenizerFiles::NAMES {
            if folder.join(name).is_file() {
                files.push(copied(name));
            }
        }
        Ok(files)
    }
}

/// Names the model under the adapter in `folder`. A folder gets a path that holds from anywhere.
async fn base_model(adapter: &AdapterSettings, folder: &Path) -> Result<String> {
    // As in `transformers`, a model that lies beside its adapter wins over the one that it names.
    let has_weights = locate::MODEL_WEIGHTS
        .iter()
        .any(|file| folder.join(file).is_file());
    if has_weights && folder.join("config.json").is_file() {
        return Ok(folder.canonicalize()?.to_string_lossy().into());
    }

    let remedy = || {
        format!(
            "cannot find the adapter's base model; put it in `base_model_name_or_path` of {}",
            folder.join(ADAPTER_SETTINGS).display()
        )
    };
    let name = adapter.base_model.as_deref().with_context(remedy)?;
    let files = ModelFiles::new(name).with_context(remedy)?;
    files.require("config.json").await.with_context(remedy)?;
    match Path::new(name).canonicalize() {
        Ok(path) if path.is_dir() => Ok(path.to_string_lossy().into()),
        _ => Ok(name.into()),
    }
}

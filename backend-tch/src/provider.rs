//! Opens backends on this machine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rllm_common::hub::ModelFiles;
use rllm_trainer_core::config::{BackendKind, FastPath};
use rllm_trainer_core::internal::{AdapterHost, AdapterSettings, Gpus, Lora, RemoteCheckpoint};
use rllm_trainer_core::{Backend, BackendProvider, TrainConfig, async_trait};
use tch::Device;

use crate::backend::{LocalBackend, LocalHost};
use crate::engine::handle::EngineHandle;
use crate::engine::{Engine, WeightsSpec};
use crate::fetch::{fetch, model_config};
use crate::models::TextPart;
use crate::placement::{Placement, gpu_count};
use crate::weights::{BaseModel, ModelSource, SavedAdapter};
use crate::{rates, self_test};

/// Opens backends on this machine, by the `model` and `local` settings.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct LocalProvider {
    /// The `rllm-train` that runs the self-test. A library has no program of its own to start.
    program: Option<PathBuf>,
}

impl LocalProvider {
    /// Makes a provider for `rllm-train`, whose `self-test` subcommand it may start.
    #[doc(hidden)]
    pub fn for_command() -> Self {
        Self {
            program: std::env::current_exe().ok(),
        }
    }

    async fn start_engine(
        &self,
        source: ModelSource,
        config: &TrainConfig,
    ) -> Result<Arc<EngineHandle>> {
        let mut config = config.clone();
        if config.local.fast_paths == [FastPath::Auto] {
            let mut paths = self_test::choose(&config.local, self.program.as_deref()).await?;
            paths.retain(|path| {
                *path != FastPath::FlashAttention || source.config.suits_flash_attention()
            });
            config.local.fast_paths = paths;
        }
        EngineHandle::spawn(source, config).await
    }

    async fn open_backend(
        &self,
        source: ModelSource,
        config: &TrainConfig,
        spec: WeightsSpec,
    ) -> Result<LocalBackend> {
        let engine = self.start_engine(source, config).await?;
        let mut backend = LocalBackend::open(&engine, spec).await?;
        if config.model.start.is_some() {
            backend.start_at_given_adapter().await?;
        }
        engine.announce().await?;
        Ok(backend)
    }

    /// Loads the model for a server of adapters.
    #[doc(hidden)]
    pub async fn host(&self, config: &TrainConfig) -> Result<Arc<dyn AdapterHost>> {
        self.check(config).await?;
        let source = fetch(&config.model.name, config.model.start.as_deref()).await?;
        let engine = self.start_engine(source, config).await?;
        engine
            .run(Engine::load_base)
            .await
            .with_context(|| format!("cannot load model `{}`", config.model.name))?;
        engine.announce().await?;
        Ok(Arc::new(LocalHost {
            engine,
            model: config.model.clone(),
        }))
    }
}

/// The export of a remote checkpoint merges its adapter if it can. For Qwen3-MoE and Qwen3.5, that
/// could mean downloading a model hundreds of times as large, so it waits for a second export.
async fn check_merges_unasked(name: &str) -> Result<()> {
    let model = model_config(&ModelFiles::new(name)?).await?;
    ensure!(
        !model.has_experts() && model.text_part == TextPart::Whole,
        "model `{name}` may not fit in memory; to merge the adapter all the same, run \
         `rllm-train export` on it"
    );
    Ok(())
}

#[async_trait]
impl BackendProvider for LocalProvider {
    async fn check(&self, config: &TrainConfig) -> Result<()> {
        let placement = Placement::choose(&config.local)?;
        if config.is_rehearsal {
            rates::suggest_bf16(placement).await?;
        }
        let model = model_config(&ModelFiles::new(&config.model.name)?).await?;
        if let Some(folder) = &config.model.start {
            let adapter = SavedAdapter::read(folder, &model)?;
            if config.inference.is_used() {
                adapter.check_for_servers()?;
            }
        }
        Ok(())
    }

    fn gpus(&self, config: &TrainConfig) -> Result<Gpus> {
        let training = match Placement::choose(&config.local)?.device {
            Device::Cuda(index) => Some(index),
            _ => None,
        };
        Ok(Gpus {
            count: gpu_count(),
            training,
        })
    }

    async fn open(
        &self,
        config: &TrainConfig,
        checkpoint: Option<&Path>,
    ) -> Result<Box<dyn Backend>> {
        ensure!(
            !checkpoint.is_some_and(RemoteCheckpoint::is_in),
            "the checkpoint is on a server; use --backend remote"
        );
        let checkpoint_adapter = checkpoint.filter(|folder| AdapterSettings::is_in(folder));
        let adapter = config.model.start.as_deref().or(checkpoint_adapter);
        let source = fetch(&config.model.name, adapter).await?;
        ensure!(
            !(source.has_false_tie && config.inference.is_used()),
            "with --inference, a server could drop the `lm_head` of model `{}`; set \
             `tie_word_embeddings` to false in its config.json",
            config.model.name
        );
        // An adapter to start from is part of the source, and has nothing more to load.
        let is_start = checkpoint_adapter.is_some() && !config.resume;
        let saved = if is_start { None } else { checkpoint };
        let spec = WeightsSpec {
            lora: Lora::of_run(config),
            seed: config.training.seed,
            saved: saved.map(Path::to_owned),
            with_saved_optimizer: config.resume,
        };
        let backend = self
            .open_backend(source, config, spec)
            .await
            .with_context(|| format!("cannot load model `{}`", config.model.name))?;
        Ok(Box::new(backend))
    }

    async fn export(
        &self,
        config: &TrainConfig,
        adapter: Option<&Path>,
        folder: &Path,
    ) -> Result<()> {
        if config.backend != BackendKind::Local {
            check_merges_unasked(&config.model.name).await?;
        }
        let peft_adapter = adapter.filter(|path| AdapterSettings::is_in(path));
        let source = fetch(&config.model.name, peft_adapter).await?;
        let saved_model = match peft_adapter {
            Some(_) => None,
            None => adapter.map(Path::to_owned),
        };
        let folder = folder.to_owned();
        tokio::task::spawn_blocking(move || {
            let mut base = BaseModel::new(source, Placement::PLAIN_CPU);
            let parameters = base.parameters(None, saved_model.as_deref(), 0)?;
            base.save(&parameters, &folder)
        })
        .await?
    }
}

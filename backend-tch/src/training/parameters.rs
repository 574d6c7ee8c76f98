//! The model's weights, and which of them are trained: a LoRA adapter, or all.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rllm_trainer_core::{TrainConfig, Weights};
use serde_json::{Value, json};
use tch::{Kind, Tensor};

use crate::model::tensors::{self, Tensors};
use crate::model::{Adapter, Decoder, ModelConfig, adapter_names};
use crate::placement::Placement;

const ADAPTER_FILE: &str = "adapter_model.safetensors";
const MODEL_FILE: &str = "model.safetensors";

/// A model whose files are on this machine.
pub(crate) struct ModelSource {
    pub name: String,
    pub config: ModelConfig,
    pub weight_files: Vec<PathBuf>,
    /// The configuration and the tokenizer, which make a folder of weights a model.
    pub side_files: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
struct Lora {
    rank: usize,
    alpha: f64,
}

pub(crate) struct Parameters {
    source: ModelSource,
    placement: Placement,
    lora: Option<Lora>,
    /// The model as it was given. Full fine-tuning loads it only if a KL penalty asks for it.
    base: Option<Tensors>,
    /// In f32.
    pub trained: Tensors,
}

impl Parameters {
    pub fn open(source: ModelSource, placement: Placement, config: &TrainConfig, saved: Option<&Path>) -> Result<Self> {
        let lora = config.model.lora_rank.map(|rank| Lora { rank, alpha: config.model.lora_alpha });
        let exact = Placement { kind: Kind::Float, ..placement };
        let trained = match (lora, saved) {
            (Some(lora), None) => lora.initial(&source.config, config.training.seed, exact)?,
            (Some(lora), Some(saved)) => {
                tensors::load(&[saved.join(ADAPTER_FILE)], &lora.shapes(&source.config), |_| false, exact)?
            }
            (None, None) => source.load(&source.weight_files, exact)?,
            (None, Some(saved)) => source.load(&[saved.join(MODEL_FILE)], exact)?,
        };
        trained.values().try_for_each(|tensor| tensor.f_set_requires_grad(true).map(drop))?;
        let mut parameters = Self { source, placement, lora, base: None, trained };
        if lora.is_some() {
            parameters.decoder(Weights::Base)?;
        }
        Ok(parameters)
    }

    pub fn decoder(&mut self, weights: Weights) -> Result<Decoder> {
        let (config, placement) = (&self.source.config, self.placement);
        if weights == Weights::Current && self.lora.is_none() {
            return Decoder::new(config, placement, &self.trained, None);
        }
        let base = match &mut self.base {
            Some(base) => base,
            unloaded => unloaded.insert(self.source.load(&self.source.weight_files, placement)?),
        };
        let lora = self.lora.filter(|_| weights == Weights::Current);
        let adapter = lora.map(|lora| Adapter { tensors: &self.trained, scale: lora.scale() });
        Decoder::new(config, placement, base, adapter)
    }

    /// Writes an adapter that PEFT loads, or a model that `transformers` loads.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let Some(lora) = self.lora else { return self.source.save_with(&self.trained, folder) };
        // A folder's path must hold wherever the adapter is loaded from.
        let base =
            std::fs::canonicalize(&self.source.name).map_or(self.source.name.clone(), |it| it.to_string_lossy().into());
        let settings = serde_json::to_vec_pretty(&lora.peft_config(&base))?;
        std::fs::write(folder.join("adapter_config.json"), settings)?;
        tensors::save(&folder.join(ADAPTER_FILE), &self.trained)
    }

    /// Writes a whole model, with the adapter merged in.
    pub fn export(self, folder: &Path) -> Result<()> {
        let (Some(lora), Some(weights)) = (self.lora, &self.base) else { return self.save(folder) };
        let _no_grad = tch::no_grad_guard();
        for (name, _) in (0..self.source.config.layers).flat_map(|layer| self.source.config.linears(layer)) {
            let [down, up] = adapter_names(&name).map(|name| &self.trained[&name]);
            let _ =
                weights[&format!("{name}.weight")].shallow_clone().f_addmm_(&up.f_mul_scalar(lora.scale())?, down)?;
        }
        self.source.save_with(weights, folder)
    }
}

impl ModelSource {
    fn load(&self, files: &[PathBuf], placement: Placement) -> Result<Tensors> {
        tensors::load(files, &self.config.shapes(), |name| self.config.is_redundant(name), placement)
    }

    /// Writes this model with other weights, in f32.
    fn save_with(&self, weights: &Tensors, folder: &Path) -> Result<()> {
        for (name, path) in self.side_files.iter().filter_map(|path| Some((path.file_name()?, path))) {
            let mut content = std::fs::read(path)?;
            // `transformers` loads in the precision named here, and the original's would round the training away.
            if name == "config.json" {
                let mut config: Value = serde_json::from_str(&rllm_gateway::internal::text::read(path)?)?;
                (config["dtype"], config["torch_dtype"]) = ("float32".into(), "float32".into());
                content = serde_json::to_vec_pretty(&config)?;
            }
            std::fs::write(folder.join(name), content)?;
        }
        tensors::save(&folder.join(MODEL_FILE), weights)
    }
}

impl Lora {
    fn scale(self) -> f64 {
        self.alpha / self.rank as f64
    }

    fn shapes(self, config: &ModelConfig) -> tensors::Shapes {
        let linears = (0..config.layers).flat_map(|layer| config.linears(layer));
        let halves = linears.flat_map(|(name, [outputs, inputs])| {
            adapter_names(&name).into_iter().zip([vec![self.rank as i64, inputs], vec![outputs, self.rank as i64]])
        });
        halves.collect()
    }

    /// As PEFT starts one: A is uniform and B is zero, so the adapter changes nothing yet.
    fn initial(self, config: &ModelConfig, seed: u64, placement: Placement) -> Result<Tensors> {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let start = |(name, shape): (String, Vec<i64>)| {
            let bound = if name.contains("lora_A") { (shape[1] as f32).sqrt().recip() } else { 0.0 };
            let values: Vec<f32> = (0..shape[0] * shape[1]).map(|_| bound * random.random_range(-1.0..1.0)).collect();
            Ok((name, Tensor::f_from_slice(&values)?.f_view(&*shape)?.f_to(placement.device)?.f_detach()?))
        };
        self.shapes(config).into_iter().map(start).collect()
    }

    fn peft_config(self, base_model: &str) -> Value {
        json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        })
    }
}

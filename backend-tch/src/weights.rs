//! A base model, and the weights that are trained over it: a LoRA adapter, or a whole model.

mod layout;
mod lora;
mod model_file;
mod saved_adapter;
mod source;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rllm_trainer_core::internal::{ADAPTER_WEIGHTS, Lora};
use tch::Kind;

use self::layout::Layout;
pub(crate) use self::saved_adapter::SavedAdapter;
use self::source::MODEL_FILE;
pub(crate) use self::source::{ModelSource, SideFiles};
use crate::models::{
    Decoder, EMBEDDING, HEAD, LoraWeights, place_side_by_side, stays_in_f32, weight_of,
};
use crate::placement::Placement;
use crate::tensors::{self, Tensors};

/// The model as it was given, which training never changes.
pub(crate) struct BaseModel {
    pub source: ModelSource,
    pub placement: Placement,
    /// These are loaded when first needed. Full fine-tuning needs them only for a KL penalty.
    tensors: Option<Tensors>,
    /// An adapter that lies under every other. It is not merged, since bf16 would round it away.
    frozen: Option<Parameters>,
}

/// A set of weights: a LoRA adapter, or a whole model. The default has no tensors, and stands for
/// the base model.
#[derive(Default)]
pub(crate) struct Parameters {
    /// It is empty for a whole model.
    layout: Layout,
    pub tensors: Tensors,
}

impl Parameters {
    pub fn is_whole_model(&self) -> bool {
        self.layout.modules.is_empty() && !self.tensors.is_empty()
    }

    /// Makes a copy that training does not change. An adapter stays in f32, and a whole model takes
    /// the precision `kind`.
    pub fn snapshot(&self, kind: Kind) -> Result<Self> {
        let kind = if self.is_whole_model() {
            kind
        } else {
            Kind::Float
        };
        let mut tensors = Tensors::new();
        for (name, tensor) in &self.tensors {
            let kind = if stays_in_f32(name) {
                Kind::Float
            } else {
                kind
            };
            tensors.insert(
                name.clone(),
                tensor.f_detach()?.f_to_dtype(kind, false, true)?,
            );
        }
        Ok(Self {
            layout: self.layout.clone(),
            tensors,
        })
    }
}

impl BaseModel {
    pub fn new(source: ModelSource, placement: Placement) -> Self {
        Self {
            source,
            placement,
            tensors: None,
            frozen: None,
        }
    }

    /// Makes the adapter that was given with the model a part of it. New adapters then go over that
    /// one, where they would have gone on from it.
    pub fn freeze_given_adapter(&mut self) -> Result<()> {
        if self.source.adapter.is_some() {
            self.frozen = Some(self.given_adapter()?);
        }
        Ok(())
    }

    /// Reads the adapter that was given with the model.
    pub fn given_adapter(&self) -> Result<Parameters> {
        let adapter = self
            .source
            .adapter
            .as_ref()
            .context("there is no adapter")?;
        let layout = adapter.layout.clone();
        let in_f32 = self.placement.in_f32();
        let tensors = tensors::read(&adapter.low_rank, &layout.shapes(), |_| false, in_f32)?;
        for (name, tensor) in &tensors {
            let is_finite = tensor.f_isfinite()?.f_all()?.f_int64_value(&[])? != 0;
            ensure!(
                is_finite,
                "the adapter's tensor {name} holds NaN or infinity"
            );
        }
        Ok(Parameters { layout, tensors })
    }

    /// Loads the parameters in the folder `saved`, or else makes the ones to start from. They are
    /// in f32.
    pub fn parameters(
        &mut self,
        lora: Option<Lora>,
        saved: Option<&Path>,
        seed: u64,
    ) -> Result<Parameters> {
        let Some(lora) = lora else {
            return self.whole_model(saved);
        };
        let given = match &self.frozen {
            Some(_) => None,
            None => self.source.adapter.as_ref(),
        };
        let uniform = Layout::uniform(lora, &self.source.config);
        let adapter = match (given, saved) {
            (None, None) => self.new_adapter(uniform, seed)?,
            (None, Some(saved)) => self.saved_adapter(uniform, saved)?,
            (Some(_), None) => self.given_adapter()?,
            (Some(given), Some(saved)) => self.saved_adapter(given.layout.clone(), saved)?,
        };
        self.load()?;
        Ok(adapter)
    }

    fn new_adapter(&self, layout: Layout, seed: u64) -> Result<Parameters> {
        ensure!(
            !layout.modules.is_empty(),
            "the adapter would change nothing, since this model's MLPs are all routed experts, \
             which a new adapter leaves as they are"
        );
        if self.source.config.has_experts() {
            tracing::info!("a new adapter leaves the routers and the routed experts as they are");
        }
        lora::initial(layout, seed, self.placement.in_f32())
    }

    fn whole_model(&mut self, saved: Option<&Path>) -> Result<Parameters> {
        let in_f32 = self.placement.in_f32();
        let tensors = match saved {
            Some(saved) => {
                let stored = self.source.index(&saved.join(MODEL_FILE))?;
                // A run of an earlier release went by the tying flag, and must go on as it began.
                if self.source.has_false_tie && !stored.contains_key(&weight_of(HEAD)) {
                    self.source.config.tied = true;
                }
                self.source.read_from(&stored, in_f32)?
            }
            None => self.source.read(in_f32)?,
        };
        if saved.is_none() && self.source.adapter.is_some() {
            lora::merge(&self.given_adapter()?, &tensors)?;
        }
        Ok(Parameters {
            layout: Layout::default(),
            tensors,
        })
    }

    /// Reads an adapter that [`Self::save`] wrote.
    fn saved_adapter(&self, layout: Layout, folder: &Path) -> Result<Parameters> {
        let shapes = match &self.frozen {
            Some(frozen) => lora::stacked_layout(&frozen.layout, &layout).shapes(),
            None => layout.shapes(),
        };
        // The rest of the file is a copy of what the given adapter has replaced already.
        let is_copy = |name: &str| self.source.adapter.is_some() && !name.contains(".lora_");
        let stored = self.source.index(&folder.join(ADAPTER_WEIGHTS))?;
        let tensors = tensors::read(&stored, &shapes, is_copy, self.placement.in_f32())?;
        match &self.frozen {
            Some(_) => lora::unstack(&tensors, layout),
            None => Ok(Parameters { layout, tensors }),
        }
    }

    /// Returns the base model's tensors, which are read from disk the first time.
    pub fn load(&mut self) -> Result<&Tensors> {
        let tensors = match self.tensors.take() {
            Some(tensors) => tensors,
            None => self.read()?,
        };
        Ok(self.tensors.insert(tensors))
    }

    fn read(&self) -> Result<Tensors> {
        let mut tensors = self.source.read(self.placement)?;
        if self.placement.fast.kernels {
            place_side_by_side(&self.source.config, &mut tensors)?;
        }
        Ok(tensors)
    }

    /// Returns the sum of the frozen adapter, if there is one, and `adapter`.
    fn over_frozen(&self, adapter: &Parameters) -> Result<Parameters> {
        match &self.frozen {
            Some(frozen) => lora::stack(frozen, adapter),
            None => Ok(Parameters {
                layout: adapter.layout.clone(),
                tensors: tensors::share(&adapter.tensors),
            }),
        }
    }

    /// Makes a decoder that computes with these parameters.
    pub fn decoder(&mut self, parameters: &Parameters) -> Result<Decoder> {
        let config = self.source.config.clone();
        let placement = self.placement;
        if parameters.is_whole_model() {
            return Decoder::new(&config, placement, &parameters.tensors, None);
        }
        let adapter = self.over_frozen(parameters)?;
        let lora = LoraWeights {
            tensors: &adapter.tensors,
            scales: &adapter.layout.scales(),
        };
        Decoder::new(&config, placement, self.load()?, Some(lora))
    }

    /// Writes an adapter that PEFT loads, or a model that `transformers` loads.
    pub fn save(&self, parameters: &Parameters, folder: &Path) -> Result<()> {
        if parameters.is_whole_model() {
            return self.source.save_model(&parameters.tensors, folder);
        }
        self.source.save_own_tokenizer(folder)?;
        self.source
            .save_adapter(&self.over_frozen(parameters)?, folder)
    }

    /// Writes the weights in the plainest form, since servers read less than PEFT does.
    pub fn save_for_servers(&self, parameters: &Parameters, folder: &Path) -> Result<()> {
        let config = &self.source.config;
        if parameters.is_whole_model() {
            // On a CPU, vLLM keeps a packed copy of the head, and a reload renews it only if the
            // file has one.
            let mut weights = tensors::share(&parameters.tensors);
            if config.tied {
                let embedding = weights[&weight_of(EMBEDDING)].shallow_clone();
                weights.insert(weight_of(HEAD), embedding);
            }
            self.source.save_model(&weights, folder)
        } else if parameters.layout.is_plain(config) {
            self.source.save_adapter(parameters, folder)
        } else {
            let plain = lora::widen(parameters, config, self.placement)?;
            self.source.save_adapter(&plain, folder)
        }
    }
}

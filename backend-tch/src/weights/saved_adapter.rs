//! Reads an adapter as PEFT saves it. Each tensor in its file is either used or refused.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rllm_trainer_core::internal::{ADAPTER_SETTINGS, ADAPTER_WEIGHTS, AdapterSettings};

use super::layout::{Adapted, Layout, target_name};
use super::model_file;
use crate::models::{
    EMBEDDING, EXPERTS_DOWN, EXPERTS_GATE_AND_UP, HEAD, LinearRole, LoraNames, ModelConfig,
    PEFT_PREFIX, nested, unnested, weight_of,
};
use crate::tensors::{self, Index, Stored};

pub(crate) struct SavedAdapter {
    pub(super) layout: Layout,
    /// The low-rank tensors, under PEFT's names.
    pub(super) low_rank: Index,
    /// The size of the vocabulary, which is that of the adapter's embedding if it has one.
    pub(super) vocabulary: i64,
    /// The tensors of `modules_to_save`, under the model's names. Each replaces only its own.
    saved_modules: Index,
    /// The embedding and the head as PEFT saves them otherwise. Each also replaces what is tied
    /// to it.
    saved_embeddings: Index,
    keeps_tying: bool,
    /// Whether it was made over a model that also reads images, and not over its text part alone.
    is_nested: bool,
    /// The modules that the settings target but the file has no tensors for.
    pub unfilled_targets: Vec<String>,
}

impl SavedAdapter {
    /// Reads the adapter in `folder`, and checks that it fits a model with this `config`.
    pub fn read(folder: &Path, config: &ModelConfig) -> Result<Self> {
        let settings = AdapterSettings::read(folder)?;
        let file = folder.join(ADAPTER_WEIGHTS);
        ensure!(
            file.is_file() || !folder.join("adapter_model.bin").exists(),
            "{} has only adapter_model.bin; load it with PEFT and save it as {ADAPTER_WEIGHTS}",
            folder.display()
        );
        Self::sort_tensors(tensors::index(&[file])?, &settings, config)
            .with_context(|| format!("cannot use the adapter in {}", folder.display()))
    }

    fn sort_tensors(
        stored: Index,
        settings: &AdapterSettings,
        config: &ModelConfig,
    ) -> Result<Self> {
        let is_nested = stored.keys().any(|name| unnested(name) != *name);
        let mut stored = model_file::with_our_names(stored, config)?;
        ensure!(
            !model_file::has_separate_experts(&stored),
            "it has tensors for each expert separately, as under `transformers` 4; load it with \
             a recent PEFT and save it again"
        );
        let mut config = config.clone();
        config.tied = false;
        if let Some(rows) = saved_vocabulary(&stored) {
            config.vocabulary = rows;
        }
        let mut adapter = Self {
            layout: Layout::default(),
            low_rank: Index::new(),
            vocabulary: config.vocabulary,
            saved_modules: Index::new(),
            saved_embeddings: Index::new(),
            keeps_tying: settings.keeps_tying,
            is_nested,
            unfilled_targets: Vec::new(),
        };
        adapter.take_low_rank(&mut stored, settings, &config)?;
        adapter.take_saved_modules(&mut stored, settings, &config)?;
        adapter.take_saved_embeddings(&mut stored, &config)?;

        if let Some(name) = stored.keys().next() {
            bail!("its tensor {name} is not supported, or does not belong to this base model");
        }
        ensure!(!adapter.low_rank.is_empty(), "it has no LoRA tensors");
        Ok(adapter)
    }

    /// Returns the name that a module has in the adapter's settings.
    fn in_settings(&self, module: &str) -> String {
        if self.is_nested {
            nested(module)
        } else {
            module.into()
        }
    }

    fn take_low_rank(
        &mut self,
        stored: &mut Index,
        settings: &AdapterSettings,
        config: &ModelConfig,
    ) -> Result<()> {
        self.layout.is_rank_stabilized = settings.is_rank_stabilized;
        self.check_experts(settings, config)?;
        for module in config.adaptable_modules() {
            let name = module.name;
            let LoraNames { down, up } = LoraNames::of(&name);
            let target = self.in_settings(&target_name(&name, module.role));
            let is_target = if module.role.is_parameter() {
                Some(settings.targets_parameter(&target))
            } else {
                settings.targets(&target)?
            };
            if !stored.contains_key(&down) && !stored.contains_key(&up) {
                if is_target == Some(true) {
                    self.unfilled_targets.push(name);
                }
                continue;
            }
            // With `ensure_weight_tying`, PEFT adapts both of the two if it is asked for one.
            let follows_tie = settings.keeps_tying && [EMBEDDING, HEAD].contains(&name.as_str());
            ensure!(
                is_target != Some(false) || follows_tie,
                "it has tensors for {name}, which its {ADAPTER_SETTINGS} does not target, so PEFT \
                 would drop them; correct `target_modules`, `target_parameters` or \
                 `layers_to_transform`"
            );
            let adapted = Adapted {
                inputs: module.inputs,
                outputs: module.outputs,
                role: module.role,
                rank: settings.rank(&target)? as i64,
                alpha: settings.alpha(&target)?,
            };
            self.layout.modules.insert(name, adapted);
        }

        for (name, shape) in self.layout.shapes() {
            let tensor = take_required(stored, &name, &shape)?;
            self.low_rank.insert(name, tensor);
        }
        Ok(())
    }

    /// The names that PEFT gives the experts' tensors hold only if both of their linears are
    /// adapted.
    fn check_experts(&self, settings: &AdapterSettings, config: &ModelConfig) -> Result<()> {
        for module in config.adaptable_modules() {
            let gate_and_up = self.in_settings(&module.name);
            let Some(layer) = gate_and_up.strip_suffix(EXPERTS_GATE_AND_UP) else {
                continue;
            };
            let down = format!("{layer}{EXPERTS_DOWN}");
            ensure!(
                settings.targets_parameter(&gate_and_up) == settings.targets_parameter(&down),
                "its `target_parameters` name only one of {gate_and_up} and {down}, which is not \
                 supported; merge the adapter with PEFT first"
            );
        }
        Ok(())
    }

    fn take_saved_modules(
        &mut self,
        stored: &mut Index,
        settings: &AdapterSettings,
        config: &ModelConfig,
    ) -> Result<()> {
        for (name, shape) in config.shapes() {
            let (module, part) = name.rsplit_once('.').unwrap_or_default();
            if !settings.saves(&self.in_settings(module)) {
                continue;
            }
            ensure!(
                matches!(part, "weight" | "bias"),
                "its `modules_to_save` cover {name}, which is not supported; merge the adapter \
                 with PEFT first"
            );
            let tensor = take_required(stored, &format!("{PEFT_PREFIX}{name}"), &shape)?;
            // PEFT writes a second copy when it saves the embedding layers too.
            let copy_name = format!("{PEFT_PREFIX}{module}.modules_to_save.{part}");
            if let Some(copy) = stored.remove(&copy_name) {
                ensure!(copy.equals(&tensor)?, "its {copy_name} and {name} differ");
            }
            self.saved_modules.insert(name, tensor);
        }
        Ok(())
    }

    fn take_saved_embeddings(&mut self, stored: &mut Index, config: &ModelConfig) -> Result<()> {
        for module in [EMBEDDING, HEAD] {
            let wrapper = if self.layout.adapts(module) {
                ".base_layer"
            } else {
                ""
            };
            // The first is what lies under a module of `modules_to_save`.
            for wrapper in [".original_module", wrapper] {
                let name = format!("{PEFT_PREFIX}{module}{wrapper}.weight");
                if let Some(tensor) = stored.remove(&name) {
                    tensor.check(&[config.vocabulary, config.hidden])?;
                    self.saved_embeddings.insert(weight_of(module), tensor);
                }
            }
        }
        Ok(())
    }

    /// Returns the whole tensors that the adapter puts in place of those of a model, whose head may
    /// be tied to its embedding.
    pub(super) fn replacements(&self, is_tied: bool) -> Index {
        let embedding = weight_of(EMBEDDING);
        let head = weight_of(HEAD);
        let mut replacements = Index::new();
        if is_tied && let Some(shared) = self.saved_embeddings.values().next() {
            replacements.insert(embedding.clone(), shared.clone());
            replacements.insert(head.clone(), shared.clone());
        }
        replacements.extend(self.saved_embeddings.clone());
        if is_tied
            && self.keeps_tying
            && let Some(shared) = self.saved_modules.get(&embedding)
        {
            replacements.insert(head, shared.clone());
        }
        replacements.extend(self.saved_modules.clone());
        replacements
    }

    /// Refuses an adapter that does more than change the projections of the layers.
    pub fn check_for_servers(&self) -> Result<()> {
        let mut changed: Vec<&str> = Vec::new();
        changed.extend(
            [EMBEDDING, HEAD]
                .into_iter()
                .filter(|name| self.layout.adapts(name)),
        );
        for (name, module) in &self.layout.modules {
            if module.role != LinearRole::Projection {
                changed.push(name);
            }
        }
        changed.extend(self.saved_modules.keys().map(String::as_str));
        changed.extend(self.saved_embeddings.keys().map(String::as_str));
        if let Some(name) = changed.first() {
            bail!(
                "the adapter changes {name}, which --inference cannot load into a server; run \
                 `rllm-train export` on it, and give the result as --model"
            );
        }
        Ok(())
    }
}

fn take_required(stored: &mut Index, name: &str, shape: &[i64]) -> Result<Stored> {
    let tensor = stored.remove(name);
    let tensor = tensor.with_context(|| format!("the tensor {name} is missing"))?;
    tensor.check(shape)?;
    Ok(tensor)
}

/// Returns the number of rows of the embedding or the head, if the adapter holds either.
fn saved_vocabulary(stored: &Index) -> Option<i64> {
    for module in [EMBEDDING, HEAD] {
        for wrapper in ["", ".base_layer"] {
            if let Some(tensor) = stored.get(&format!("{PEFT_PREFIX}{module}{wrapper}.weight")) {
                return tensor.shape.first().copied().filter(|rows| *rows > 0);
            }
        }
    }
    None
}

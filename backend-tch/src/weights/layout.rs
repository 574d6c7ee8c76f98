//! Which modules a LoRA adapter changes, and at what rank and scale.

use std::collections::BTreeMap;

use rllm_trainer_core::internal::Lora;
use serde_json::{Map, Value, json};

use crate::models::{EMBEDDING, HEAD, LinearRole, LoraNames, ModelConfig, TextPart, weight_of};
use crate::tensors::Shapes;

/// The default adapts nothing.
#[derive(Clone, Default)]
pub(super) struct Layout {
    pub modules: BTreeMap<String, Adapted>,
    /// Whether an alpha is divided by the square root of the rank, as in rsLoRA.
    pub is_rank_stabilized: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Adapted {
    pub inputs: i64,
    pub outputs: i64,
    pub role: LinearRole,
    pub rank: i64,
    pub alpha: f64,
}

impl Layout {
    /// Makes the layout of a new adapter, which is the same in every layer. It leaves routed
    /// experts out: a pair for each would make it dozens of times as large, and servers differ in
    /// how they want those stored.
    pub fn uniform(lora: Lora, config: &ModelConfig) -> Self {
        let mut modules = BTreeMap::new();
        for module in config.adaptable_modules() {
            let is_adapted = match module.name.as_str() {
                _ if module.role != LinearRole::Projection => false,
                EMBEDDING => false,
                HEAD => lora.unembedding,
                name if name.contains(".mlp.") => lora.mlp,
                _ => lora.attention,
            };
            if is_adapted {
                let adapted = Adapted {
                    inputs: module.inputs,
                    outputs: module.outputs,
                    role: module.role,
                    rank: lora.rank as i64,
                    alpha: lora.alpha,
                };
                modules.insert(module.name, adapted);
            }
        }
        Self {
            modules,
            is_rank_stabilized: false,
        }
    }

    pub fn adapts(&self, module: &str) -> bool {
        self.modules.contains_key(module)
    }

    pub fn highest_rank(&self) -> i64 {
        let ranks = self.modules.values().map(|module| module.rank);
        ranks.max().unwrap_or(0)
    }

    pub fn scale(&self, module: &Adapted) -> f64 {
        if self.is_rank_stabilized {
            module.alpha / (module.rank as f64).sqrt()
        } else {
            module.alpha / module.rank as f64
        }
    }

    /// Returns the scale of each module.
    pub fn scales(&self) -> BTreeMap<String, f64> {
        let mut scales = BTreeMap::new();
        for (name, module) in &self.modules {
            scales.insert(name.clone(), self.scale(module));
        }
        scales
    }

    pub fn shapes(&self) -> Shapes {
        let mut shapes = Shapes::new();
        for (name, module) in &self.modules {
            let names = LoraNames::of(name);
            let ranks = match module.role {
                LinearRole::Experts(count) => count * module.rank,
                _ => module.rank,
            };
            shapes.insert(names.down, vec![ranks, module.inputs]);
            shapes.insert(names.up, vec![module.outputs, ranks]);
        }
        shapes
    }

    /// Whether it is an adapter of one rank and one alpha on all the projections of every layer.
    pub fn is_plain(&self, config: &ModelConfig) -> bool {
        let linears = (0..config.layers).flat_map(|layer| config.linears(layer));
        let mut projections = linears.filter(|linear| linear.role == LinearRole::Projection);
        let mut neighbours = self.modules.values().zip(self.modules.values().skip(1));
        !self.is_rank_stabilized
            && projections.all(|linear| self.adapts(&linear.name))
            && neighbours.all(|(one, next)| one.rank == next.rank && one.alpha == next.alpha)
    }

    /// The content of PEFT's `adapter_config.json`.
    pub fn peft_config(&self, config: &ModelConfig, base_model: &str) -> Value {
        let rank = self.highest_rank();
        let widest = self.modules.values().find(|module| module.rank == rank);
        let alpha = widest.map_or(0.0, |module| module.alpha);
        let mut rank_pattern = Map::new();
        let mut alpha_pattern = Map::new();
        let mut modules = Vec::new();
        let mut parameters = Vec::new();
        for (name, module) in &self.modules {
            let name = config.saved_name(&target_name(name, module.role));
            if module.rank != rank {
                rank_pattern.insert(name.clone(), module.rank.into());
            }
            if module.alpha != alpha {
                alpha_pattern.insert(name.clone(), module.alpha.into());
            }
            if module.role.is_parameter() {
                parameters.push(name);
            } else {
                modules.push(name);
            }
        }
        // With short names, PEFT would take `up_proj` for the experts too. And over the text part
        // alone of a nested model it would load no tensor, where whole names make it refuse.
        if config.text_part != TextPart::Nested && !config.has_experts() {
            modules = self.short_target_modules(config);
        }

        let mut settings = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": rank,
            "lora_alpha": alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": modules,
            "use_rslora": self.is_rank_stabilized,
            "rank_pattern": rank_pattern,
            "alpha_pattern": alpha_pattern,
        });
        if !parameters.is_empty() {
            settings["target_parameters"] = parameters.into();
        }
        settings
    }

    /// A short name such as `q_proj` stands for a module that is adapted in every layer.
    fn short_target_modules(&self, config: &ModelConfig) -> Vec<String> {
        let mut by_short_name: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for module in config.adaptable_modules() {
            let short_name = module.name.rsplit('.').next().unwrap_or_default().into();
            by_short_name
                .entry(short_name)
                .or_default()
                .push(module.name);
        }

        let mut targets = Vec::new();
        for (short_name, names) in by_short_name {
            if names.iter().all(|name| self.adapts(name)) {
                targets.push(short_name);
            } else {
                targets.extend(names.into_iter().filter(|name| self.adapts(name)));
            }
        }
        targets
    }
}

/// Returns the name by which PEFT's settings know a linear.
pub(super) fn target_name(module: &str, role: LinearRole) -> String {
    if role.is_parameter() {
        weight_of(module)
    } else {
        module.into()
    }
}

//! Reads PEFT's `adapter_config.json`, and refuses by name what we cannot compute as PEFT does.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rllm_common::{settings, text};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::ADAPTER_SETTINGS;
use super::patterns::{ByModule, Pattern, has_ending};

const MOST_RANK: usize = 4096;
const MOST_ALPHA: f64 = 1e9;
/// A pattern for each linear layer of the deepest models comes to about 1,000.
const MOST_PATTERNS: usize = 4096;

/// Each of these keys, when it is set, makes the adapter more than a low-rank sum.
const UNSUPPORTED_KEYS: [(&str, &str); 11] = [
    ("use_dora", "DoRA"),
    ("lora_bias", "a bias on `lora_B`"),
    ("use_qalora", "QA-LoRA"),
    ("use_bdlora", "block-diagonal LoRA"),
    ("alora_invocation_tokens", "activated LoRA"),
    ("arrow_config", "Arrow routing"),
    ("kasa_config", "KaSA"),
    ("monteclora_config", "MonteCLoRA"),
    ("layer_replication", "repeating layers"),
    ("trainable_token_indices", "training single tokens"),
    ("megatron_config", "Megatron's parallel layers"),
];

/// What an entry of `target_parameters` may end with: a layer's experts, or their router.
const EXPERT_PARAMETERS: [&str; 3] = ["gate_up_proj", "down_proj", "gate.weight"];

/// The values of `init_lora_weights` that leave the base model as it is.
const PLAIN_INITIALIZATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// The keys that are checked by value, or that change nothing in what a saved adapter computes.
const OTHER_KNOWN_KEYS: [&str; 17] = [
    "peft_type",
    "task_type",
    "bias",
    "revision",
    "init_lora_weights",
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "fan_in_fan_out",
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
    "loftq_config",
    "eva_config",
    "velora_config",
    "runtime_config",
];

/// The keys of the file that decide what a supported adapter computes.
#[derive(Deserialize)]
struct File {
    base_model_name_or_path: Option<String>,
    r: usize,
    lora_alpha: f64,
    use_rslora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    target_modules: Option<OneOrList<String>>,
    target_parameters: Option<Vec<String>>,
    exclude_modules: Option<OneOrList<String>>,
    layers_to_transform: Option<OneOrList<usize>>,
    modules_to_save: Option<Vec<String>>,
    ensure_weight_tying: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "it must be a name or a layer's index, or a list of those"
)]
enum OneOrList<T> {
    One(T),
    List(Vec<T>),
}

/// A choice of modules.
enum Modules {
    /// The settings do not say which, so the adapter's tensors do.
    Unstated,
    Endings(Vec<String>),
    Matching(Pattern),
}

impl Modules {
    fn new(given: Option<OneOrList<String>>) -> Result<Self> {
        Ok(match given {
            None => Self::Unstated,
            Some(OneOrList::List(endings)) => Self::Endings(endings),
            Some(OneOrList::One(word)) if word == "all-linear" => {
                Self::Matching(Pattern::new(r"model\.(language_model\.)?layers\..*")?)
            }
            Some(OneOrList::One(pattern)) => Self::Matching(Pattern::new(&pattern)?),
        })
    }

    fn contains(&self, module: &str) -> Result<bool> {
        match self {
            Self::Unstated => Ok(false),
            Self::Endings(endings) => Ok(endings.iter().any(|end| has_ending(module, end))),
            Self::Matching(pattern) => pattern.matches(module),
        }
    }
}

/// The settings of a LoRA adapter.
pub struct AdapterSettings {
    /// The model that the adapter was trained on, if it names one.
    pub base_model: Option<String>,
    /// Whether an alpha is divided by the square root of the rank, as in rsLoRA.
    pub is_rank_stabilized: bool,
    /// Whether a head that is tied to the embedding follows what the adapter does to that.
    pub keeps_tying: bool,
    /// The keys that are set and that we do not know, such as the notes of other trainers.
    pub(crate) unknown_keys: Vec<String>,
    ranks: ByModule<usize>,
    alphas: ByModule<f64>,
    targets: Modules,
    target_parameters: Vec<String>,
    excluded: Modules,
    /// The layers that are adapted. It is empty for all.
    layers: Vec<usize>,
    modules_to_save: Vec<String>,
}

impl AdapterSettings {
    /// Tells whether `folder` holds an adapter.
    pub fn is_in(folder: &Path) -> bool {
        folder.join(ADAPTER_SETTINGS).is_file()
    }

    /// Reads the settings of the adapter in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(ADAPTER_SETTINGS);
        let read = || Self::parse(serde_json::from_str(&text::read(&path)?)?);
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    fn parse(json: Value) -> Result<Self> {
        check_supported(&json)?;
        let file: File = settings::typed(json)?;
        let rank_pattern = file.rank_pattern.unwrap_or_default();
        let alpha_pattern = file.alpha_pattern.unwrap_or_default();
        ensure!(
            rank_pattern.len().max(alpha_pattern.len()) <= MOST_PATTERNS,
            "`rank_pattern` and `alpha_pattern` may each have up to {MOST_PATTERNS} entries"
        );
        let ranks = ByModule::new(file.r, rank_pattern).context("`rank_pattern`")?;
        ensure!(
            ranks.values().all(|rank| (1..=MOST_RANK).contains(&rank)),
            "`r` and the ranks in `rank_pattern` must be from 1 to {MOST_RANK}"
        );
        let alphas = ByModule::new(file.lora_alpha, alpha_pattern).context("`alpha_pattern`")?;
        ensure!(
            alphas
                .values()
                .all(|alpha| (0.0..=MOST_ALPHA).contains(&alpha)),
            "`lora_alpha` and the alphas in `alpha_pattern` must be from 0 to {MOST_ALPHA}"
        );

        let target_parameters = file.target_parameters.unwrap_or_default();
        for name in &target_parameters {
            ensure!(
                EXPERT_PARAMETERS
                    .iter()
                    .any(|ending| has_ending(name, ending)),
                "its `target_parameters` name `{name}`, and only experts and their routers are \
                 supported there; merge the adapter with PEFT first"
            );
        }

        let mut unknown_keys = Vec::new();
        for (key, value) in file.others {
            if is_set(&value) && !OTHER_KNOWN_KEYS.contains(&key.as_str()) {
                unknown_keys.push(key);
            }
        }

        Ok(Self {
            base_model: file.base_model_name_or_path.filter(|name| !name.is_empty()),
            is_rank_stabilized: file.use_rslora.unwrap_or(false),
            keeps_tying: file.ensure_weight_tying.unwrap_or(false),
            unknown_keys,
            ranks,
            alphas,
            targets: Modules::new(file.target_modules).context("`target_modules`")?,
            target_parameters,
            excluded: Modules::new(file.exclude_modules).context("`exclude_modules`")?,
            layers: match file.layers_to_transform {
                None => Vec::new(),
                Some(OneOrList::One(layer)) => vec![layer],
                Some(OneOrList::List(layers)) => layers,
            },
            modules_to_save: file.modules_to_save.unwrap_or_default(),
        })
    }

    /// Returns the rank of a module such as `model.layers.0.mlp.up_proj`.
    pub fn rank(&self, module: &str) -> Result<usize> {
        self.ranks.get(module)
    }

    /// Returns the alpha of a module.
    pub fn alpha(&self, module: &str) -> Result<f64> {
        self.alphas.get(module)
    }

    pub(crate) fn default_rank(&self) -> usize {
        self.ranks.default
    }

    pub(crate) fn highest_rank(&self) -> usize {
        self.ranks.values().max().unwrap_or(self.ranks.default)
    }

    pub(crate) fn default_alpha(&self) -> f64 {
        self.alphas.default
    }

    /// Tells whether PEFT would put LoRA on a module, or returns `None` if the settings do not say.
    pub fn targets(&self, module: &str) -> Result<Option<bool>> {
        if self.saves(module) || self.excluded.contains(module)? {
            return Ok(Some(false));
        }
        let is_target = match &self.targets {
            Modules::Unstated => return Ok(None),
            // A whole name counts in any layer.
            Modules::Endings(endings) if endings.iter().any(|ending| ending == module) => true,
            targets => targets.contains(module)? && self.is_in_adapted_layer(module),
        };
        Ok(Some(is_target))
    }

    /// Tells whether PEFT would put LoRA on a parameter such as `model.layers.0.mlp.gate.weight`.
    pub fn targets_parameter(&self, parameter: &str) -> bool {
        let mut targets = self.target_parameters.iter();
        targets.any(|ending| has_ending(parameter, ending))
    }

    fn is_in_adapted_layer(&self, module: &str) -> bool {
        let layer = module.split('.').find_map(|part| part.parse().ok());
        self.layers.is_empty() || layer.is_some_and(|layer| self.layers.contains(&layer))
    }

    pub(crate) fn has_modules_to_save(&self) -> bool {
        !self.modules_to_save.is_empty()
    }

    /// Tells whether `modules_to_save` names a module, or one that holds it.
    pub fn saves(&self, module: &str) -> bool {
        let dotted = format!(".{module}.");
        let mut saved = self.modules_to_save.iter();
        saved.any(|name| dotted.contains(&format!(".{name}.")))
    }
}

fn check_supported(json: &Value) -> Result<()> {
    ensure!(json.is_object(), "it is not a JSON object");
    for (key, supported) in [
        ("peft_type", "LORA"),
        ("task_type", "CAUSAL_LM"),
        ("bias", "none"),
        ("revision", "main"),
    ] {
        let value = &json[key];
        ensure!(
            !is_set(value) || value == supported,
            "its `{key}` is {value}, and only \"{supported}\" is supported"
        );
    }
    for (key, feature) in UNSUPPORTED_KEYS {
        ensure!(
            !is_set(&json[key]),
            "it sets `{key}`, and {feature} is not supported; merge the adapter with PEFT first"
        );
    }
    if let Some(method) = json["init_lora_weights"].as_str()
        && !PLAIN_INITIALIZATIONS.contains(&method)
    {
        bail!(
            "its `init_lora_weights` is `{method}`, which is not supported; convert the adapter \
             to plain LoRA with PEFT, or merge it"
        );
    }
    Ok(())
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(_) => true,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

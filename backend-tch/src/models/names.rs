//! The names of tensors. Ours are those of a text-only model in `transformers`' memory, and files
//! may have others.

pub(crate) const EMBEDDING: &str = "model.embed_tokens";
pub(super) const FINAL_NORM: &str = "model.norm";
/// The name of the unembedding, also where it has no weights of its own.
pub(crate) const HEAD: &str = "lm_head";

/// This and [`EXPERTS_DOWN`] each hold one linear of all a layer's experts. They are bare tensors
/// and no modules, so their names have no `.weight`.
pub(crate) const EXPERTS_GATE_AND_UP: &str = "mlp.experts.gate_up_proj";
pub(crate) const EXPERTS_DOWN: &str = "mlp.experts.down_proj";

/// PEFT puts this before the name of each of the model's tensors.
pub(crate) const PEFT_PREFIX: &str = "base_model.model.";

const TEXT_PREFIX: &str = "model.";
const NESTED_TEXT_PREFIX: &str = "model.language_model.";

pub(super) fn in_layer(layer: usize, module: &str) -> String {
    format!("model.layers.{layer}.{module}")
}

/// Returns the name of a module's weight.
pub(crate) fn weight_of(module: &str) -> String {
    if module.ends_with(EXPERTS_GATE_AND_UP) || module.ends_with(EXPERTS_DOWN) {
        return module.into();
    }
    format!("{module}.weight")
}

/// Returns the name that a module or a tensor has in a model that also reads images.
pub(crate) fn nested(name: &str) -> String {
    replace_prefix(name, TEXT_PREFIX, NESTED_TEXT_PREFIX)
}

/// Undoes [`nested`], and leaves other names as they are.
pub(crate) fn unnested(name: &str) -> String {
    replace_prefix(name, NESTED_TEXT_PREFIX, TEXT_PREFIX)
}

fn replace_prefix(name: &str, old: &str, new: &str) -> String {
    for outer in [PEFT_PREFIX, ""] {
        if let Some(rest) = name.strip_prefix(&format!("{outer}{old}")) {
            return format!("{outer}{new}{rest}");
        }
    }
    name.into()
}

/// PEFT's names for the two tensors that adapt one module.
pub(crate) struct LoraNames {
    pub down: String,
    pub up: String,
}

impl LoraNames {
    pub fn of(module: &str) -> Self {
        if module == EMBEDDING {
            return Self {
                down: format!("{PEFT_PREFIX}{module}.lora_embedding_A"),
                up: format!("{PEFT_PREFIX}{module}.lora_embedding_B"),
            };
        }
        // PEFT wraps the experts once for each of their two tensors, and names only the wrappers.
        let wrapper = if let Some(layer) = module.strip_suffix(EXPERTS_GATE_AND_UP) {
            format!("{layer}mlp.experts.base_layer")
        } else if let Some(layer) = module.strip_suffix(EXPERTS_DOWN) {
            format!("{layer}mlp.experts")
        } else {
            module.into()
        };
        Self {
            down: format!("{PEFT_PREFIX}{wrapper}.lora_A.weight"),
            up: format!("{PEFT_PREFIX}{wrapper}.lora_B.weight"),
        }
    }
}

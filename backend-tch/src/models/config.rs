//! The settings that every model family has, and the tensors that they imply.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::names::{EMBEDDING, FINAL_NORM, HEAD, nested, weight_of};
use super::{FeedForwardShape, LayerShape, MixerShape};
use crate::kernels::HeadShape;
use crate::layers::DeltaNetShape;
use crate::layers::rotary::Rope;
use crate::tensors::Shapes;

#[derive(Clone)]
pub(crate) struct ModelConfig {
    pub vocabulary: i64,
    pub hidden: i64,
    pub layers: usize,
    pub layer_shapes: Vec<LayerShape>,
    pub heads: i64,
    pub kv_heads: i64,
    pub head_dim: i64,
    /// The most tokens that a sequence may have.
    pub context: usize,
    pub norm_epsilon: f64,
    /// Whether a norm scales by 1 plus its weight.
    pub has_centered_norms: bool,
    /// Whether the head uses the embedding's weights.
    pub tied: bool,
    pub rope: Rope,
    pub text_part: TextPart,
}

/// How the language model that we run relates to the model in the files.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TextPart {
    /// The family has no other parts.
    Whole,
    /// It stands under `text_config` and `language_model`, in a model that also reads images.
    Nested,
    /// It was taken out of such a model, and its tensors may still have the names that they had
    /// there.
    Extracted,
}

/// What a family assumes where `config.json` is silent.
pub(super) struct Defaults {
    /// Without this, the heads divide the hidden size among them.
    pub head_dim: Option<i64>,
    pub context: i64,
    /// The part of each head that the rotary embedding turns.
    pub rotary_fraction: f64,
}

pub(crate) struct LinearShape {
    /// The name of the module, without `.weight` or `.bias`.
    pub name: String,
    pub outputs: i64,
    pub inputs: i64,
    pub has_bias: bool,
    pub role: LinearRole,
}

/// A new adapter changes only projections. One that is given may change any linear.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LinearRole {
    Projection,
    /// It weighs the expert that every token goes through.
    SharedGate,
    Router,
    /// It stands for one linear of each of this many experts.
    Experts(i64),
}

impl LinearRole {
    /// Whether PEFT lists it in `target_parameters`, where others are in `target_modules`.
    pub fn is_parameter(self) -> bool {
        matches!(self, Self::Router | Self::Experts(_))
    }
}

impl LinearShape {
    /// Describes an ordinary linear without a bias.
    pub(super) fn projection(name: String, outputs: i64, inputs: i64) -> Self {
        Self {
            name,
            outputs,
            inputs,
            has_bias: false,
            role: LinearRole::Projection,
        }
    }

    fn weight_shape(&self) -> Vec<i64> {
        match self.role {
            LinearRole::Experts(count) => vec![count, self.outputs, self.inputs],
            _ => vec![self.outputs, self.inputs],
        }
    }
}

/// Reads a size from `config.json`. The default stands in only if the key is missing or null.
pub(super) fn read_size(json: &Value, key: &str, default: Option<i64>) -> Result<i64> {
    let size = if json[key].is_null() {
        default
    } else {
        json[key].as_i64()
    };
    size.filter(|size| (1..=1 << 24).contains(size))
        .with_context(|| format!("config.json has no valid `{key}`"))
}

pub(super) fn read_layer_count(json: &Value) -> Result<usize> {
    let layers = read_size(json, "num_hidden_layers", None)? as usize;
    ensure!(layers <= 4096, "it has {layers} layers");
    Ok(layers)
}

pub(super) fn check_supported(json: &Value) -> Result<()> {
    let activation = json["hidden_act"].as_str().unwrap_or("silu");
    ensure!(
        activation == "silu",
        "its activation `{activation}` is not supported"
    );
    ensure!(
        json["quantization_config"].is_null(),
        "it is quantized; use the unquantized model"
    );
    ensure!(
        json["use_sliding_window"] != true,
        "its sliding-window attention is not supported"
    );
    Ok(())
}

impl ModelConfig {
    /// Reads the settings that all families spell alike.
    pub(super) fn new(
        json: &Value,
        layer_shapes: Vec<LayerShape>,
        defaults: Defaults,
    ) -> Result<Self> {
        check_supported(json)?;
        let hidden = read_size(json, "hidden_size", None)?;
        let heads = read_size(json, "num_attention_heads", None)?;
        let kv_heads = read_size(json, "num_key_value_heads", Some(heads))?;
        let head_dim = read_size(json, "head_dim", defaults.head_dim.or(Some(hidden / heads)))?;
        ensure!(
            heads % kv_heads == 0 && head_dim % 2 == 0,
            "its attention heads do not divide evenly"
        );

        let fraction = Rope::rotary_fraction(json).unwrap_or(defaults.rotary_fraction);
        ensure!(fraction <= 1.0, "its `partial_rotary_factor` is above 1");
        let context = read_size(json, "max_position_embeddings", Some(defaults.context))?;
        let rope = Rope::parse(json, (head_dim as f64 * fraction) as i64, context as usize)?;
        Ok(Self {
            vocabulary: read_size(json, "vocab_size", None)?,
            hidden,
            layers: layer_shapes.len(),
            layer_shapes,
            heads,
            kv_heads,
            head_dim,
            context: rope.context,
            norm_epsilon: json["rms_norm_eps"].as_f64().unwrap_or(1e-6),
            has_centered_norms: false,
            tied: json["tie_word_embeddings"] == true,
            rope,
            text_part: TextPart::Whole,
        })
    }

    pub fn attention_layers(&self) -> usize {
        let is_attention = |layer: &&LayerShape| matches!(layer.mixer, MixerShape::Attention(_));
        self.layer_shapes.iter().filter(is_attention).count()
    }

    pub fn recurrent_layers(&self) -> usize {
        self.layers - self.attention_layers()
    }

    /// Returns the shape that all its recurrent layers have, if it has any.
    pub fn delta_net(&self) -> Option<DeltaNetShape> {
        self.layer_shapes
            .iter()
            .find_map(|layer| match layer.mixer {
                MixerShape::DeltaNet(shape) => Some(shape),
                MixerShape::Attention(_) => None,
            })
    }

    pub fn has_experts(&self) -> bool {
        let mut layers = self.layer_shapes.iter();
        layers.any(|layer| matches!(layer.feed_forward, FeedForwardShape::Sparse(_)))
    }

    /// Returns the name that a module or a tensor has in the files that we write.
    pub fn saved_name(&self, name: &str) -> String {
        match self.text_part {
            TextPart::Nested => nested(name),
            TextPart::Whole | TextPart::Extracted => name.into(),
        }
    }

    pub fn head_shape(&self) -> HeadShape {
        HeadShape {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_dim: self.head_dim,
        }
    }

    pub fn suits_flash_attention(&self) -> bool {
        self.head_dim % 8 == 0 && self.head_dim <= 256
    }

    pub fn linears(&self, layer: usize) -> Vec<LinearShape> {
        self.layer_shapes[layer].linears(self, layer)
    }

    /// Lists what LoRA can adapt. The embedding counts as a linear whose input is one-hot.
    pub fn adaptable_modules(&self) -> Vec<LinearShape> {
        let embedding = LinearShape::projection(EMBEDDING.into(), self.hidden, self.vocabulary);
        let mut modules = vec![embedding];
        for layer in 0..self.layers {
            modules.extend(self.linears(layer));
        }
        modules.push(LinearShape::projection(
            HEAD.into(),
            self.vocabulary,
            self.hidden,
        ));
        modules
    }

    /// Lists every tensor of the model.
    pub fn shapes(&self) -> Shapes {
        let mut shapes = Shapes::new();
        shapes.insert(
            format!("{EMBEDDING}.weight"),
            vec![self.vocabulary, self.hidden],
        );
        shapes.insert(format!("{FINAL_NORM}.weight"), vec![self.hidden]);
        if !self.tied {
            shapes.insert(format!("{HEAD}.weight"), vec![self.vocabulary, self.hidden]);
        }
        for layer in 0..self.layers {
            for linear in self.linears(layer) {
                let name = &linear.name;
                shapes.insert(weight_of(name), linear.weight_shape());
                if linear.has_bias {
                    shapes.insert(format!("{name}.bias"), vec![linear.outputs]);
                }
            }
            shapes.extend(self.layer_shapes[layer].other_tensors(self, layer));
        }
        shapes
    }

    /// Whether a tensor follows from the rest. Old files store such tensors all the same.
    pub fn is_redundant(&self, tensor: &str) -> bool {
        tensor.ends_with("rotary_emb.inv_freq") || (self.tied && tensor == "lm_head.weight")
    }

    /// Checks that a sequence fits the model's vocabulary and its context.
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        if let Some(id) = tokens.iter().find(|id| i64::from(**id) >= self.vocabulary) {
            bail!(
                "token id {id} is outside the model's vocabulary of {}",
                self.vocabulary
            );
        }
        ensure!(
            tokens.len() <= self.context,
            "its {} tokens exceed the model's context of {}",
            tokens.len(),
            self.context
        );
        Ok(())
    }
}

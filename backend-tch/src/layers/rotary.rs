//! Rotary position embeddings.

mod scaling;

use anyhow::{Result, ensure};
use serde_json::Value;
use tch::{Kind, Tensor};

use self::scaling::Scaling;
use crate::cpu;
use crate::placement::Placement;

/// How a model turns its queries and keys by their position.
#[derive(Clone)]
pub(crate) struct Rope {
    /// The angle by which each pair of dimensions turns from one position to the next.
    pub frequencies: Vec<f32>,
    /// YaRN multiplies the turned dimensions by this. It is 1 otherwise.
    pub attention_factor: f64,
    /// The most tokens that a sequence may have.
    pub context: usize,
}

impl Rope {
    /// Reads a model's `config.json`, from before or after `transformers` 5 moved these keys.
    /// `width` dimensions of each head turn, and `context` is its `max_position_embeddings`.
    pub fn parse(config: &Value, width: i64, context: usize) -> Result<Self> {
        ensure!(
            width > 0 && width % 2 == 0,
            "its rotary embedding covers {width} dimensions of a head, which do not form pairs"
        );
        let theta = setting(config, "rope_theta").unwrap_or(10_000.0);
        let scaling = Scaling::parse(section(config), theta, width, context)?;
        // In `transformers`, this key overrides the one in the RoPE section.
        let original = "original_max_position_embeddings";
        if matches!(scaling, Scaling::Yarn(_)) && !config[original].is_null() {
            ensure!(
                config[original] == section(config)[original],
                "its `{original}` differs from the one in its RoPE scaling"
            );
        }

        let mut frequencies = Vec::new();
        for pair in 0..width / 2 {
            let unscaled = theta.powf(-2.0 * pair as f64 / width as f64);
            frequencies.push(scaling.apply(pair, unscaled) as f32);
        }
        let attention_factor = scaling.attention_factor();
        ensure!(
            attention_factor.is_finite() && frequencies.iter().all(|angle| angle.is_finite()),
            "its RoPE settings give rotations that are not finite"
        );
        Ok(Self {
            frequencies,
            attention_factor,
            context: context.max(scaling.extended_context()),
        })
    }

    /// Returns the part of each head that turns, if `config.json` states it.
    pub fn rotary_fraction(config: &Value) -> Option<f64> {
        setting(config, "partial_rotary_factor")
    }
}

fn section(config: &Value) -> &Value {
    if config["rope_scaling"].is_object() {
        &config["rope_scaling"]
    } else {
        &config["rope_parameters"]
    }
}

fn setting(config: &Value, key: &str) -> Option<f64> {
    let places = [section(config), &config["rope_parameters"], config];
    places.iter().find_map(|place| place[key].as_f64())
}

/// The rotation of each token of a forward pass. It turns the first `width` dimensions of a head.
pub(crate) enum Rotation {
    /// Both tensors are `[tokens, width / 2]`, in f32.
    OnCpuKernels { cos: Tensor, sin: Tensor },
    /// Both are `[tokens, 1, width]`. The first half of `signed_sin` is negated, which makes the
    /// usual "rotate half" a plain roll.
    Plain { cos: Tensor, signed_sin: Tensor },
}

impl Rotation {
    pub fn new(
        rope: &Rope,
        positions: impl IntoIterator<Item = usize>,
        placement: Placement,
    ) -> Result<Self> {
        let frequencies = placement.upload(&rope.frequencies)?;
        // `[tokens, width / 2]`
        let angles = placement
            .indices(positions)?
            .f_to_kind(Kind::Float)?
            .f_outer(&frequencies)?;
        let mut cos = angles.f_cos()?;
        let mut sin = angles.f_sin()?;
        if rope.attention_factor != 1.0 {
            cos = cos.f_mul_scalar(rope.attention_factor)?;
            sin = sin.f_mul_scalar(rope.attention_factor)?;
        }
        if placement.has_cpu_attention {
            return Ok(Self::OnCpuKernels { cos, sin });
        }
        let cos = cos.f_unsqueeze(1)?.f_to_kind(placement.kind)?;
        let sin = sin.f_unsqueeze(1)?.f_to_kind(placement.kind)?;
        Ok(Self::Plain {
            cos: Tensor::f_cat(&[&cos, &cos], -1)?,
            signed_sin: Tensor::f_cat(&[&sin.f_neg()?, &sin], -1)?,
        })
    }

    /// Rotates queries or keys, `[tokens, heads, head_dim]`.
    pub fn apply(&self, heads: &Tensor) -> Result<Tensor> {
        let width = match self {
            Self::OnCpuKernels { cos, .. } => 2 * cos.size2()?.1,
            Self::Plain { cos, .. } => cos.size3()?.2,
        };
        let (_, _, head_dim) = heads.size3()?;
        if width == head_dim {
            return self.turn(heads);
        }
        let parts = heads.f_split_with_sizes([width, head_dim - width], 2)?;
        let turned = self.turn(&parts[0].f_contiguous()?)?;
        Ok(Tensor::f_cat(&[&turned, &parts[1]], 2)?)
    }

    /// Rotates `[tokens, heads, width]`.
    fn turn(&self, heads: &Tensor) -> Result<Tensor> {
        match self {
            Self::OnCpuKernels { cos, sin } => {
                let rotated = cpu::rows::rotate(&heads.f_flatten(1, 2)?, cos, sin)?;
                Ok(rotated.f_view_as(heads)?)
            }
            Self::Plain { cos, signed_sin } => {
                let swapped = heads.f_roll([cos.size()[2] / 2], [-1])?;
                Ok(heads.f_mul(cos)?.f_addcmul(&swapped, signed_sin)?)
            }
        }
    }
}

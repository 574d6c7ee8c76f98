//! How a model slows its rotations to reach a longer context than it was first trained on.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// The longest context that `max_position_embeddings` may state, too.
const LONGEST_CONTEXT: f64 = (1 << 24) as f64;

pub(super) enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        original_context: f64,
        low: f64,
        high: f64,
    },
    Yarn(Yarn),
}

pub(super) struct Yarn {
    factor: f64,
    original_context: f64,
    /// The pairs up to this one turn as they did.
    last_kept: f64,
    /// The pairs from this one on are slowed by the whole factor.
    first_slowed: f64,
    attention_factor: f64,
}

impl Scaling {
    /// Reads the RoPE section of `config.json`, for `width` dimensions of a head.
    pub fn parse(rope: &Value, theta: f64, width: i64, context: usize) -> Result<Self> {
        let name = rope["rope_type"].as_str().or(rope["type"].as_str());
        let name = name.unwrap_or("default");
        let number = |key: &str| {
            rope[key]
                .as_f64()
                .with_context(|| format!("its RoPE scaling `{name}` has no `{key}`"))
        };
        match name {
            "default" => Ok(Self::None),
            "linear" => Ok(Self::Linear {
                factor: number("factor")?,
            }),
            "llama3" => Ok(Self::Llama3 {
                factor: number("factor")?,
                original_context: number("original_max_position_embeddings")?,
                low: number("low_freq_factor")?,
                high: number("high_freq_factor")?,
            }),
            "yarn" => {
                let context = context as f64;
                let original = number("original_max_position_embeddings").unwrap_or(context);
                let factor = match rope.get("factor") {
                    Some(Value::Null) => context / original,
                    _ => number("factor")?,
                };
                Ok(Self::Yarn(Yarn::new(rope, factor, original, theta, width)?))
            }
            _ => bail!(
                "its RoPE scaling `{name}` is not supported; `llama3`, `linear` and `yarn` are"
            ),
        }
    }

    /// Scales the frequency of one pair of dimensions.
    pub fn apply(&self, pair: i64, frequency: f64) -> f64 {
        // Fast waves stay, slow ones are stretched, and the rest blend the two.
        let blend = |kept: f64, factor: f64| {
            let kept = kept.clamp(0.0, 1.0);
            frequency * (kept + (1.0 - kept) / factor)
        };
        match *self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 {
                factor,
                original_context,
                low,
                high,
            } => {
                let turns = original_context * frequency / TAU;
                blend((turns - low) / (high - low), factor)
            }
            Self::Yarn(ref yarn) => {
                let span = yarn.first_slowed - yarn.last_kept;
                blend((yarn.first_slowed - pair as f64) / span, yarn.factor)
            }
        }
    }

    pub fn attention_factor(&self) -> f64 {
        match self {
            Self::Yarn(yarn) => yarn.attention_factor,
            _ => 1.0,
        }
    }

    /// The context that YaRN reaches, or else 0. Users add YaRN to a model's settings and leave its
    /// `max_position_embeddings` as it was.
    pub fn extended_context(&self) -> usize {
        match self {
            Self::Yarn(yarn) => (yarn.original_context * yarn.factor).min(LONGEST_CONTEXT) as usize,
            _ => 0,
        }
    }
}

impl Yarn {
    fn new(
        rope: &Value,
        factor: f64,
        original_context: f64,
        theta: f64,
        width: i64,
    ) -> Result<Self> {
        ensure!(
            factor > 0.0 && original_context > 0.0,
            "its RoPE scaling `yarn` needs a `factor` and an `original_max_position_embeddings` \
             above 0"
        );
        // As in `transformers`, 0 means that a setting is not given.
        let optional = |key: &str| rope[key].as_f64().filter(|number| *number != 0.0);

        // The index of the pair that turns so many times within the original context.
        let pair_with_turns =
            |turns: f64| (original_context / (turns * TAU)).log(theta) * width as f64 / 2.0;
        let mut last_kept = pair_with_turns(optional("beta_fast").unwrap_or(32.0));
        let mut first_slowed = pair_with_turns(optional("beta_slow").unwrap_or(1.0));
        ensure!(
            last_kept.is_finite() && first_slowed.is_finite(),
            "its RoPE scaling `yarn` needs a `beta_fast` and a `beta_slow` above 0, and a \
             `rope_theta` above 1"
        );
        if rope["truncate"] != false {
            last_kept = last_kept.floor();
            first_slowed = first_slowed.ceil();
        }
        last_kept = last_kept.max(0.0);
        first_slowed = first_slowed.min((width - 1) as f64);
        if first_slowed == last_kept {
            first_slowed += 0.001;
        }

        let growth = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
        let implied = match (optional("mscale"), optional("mscale_all_dim")) {
            (Some(mscale), Some(of_all)) => growth(mscale) / growth(of_all),
            _ => growth(1.0),
        };
        Ok(Self {
            factor,
            original_context,
            last_kept,
            first_slowed,
            attention_factor: rope["attention_factor"].as_f64().unwrap_or(implied),
        })
    }
}

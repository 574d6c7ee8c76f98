//! Shares memory between the KV cache and training. It is arithmetic on a model's shape, and
//! touches no tensor.

use crate::layers::{DeltaNetShape, LONGEST_CHUNK};
use crate::models::{FeedForwardShape, LayerShape, MixerShape, ModelConfig};

const GIB: f64 = (1u64 << 30) as f64;
/// The size of the KV cache where none is set and free memory is not known.
const DEFAULT_CACHE_GB: f64 = 4.0;

/// The head keeps about this many f32 copies of a chunk's logits.
const LOGIT_COPIES: usize = 5;
/// A chunk has at least this many rows of logits, however little memory there is.
const FEWEST_LOGIT_ROWS: usize = 16;

/// The size of a training pass over one pack.
#[derive(Clone, Copy, Default)]
pub(crate) struct PassSize {
    pub tokens: usize,
    /// This counts a shared prefix once for each branch, since each may get a copy of it.
    pub keys: usize,
    /// The number of paths from a root to a leaf.
    pub branches: usize,
}

impl PassSize {
    /// The size of a pass over one row.
    pub fn of_row(tokens: usize) -> Self {
        Self {
            tokens,
            keys: tokens,
            branches: 1,
        }
    }
}

impl std::ops::Add for PassSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            tokens: self.tokens + other.tokens,
            keys: self.keys + other.keys,
            branches: self.branches + other.branches,
        }
    }
}

/// What becomes of a layer's activations until its backward pass.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Activations {
    Kept,
    /// Only the layer's input is kept. This is also known as gradient checkpointing.
    Recomputed,
}

/// The room that sampling has for what it has computed.
#[derive(Clone, Copy)]
pub(crate) struct CacheSize {
    /// The number of tokens whose keys and values it holds.
    pub slots: usize,
    /// The number of states of recurrent layers that it holds.
    pub states: usize,
}

/// Estimates how much memory a model needs.
#[derive(Clone, Copy)]
pub(crate) struct Footprint<'a> {
    pub model: &'a ModelConfig,
    /// The size of one weight or activation.
    pub element_bytes: usize,
    /// For how many heads attention copies each branch's keys and values.
    pub copied_heads: usize,
}

impl Footprint<'_> {
    /// The size of one token's keys and values in all layers.
    pub fn slot_bytes(self) -> usize {
        let kv_width = (self.model.kv_heads * self.model.head_dim) as usize;
        2 * self.model.attention_layers() * kv_width * self.element_bytes
    }

    /// Sizes the KV cache. Unless `gigabytes` is set, it takes half of what is `available` once the
    /// model is loaded. Training borrows that memory when it must. Recurrent layers get half of the
    /// cache for their states.
    pub fn cache_size(
        self,
        gigabytes: Option<f64>,
        available: Option<usize>,
        trains_all: bool,
    ) -> CacheSize {
        let bytes = match (gigabytes, available) {
            (None, Some(available)) => available.saturating_sub(self.model_bytes(trains_all)) / 2,
            _ => (gigabytes.unwrap_or(DEFAULT_CACHE_GB) * GIB) as usize,
        };
        let Some(shape) = self.model.delta_net() else {
            return CacheSize {
                slots: bytes / self.slot_bytes(),
                states: 0,
            };
        };
        CacheSize {
            slots: bytes / 2 / self.slot_bytes(),
            states: bytes / 2 / (self.model.recurrent_layers() * shape.state_bytes()),
        }
    }

    fn model_bytes(self, trains_all: bool) -> usize {
        let shapes = self.model.shapes();
        let weights: i64 = shapes
            .values()
            .map(|shape| shape.iter().product::<i64>())
            .sum();
        let bytes_per_weight = if trains_all {
            // The weight, its gradient and two moments are in f32, and there are two snapshots.
            4 * size_of::<f32>() + 2 * self.element_bytes
        } else {
            self.element_bytes
        };
        weights as usize * bytes_per_weight
    }

    /// Gives a generous bound on the memory that the layers hold in a forward and backward pass.
    fn layer_bytes(self, pass: PassSize, activations: Activations) -> usize {
        let input_bytes = pass.tokens * self.model.hidden as usize * self.element_bytes;
        let mut kept = 0;
        let mut largest = 0;
        for layer in &self.model.layer_shapes {
            let bytes = self.bytes_in_layer(layer, pass);
            largest = largest.max(bytes);
            kept += match activations {
                Activations::Kept => bytes,
                Activations::Recomputed => input_bytes,
            };
        }
        kept + 2 * largest
    }

    fn bytes_in_layer(self, layer: &LayerShape, pass: PassSize) -> usize {
        let hidden = self.model.hidden;
        let feed_forward = match layer.feed_forward {
            FeedForwardShape::Dense { intermediate, .. } => 4 * intermediate,
            FeedForwardShape::Sparse(moe) => {
                let shared = moe
                    .shared_intermediate
                    .map_or(0, |width| 4 * width + hidden);
                moe.active * (4 * moe.intermediate + 3 * hidden) + 3 * moe.experts + shared
            }
        };
        let mut per_token = (8 * hidden + feed_forward) as usize * self.element_bytes;
        if self.model.has_centered_norms {
            per_token += 2 * hidden as usize * size_of::<f32>();
        }

        let mixer = match layer.mixer {
            MixerShape::Attention(attention) => {
                let head_dim = self.model.head_dim as usize;
                let query_copies = if attention.has_gate { 10 } else { 4 };
                let queries = pass.tokens * query_copies * self.model.heads as usize;
                (queries + pass.keys * 2 * self.copied_heads) * head_dim * self.element_bytes
            }
            MixerShape::DeltaNet(shape) => delta_net_bytes(shape, pass),
        };
        pass.tokens * per_token + mixer
    }
}

/// Bounds what a DeltaNet block holds for its backward pass, all of which is in f32.
fn delta_net_bytes(shape: DeltaNetShape, pass: PassSize) -> usize {
    let per_token = (4 + shape.conv_width) * shape.channels() + 5 * shape.value_width();
    let width = LONGEST_CHUNK as i64;
    let per_cell = 6 * shape.key_dim + 4 * shape.value_dim + 8 * width;
    let per_chunk = shape.value_heads * (width * per_cell + 2 * shape.key_dim * shape.value_dim);
    // A branch ends in a chunk that is not full, and so may the run that it branches off.
    let chunks = pass.tokens / LONGEST_CHUNK + 2 * pass.branches;
    (pass.tokens * per_token as usize + chunks * per_chunk as usize) * size_of::<f32>()
}

/// The memory that a training pass may use.
#[derive(Clone, Copy)]
pub(crate) struct Allowance<'a> {
    pub footprint: Footprint<'a>,
    pub bytes: usize,
    /// More logits at once than this would be no faster.
    pub most_logits: usize,
}

impl Allowance<'_> {
    /// How many tokens' logits may exist at once. They get a tenth of the memory at most.
    pub fn logit_rows(self) -> usize {
        let affordable = self.bytes / 10 / (LOGIT_COPIES * size_of::<f32>());
        let rows = affordable.min(self.most_logits) / self.footprint.model.vocabulary as usize;
        rows.max(FEWEST_LOGIT_ROWS)
    }

    pub fn has_fewest_logits(self) -> bool {
        self.logit_rows() == FEWEST_LOGIT_ROWS
    }

    /// Estimates the memory of a whole pass.
    pub fn needed(self, pass: PassSize, activations: Activations) -> usize {
        let logits = self.logit_rows().min(pass.tokens) * self.footprint.model.vocabulary as usize;
        self.footprint.layer_bytes(pass, activations) + logits * LOGIT_COPIES * size_of::<f32>()
    }

    pub fn fits(self, pass: PassSize, activations: Activations) -> bool {
        self.needed(pass, activations) <= self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random_model::settings;

    const CARD: usize = 78 << 30;

    #[test]
    fn a_long_episode_of_an_8b_model_is_planned_to_fit_with_recomputation_and_the_caches_memory() {
        let model = ModelConfig::parse(&settings("qwen3-8b").unwrap()).unwrap();
        let footprint = Footprint {
            model: &model,
            element_bytes: 2,
            copied_heads: 32,
        };
        let cache = footprint.cache_size(None, Some(CARD), false).slots * footprint.slot_bytes();
        assert!((31 << 30..32 << 30).contains(&cache));
        let allowance = Allowance {
            footprint,
            bytes: 2 * cache,
            most_logits: 1 << 28,
        };
        let fits = |tokens, keys, activations| {
            let size = PassSize {
                keys,
                ..PassSize::of_row(tokens)
            };
            allowance.fits(size, activations)
        };
        assert!(fits(4096, 4096, Activations::Kept));
        assert!(fits(32_000, 32_000, Activations::Recomputed));
        assert!(!fits(32_000, 32_000, Activations::Kept));
        assert!(!fits(5600, 65_600, Activations::Kept));
    }

    #[test]
    fn the_cache_is_as_large_as_it_is_set_or_as_the_model_leaves_room_for() {
        let model = ModelConfig::parse(&settings("qwen2.5-1.5b").unwrap()).unwrap();
        let footprint = Footprint {
            model: &model,
            element_bytes: 2,
            copied_heads: 12,
        };
        let gigabytes = |set, available, all| {
            (footprint.cache_size(set, available, all).slots * footprint.slot_bytes()) as f64 / GIB
        };
        let found = [
            gigabytes(Some(7.0), Some(CARD), true),
            gigabytes(None, None, false),
            gigabytes(None, Some(CARD), true),
        ];
        assert_eq!(found.map(f64::round), [7.0, 4.0, 25.0]);
        assert_eq!(gigabytes(None, Some(1 << 30), false), 0.0);
    }
}

//! Translates between a model's tensors as we name them and as its files hold them.
//!
//! A file may nest the text part beside other parts, and may hold each expert's weights separately.

use anyhow::{Context, Result, ensure};
use tch::Tensor;

use crate::models::{
    EXPERTS_DOWN, EXPERTS_GATE_AND_UP, ModelConfig, TextPart, stays_in_f32, unnested,
};
use crate::placement::Placement;
use crate::tensors::{self, Index, Stored, Tensors};

/// The parts of Qwen3.5 that read images and that draft tokens.
const OTHER_PARTS: [&str; 2] = ["model.visual.", "mtp."];

/// Takes out the tensors that sampling and training on text do not use.
pub(super) fn take_other_parts(stored: &mut Index, config: &ModelConfig) -> Result<Index> {
    if config.text_part == TextPart::Whole {
        return Ok(Index::new());
    }
    let is_other = |name: &str| OTHER_PARTS.iter().any(|part| name.starts_with(part));
    let others: Index = stored.extract_if(.., |name, _| is_other(name)).collect();
    // One that cannot be read must not first show when a checkpoint is saved.
    for tensor in others.values() {
        tensor.check(&tensor.shape)?;
    }
    Ok(others)
}

/// Gives the tensors of a model or of an adapter our names.
pub(super) fn with_our_names(stored: Index, config: &ModelConfig) -> Result<Index> {
    if config.text_part == TextPart::Whole {
        return Ok(stored);
    }
    let mut renamed = Index::new();
    for (name, tensor) in stored {
        let name = unnested(&name);
        ensure!(
            !renamed.contains_key(&name),
            "it holds {name} both with and without `language_model`"
        );
        renamed.insert(name, tensor);
    }
    Ok(renamed)
}

/// Gives the tensors of a model or of an adapter the names that its file must have.
pub(super) fn with_saved_names(tensors: Tensors, config: &ModelConfig) -> Tensors {
    let mut renamed = Tensors::new();
    for (name, tensor) in tensors {
        renamed.insert(config.saved_name(&name), tensor);
    }
    renamed
}

pub(super) fn has_separate_experts(stored: &Index) -> bool {
    stored.keys().any(|name| name.contains(".mlp.experts.0."))
}

/// The separate weights that a tensor of stacked experts is made of.
struct Pieces<'a> {
    layer: &'a str,
    /// The linears of one expert, in the order of its rows.
    linears: &'static [&'static str],
}

impl<'a> Pieces<'a> {
    fn of(tensor: &'a str) -> Option<Self> {
        if let Some(layer) = tensor.strip_suffix(EXPERTS_GATE_AND_UP) {
            let linears = &["gate_proj", "up_proj"];
            return Some(Self { layer, linears });
        }
        let layer = tensor.strip_suffix(EXPERTS_DOWN)?;
        let linears = &["down_proj"];
        Some(Self { layer, linears })
    }

    fn name(&self, piece: usize) -> String {
        let expert = piece / self.linears.len();
        let linear = self.linears[piece % self.linears.len()];
        format!("{}mlp.experts.{expert}.{linear}.weight", self.layer)
    }

    /// Turns `[experts, outputs, inputs]` into `[pieces, outputs of a piece, inputs]`.
    fn shape(&self, stacked: &[i64]) -> [i64; 3] {
        let parts = self.linears.len() as i64;
        [stacked[0] * parts, stacked[1] / parts, stacked[2]]
    }

    /// Takes the pieces out of `stored`, and reads them into one tensor of that shape.
    fn stack(&self, stored: &mut Index, shape: &[i64], placement: Placement) -> Result<Tensor> {
        let [count, outputs, inputs] = self.shape(shape);
        let mut pieces: Vec<Stored> = Vec::new();
        for index in 0..count as usize {
            let name = self.name(index);
            let piece = stored.remove(&name);
            let piece = piece.with_context(|| format!("the tensor {name} is missing"))?;
            piece.check(&[outputs, inputs])?;
            pieces.push(piece);
        }

        let stacked = Tensor::f_empty(shape, (placement.kind, placement.device))?;
        let places = stacked.f_view([count, outputs, inputs])?.f_unbind(0)?;
        for (mut place, piece) in places.into_iter().zip(pieces) {
            place.f_copy_(&piece.read(placement)?)?;
        }
        Ok(stacked)
    }
}

/// Reads a model whose tensors have our names.
pub(super) fn read(stored: &Index, config: &ModelConfig, placement: Placement) -> Result<Tensors> {
    let mut stored = stored.clone();
    let mut shapes = config.shapes();
    let mut model = Tensors::new();
    if has_separate_experts(&stored) {
        for (name, shape) in &shapes {
            if let Some(pieces) = Pieces::of(name) {
                model.insert(name.clone(), pieces.stack(&mut stored, shape, placement)?);
            }
        }
        shapes.retain(|name, _| !model.contains_key(name));
    }

    let is_redundant = |name: &str| config.is_redundant(name);
    model.extend(tensors::read(&stored, &shapes, is_redundant, placement)?);
    for (name, tensor) in &stored {
        if stays_in_f32(name) {
            model.insert(name.clone(), tensor.read(placement.in_f32())?);
        }
    }
    Ok(model)
}

/// Replaces each tensor of stacked experts with views of its pieces.
pub(super) fn separate_experts(model: Tensors) -> Result<Tensors> {
    let mut separate = Tensors::new();
    for (name, tensor) in model {
        let Some(pieces) = Pieces::of(&name) else {
            separate.insert(name, tensor);
            continue;
        };
        let by_piece = tensor.f_detach()?.f_view(pieces.shape(&tensor.size()))?;
        for (index, piece) in by_piece.f_unbind(0)?.into_iter().enumerate() {
            separate.insert(pieces.name(index), piece);
        }
    }
    Ok(separate)
}

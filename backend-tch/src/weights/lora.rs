//! The arithmetic of LoRA adapters: making, merging, stacking and widening them.

use anyhow::Result;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rllm_trainer_core::internal::Lora;
use tch::{Kind, Tensor};

use super::Parameters;
use super::layout::{Adapted, Layout};
use crate::layers::LowRank;
use crate::models::{EMBEDDING, LinearRole, LoraNames, ModelConfig, weight_of};
use crate::placement::Placement;
use crate::tensors::Tensors;

/// Makes a new adapter. Each `lora_A` is uniform and each `lora_B` is zero, so it changes nothing.
pub(super) fn initial(layout: Layout, seed: u64, placement: Placement) -> Result<Parameters> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut tensors = Tensors::new();
    for (name, shape) in layout.shapes() {
        let bound = if name.contains("lora_A") {
            (shape[1] as f32).sqrt().recip()
        } else {
            0.0
        };
        let values: Vec<f32> = (0..shape[0] * shape[1])
            .map(|_| bound * random.random_range(-1.0..1.0))
            .collect();
        let tensor = Tensor::f_from_slice(&values)?
            .f_view(&*shape)?
            .f_to(placement.device)?
            .f_detach()?;
        tensors.insert(name, tensor);
    }
    Ok(Parameters { layout, tensors })
}

/// Adds the adapter's changes to a model's `weights`, in place.
pub(super) fn merge(adapter: &Parameters, weights: &Tensors) -> Result<()> {
    for (module, adapted) in &adapter.layout.modules {
        let names = LoraNames::of(module);
        let mut lora = LowRank {
            down: adapter.tensors[&names.down].shallow_clone(),
            up: adapter.tensors[&names.up].shallow_clone(),
            scale: adapter.layout.scale(adapted),
        };
        if let LinearRole::Experts(count) = adapted.role {
            lora = lora.by_expert(count)?;
        }
        let up = lora.up.f_mul_scalar(lora.scale)?;
        let mut weight = weights[&weight_of(module)].shallow_clone();
        // The embedding's weight is `[inputs, outputs]`, and a linear's is `[outputs, inputs]`.
        let _ = match adapted.role {
            LinearRole::Experts(_) => weight.f_baddbmm_(&up, &lora.down)?,
            _ if module == EMBEDDING => weight.f_addmm_(&lora.down.f_tr()?, &up.f_tr()?)?,
            _ => weight.f_addmm_(&up, &lora.down)?,
        };
    }
    Ok(())
}

/// Returns the layout of [`stack`].
pub(super) fn stacked_layout(lower: &Layout, upper: &Layout) -> Layout {
    let mut modules = lower.modules.clone();
    for module in modules.values_mut() {
        module.alpha = lower.scale(module) * module.rank as f64;
    }
    for (name, module) in &upper.modules {
        let rank = module.rank + lower.modules.get(name).map_or(0, |below| below.rank);
        let alpha = upper.scale(module) * rank as f64;
        modules.insert(
            name.clone(),
            Adapted {
                rank,
                alpha,
                ..*module
            },
        );
    }
    Layout {
        modules,
        is_rank_stabilized: false,
    }
}

/// Makes one adapter that is the sum of two, with the ranks of `lower` first. Gradients reach
/// `upper`.
pub(super) fn stack(lower: &Parameters, upper: &Parameters) -> Result<Parameters> {
    let mut tensors = Tensors::new();
    for (name, tensor) in lower.tensors.iter().chain(&upper.tensors) {
        tensors.insert(name.clone(), tensor.shallow_clone());
    }
    for (name, below) in &lower.layout.modules {
        let Some(above) = upper.layout.modules.get(name) else {
            continue;
        };
        let LoraNames { down, up } = LoraNames::of(name);
        let rescale = lower.layout.scale(below) / upper.layout.scale(above);
        let lower_up = lower.tensors[&up].f_mul_scalar(rescale)?;
        let ups = Tensor::f_cat(&[&lower_up, &upper.tensors[&up]], 1)?;
        let downs = Tensor::f_cat(&[&lower.tensors[&down], &upper.tensors[&down]], 0)?;
        tensors.insert(up, ups);
        tensors.insert(down, downs);
    }
    Ok(Parameters {
        layout: stacked_layout(&lower.layout, &upper.layout),
        tensors,
    })
}

/// Takes the upper adapter, which has this `layout`, back out of the tensors of a [`stack`].
pub(super) fn unstack(stacked: &Tensors, layout: Layout) -> Result<Parameters> {
    let mut tensors = Tensors::new();
    for (name, module) in &layout.modules {
        let LoraNames { down, up } = LoraNames::of(name);
        for (name, rank_axis) in [(down, 0), (up, 1)] {
            let part = stacked[&name].f_narrow_copy(rank_axis, -module.rank, module.rank)?;
            tensors.insert(name, part);
        }
    }
    Ok(Parameters { layout, tensors })
}

/// Makes a plain adapter that computes the same as one on projections of the layers. It pads the
/// ranks with zeros, and multiplies each scale into `lora_B`.
pub(super) fn widen(
    adapter: &Parameters,
    config: &ModelConfig,
    placement: Placement,
) -> Result<Parameters> {
    let rank = adapter.layout.highest_rank();
    let plain = Lora {
        rank: rank as usize,
        alpha: rank as f64,
        attention: true,
        mlp: true,
        unembedding: false,
    };
    let layout = Layout::uniform(plain, config);
    let mut tensors = Tensors::new();
    for (name, shape) in layout.shapes() {
        tensors.insert(
            name,
            Tensor::f_zeros(shape, (Kind::Float, placement.device))?,
        );
    }
    for (name, module) in &adapter.layout.modules {
        let LoraNames { down, up } = LoraNames::of(name);
        let scaled_up = adapter.tensors[&up].f_mul_scalar(adapter.layout.scale(module))?;
        let mut up_columns = tensors[&up].f_narrow(1, 0, module.rank)?;
        up_columns.f_copy_(&scaled_up)?;
        let mut down_rows = tensors[&down].f_narrow(0, 0, module.rank)?;
        down_rows.f_copy_(&adapter.tensors[&down])?;
    }
    Ok(Parameters { layout, tensors })
}

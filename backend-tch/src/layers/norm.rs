//! Root-mean-square normalization.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::cpu;

pub(crate) struct RmsNorm {
    /// `[width]`
    pub weight: Tensor,
    pub epsilon: f64,
    /// The precision that it computes in. A weight that is being trained is f32 whatever this is.
    pub kind: Kind,
}

impl RmsNorm {
    /// Normalizes `[.., width]` along its last axis.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let given = input.f_kind()?;
        if given == self.kind {
            return self.normalize(input);
        }
        Ok(self
            .normalize(&input.f_to_kind(self.kind)?)?
            .f_to_kind(given)?)
    }

    fn normalize(&self, input: &Tensor) -> Result<Tensor> {
        let weight = self.weight.f_to_kind(self.kind)?;
        if cpu::takes(input) && cpu::rows::takes_norm(&weight) {
            let rows = input.f_contiguous()?.f_view([-1, weight.numel() as i64])?;
            let normed = cpu::rows::rms_norm(&rows, &weight, self.epsilon as f32)?;
            return Ok(normed.f_view_as(input)?);
        }
        Ok(input.f_rms_norm(weight.size(), Some(&weight), self.epsilon)?)
    }
}

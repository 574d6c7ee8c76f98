//! The gated feed-forward block (SwiGLU).

use anyhow::Result;
use tch::{Kind, Tensor};

use super::Linear;
use crate::cpu;

pub(crate) struct Mlp {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

impl Mlp {
    /// Maps `[tokens, hidden]` to the same shape.
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.down.forward(&self.swiglu(input)?)
    }

    /// Maps `[tokens, hidden]` to `[tokens, intermediate]`, which is the input of `down`.
    fn swiglu(&self, input: &Tensor) -> Result<Tensor> {
        let [gate, up] = Linear::forward_all([&self.gate, &self.up], input)?;
        if cpu::takes(&gate) {
            return cpu::rows::swiglu(&gate, &up);
        }
        Ok(gate.f_silu()?.f_mul(&up)?)
    }

    pub fn freeze(&mut self, kind: Kind) -> Result<()> {
        self.gate.freeze(kind)?;
        self.up.freeze(kind)?;
        self.down.freeze(kind)
    }
}

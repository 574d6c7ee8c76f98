//! The fused kernels of `native/kernels.cu`, as functions on tensors.
//!
//! A tensor has the model's precision unless its comment names another.

use std::cell::OnceCell;
use std::ffi::CStr;

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use crate::native::cuda::{Arguments, Module};
use crate::placement::Placement;

const SOURCE: &str = include_str!("../native/kernels.cu");
const THREADS: u32 = 256;

#[derive(Clone, Copy)]
pub(crate) struct Kernels {
    placement: Placement,
}

#[derive(Clone, Copy)]
pub(crate) struct HeadShape {
    pub heads: i64,
    pub kv_heads: i64,
    pub head_dim: i64,
}

/// The weights of the norms on each head's query and key. Both are `[head_dim]`.
pub(crate) struct HeadNormWeights {
    pub query: Tensor,
    pub key: Tensor,
}

pub(crate) struct AttentionInputs<'a> {
    pub shape: HeadShape,
    /// `[sequences, (heads + 2 * kv_heads) * head_dim]`
    pub qkv: &'a Tensor,
    /// The frequencies and then the attention factor, `[head_dim / 2 + 1]`, in f32.
    pub rope: &'a Tensor,
    pub head_norms: Option<&'a HeadNormWeights>,
    pub norm_epsilon: f64,
    /// `[slots, kv_heads, head_dim]`
    pub cached_keys: &'a Tensor,
    /// `[slots, kv_heads, head_dim]`
    pub cached_values: &'a Tensor,
    /// The place of each sequence's new token, `[sequences]`, in i32.
    pub positions: &'a Tensor,
    /// Its slot in the cache, `[sequences]`, in i32.
    pub slots: &'a Tensor,
}

fn source(kind: Kind) -> String {
    format!(
        "#define IS_BF16 {}\n#define THREADS {THREADS}\n{SOURCE}",
        u8::from(kind == Kind::BFloat16)
    )
}

impl Kernels {
    /// Returns `None` unless the `kernels` fast path is on.
    pub fn of(placement: Placement) -> Option<Self> {
        placement.fast.kernels.then_some(Self { placement })
    }

    fn threads(self) -> i64 {
        #[cfg(test)]
        if !self.placement.device.is_cuda() {
            return crate::native::emulator::THREADS.into();
        }
        THREADS.into()
    }

    /// The number of blocks in which each of `items` gets a thread.
    fn blocks_for(self, items: i64) -> i64 {
        (items - 1) / self.threads() + 1
    }

    /// Runs a kernel, which finds its tensors and sizes by their places in the two lists.
    fn launch(
        self,
        name: &CStr,
        grid: [i64; 3],
        tensors: &[Option<&Tensor>],
        sizes: &[i64],
        scalar: f64,
    ) -> Result<()> {
        let mut arguments = Arguments {
            tensors: [std::ptr::null_mut(); _],
            sizes: [0; _],
            scalar: scalar as f32,
        };
        for (pointer, tensor) in arguments.tensors.iter_mut().zip(tensors) {
            if let Some(tensor) = tensor {
                ensure!(
                    tensor.is_contiguous() && tensor.device() == self.placement.device,
                    "{name:?} was given a tensor that it cannot read"
                );
                *pointer = tensor.data_ptr();
            }
        }
        for (argument, size) in arguments.sizes.iter_mut().zip(sizes) {
            *argument = *size;
        }
        let grid = grid.map(|blocks| blocks as u32);

        #[cfg(test)]
        if !self.placement.device.is_cuda() {
            crate::native::emulator::launch(
                self.placement.kind == Kind::BFloat16,
                name,
                grid,
                &arguments,
            );
            return Ok(());
        }

        thread_local! {
            /// An engine's thread has one device and one precision.
            static MODULE: OnceCell<Result<Module>> = const { OnceCell::new() };
        }
        MODULE.with(|module| {
            match module.get_or_init(|| Module::load(&source(self.placement.kind))) {
                Ok(module) => module.launch(name, grid, THREADS, &arguments),
                Err(error) => anyhow::bail!("{error:#}"),
            }
        })
    }

    fn empty(self, shape: &[i64], kind: Kind) -> Result<Tensor> {
        Ok(Tensor::f_empty(shape, (kind, self.placement.device))?)
    }

    /// Adds `addend` to `residual` in place, and returns the RMS norm of the sum. All three are
    /// `[rows, hidden]`.
    pub fn add_and_normalize(
        self,
        residual: &Tensor,
        addend: Option<&Tensor>,
        weight: &Tensor,
        epsilon: f64,
    ) -> Result<Tensor> {
        let (rows, width) = residual.size2()?;
        let normed = residual.f_empty_like()?;
        let tensors = [Some(residual), addend, Some(weight), Some(&normed)];
        let grid = [rows, 1, 1];
        self.launch(c"add_and_normalize", grid, &tensors, &[width], epsilon)?;
        Ok(normed)
    }

    /// Maps `[rows, 2 * intermediate]` to `[rows, intermediate]`.
    pub fn swiglu(self, gate_and_up: &Tensor) -> Result<Tensor> {
        let (rows, both_widths) = gate_and_up.size2()?;
        let width = both_widths / 2;
        let gated = self.empty(&[rows, width], self.placement.kind)?;
        let tensors = [Some(gate_and_up), Some(&gated)];
        let grid = [rows, self.blocks_for(width), 1];
        self.launch(c"swiglu", grid, &tensors, &[width], 0.0)?;
        Ok(gated)
    }

    /// Rotates the queries and keys, and caches the keys and values. Returns the queries,
    /// `[sequences, heads, head_dim]`.
    pub fn rotate_and_cache(self, inputs: AttentionInputs) -> Result<Tensor> {
        let HeadShape {
            heads,
            kv_heads,
            head_dim,
        } = inputs.shape;
        let tensors = [
            Some(inputs.qkv),
            Some(inputs.positions),
            Some(inputs.slots),
            Some(inputs.cached_keys),
            Some(inputs.cached_values),
            Some(inputs.rope),
            inputs.head_norms.map(|norms| &norms.query),
            inputs.head_norms.map(|norms| &norms.key),
        ];
        let sequences = inputs.qkv.size()[0];
        let grid = [sequences, heads + 2 * kv_heads, 1];
        let sizes = [heads, kv_heads, head_dim];
        self.launch(
            c"rotate_and_cache",
            grid,
            &tensors,
            &sizes,
            inputs.norm_epsilon,
        )?;
        let by_head = inputs.qkv.f_view([sequences, -1, head_dim])?;
        Ok(by_head.f_narrow(1, 0, heads)?)
    }

    /// Maps logits, `[rows, vocabulary]`, to the log of each row's softmax denominator, `[rows]`,
    /// in f32.
    pub fn log_sum_exp(self, logits: &Tensor, inverse_temperature: f64) -> Result<Tensor> {
        let (rows, vocabulary) = logits.size2()?;
        let normalizers = self.empty(&[rows], Kind::Float)?;
        let tensors = [logits, &normalizers].map(Some);
        self.launch(
            c"log_sum_exp",
            [rows, 1, 1],
            &tensors,
            &[vocabulary],
            inverse_temperature,
        )?;
        Ok(normalizers)
    }

    /// Returns each row's probabilities, `[rows, vocabulary]`, times that row's f32 factor. The
    /// `normalizers` come from [`Self::log_sum_exp`].
    pub fn scaled_softmax(
        self,
        logits: &Tensor,
        inverse_temperature: f64,
        normalizers: &Tensor,
        factors: &Tensor,
    ) -> Result<Tensor> {
        let (rows, vocabulary) = logits.size2()?;
        let scaled = self.empty(&logits.size(), self.placement.kind)?;
        let tensors = [logits, normalizers, factors, &scaled].map(Some);
        self.launch(
            c"scaled_softmax",
            [rows, 1, 1],
            &tensors,
            &[vocabulary],
            inverse_temperature,
        )?;
        Ok(scaled)
    }
}

#[cfg(test)]
#[test]
#[cfg_attr(not(cuda_shim), ignore = "this libtorch has no CUDA")]
fn the_kernels_compile_for_ampere_and_hopper() {
    for (kind, capability) in [(Kind::BFloat16, 90), (Kind::Float, 80)] {
        crate::native::cuda::compile(&source(kind), capability).unwrap();
    }
    assert!(crate::native::cuda::compile("not CUDA", 90).is_err());
}

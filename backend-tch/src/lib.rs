//! The local backend: samples and trains on this machine's CPU or GPU, with libtorch.
//!
//! Pass [`LocalProvider`] to `AgentTrainer::train`.

// Imports point one way:
// provider → self_test → backend → engine → sampling, training → grammar, weights → models → layers → cpu, kernels → native

mod backend;
mod counters;
mod cpu;
mod engine;
mod error;
mod fetch;
mod grammar;
mod kernels;
mod layers;
mod memory;
mod models;
mod native;
mod placement;
mod provider;
mod random_model;
mod rates;
mod sampling;
mod self_test;
mod tensors;
#[cfg(test)]
mod tests;
mod threads;
mod training;
mod weights;

pub use provider::LocalProvider;

/// What the `rllm-train` command needs. Any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::counters::{PEAK_GPU_BYTES, TOKENS_COMPUTED};
    pub use crate::native::exit_at_once;
    pub use crate::random_model::{random_model_words, write_random_model};
    pub use crate::rates::{UpdateSize, f32_matrix_rate, update_operations};
    pub use crate::self_test::{Verdicts, run as run_self_test, run_trial};
}

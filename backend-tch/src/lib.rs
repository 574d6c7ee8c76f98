//! The local backend: samples and trains on this machine's CPU or GPU, with libtorch.
//!
//! Pass [`LocalProvider`] to `AgentTrainer::train`.

mod engine;
mod handle;
mod kernels;
mod link;
mod memory;
mod model;
mod native;
mod placement;
mod provider;
mod random_model;
mod sampling;
#[cfg(test)]
mod tests;
mod threads;
mod training;

pub use provider::LocalProvider;

/// For the command. Internal: any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::engine::{PEAK_GPU_BYTES, TOKENS_COMPUTED};
    pub use crate::native::exit_at_once;
    pub use crate::random_model::write_random_model;
}

//! The local backend: samples and trains on this machine's CPU or GPU, with libtorch.
//!
//! Pass [`LocalProvider`] to `AgentTrainer::train`.

mod engine;
mod handle;
mod link;
mod model;
mod native;
mod placement;
mod provider;
mod sampling;
#[cfg(test)]
mod tests;
mod threads;
mod training;

#[doc(hidden)]
pub use native::exit_at_once;
pub use provider::LocalProvider;

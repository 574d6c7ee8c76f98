//! The building blocks that models are made of. None of them knows a model family or the names of
//! its tensors.
//!
//! Tokens are packed along one axis, without padding. An [`AttentionPlan`] says which of them see
//! which, and a [`RecurrencePlan`] which of them follows which.

mod attention;
mod delta_net;
mod embedding;
mod linear;
mod mlp;
mod moe;
mod norm;
pub(crate) mod rotary;
mod softmax;

pub(crate) use self::attention::{
    AttentionPlan, CacheWrite, HeadNorms, KeysValues, LONGEST_RUN, Runs, SelfAttention, SlotRuns,
};
pub(crate) use self::delta_net::{
    Continuation, DeltaNet, DeltaNetShape, LONGEST_CHUNK, RecurrencePlan, RecurrentStates,
};
pub(crate) use self::embedding::Embedding;
pub(crate) use self::linear::{Linear, LowRank};
pub(crate) use self::mlp::Mlp;
pub(crate) use self::moe::{Experts, Moe, SharedExpert, StackedExperts, StackedLinear};
pub(crate) use self::norm::RmsNorm;
pub(crate) use self::softmax::{log_softmax, softmax};

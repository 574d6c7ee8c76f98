//! What a run trains for. An objective makes weighted sequences, which `update` optimises.

pub(crate) mod rl;
pub(crate) mod sft;

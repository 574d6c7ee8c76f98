//! The tensors in which sampling keeps what it has computed.

use anyhow::Result;
use tch::Tensor;

use crate::layers::{KeysValues, RecurrentStates};
use crate::memory::CacheSize;
use crate::models::{Decoder, MixerShape};

/// The default is empty, and holds no memory.
#[derive(Default)]
pub(super) struct Cache {
    /// The KV cache of each attention layer. It has one slot more than its size says, for padding
    /// to write to.
    pub keys_values: Vec<KeysValues>,
    /// The saved states of each recurrent layer.
    pub states: Vec<RecurrentStates>,
}

impl Cache {
    /// Allocates the tensors without filling them, so a CPU commits only the pages in use.
    pub fn allocate(decoder: &Decoder, size: CacheSize) -> Result<Self> {
        let config = &decoder.config;
        let device = decoder.placement.device;
        let kv_shape = [size.slots as i64 + 1, config.kv_heads, config.head_dim];
        let options = (decoder.placement.kind, device);
        let mut cache = Self::default();
        for layer in &config.layer_shapes {
            match layer.mixer {
                MixerShape::Attention(_) => cache.keys_values.push(KeysValues {
                    keys: Tensor::f_empty(kv_shape, options)?,
                    values: Tensor::f_empty(kv_shape, options)?,
                }),
                MixerShape::DeltaNet(shape) => {
                    let states = RecurrentStates::new(shape, size.states, device)?;
                    cache.states.push(states);
                }
            }
        }
        Ok(cache)
    }

    pub fn is_empty(&self) -> bool {
        self.keys_values.is_empty()
    }
}

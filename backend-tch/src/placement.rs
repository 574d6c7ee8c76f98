//! Where tensors live and in what precision, and how plain vectors get there and back.

use anyhow::{Context, Result, bail, ensure};
use rllm_trainer_core::config::{LocalConfig, Precision};
use tch::{Cuda, Device, Kind, Tensor};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Placement {
    pub device: Device,
    /// Of weights and activations. Trained parameters, the optimizer and logprobs are always f32.
    pub kind: Kind,
}

impl Placement {
    pub fn choose(config: &LocalConfig) -> Result<Self> {
        let device = match config.device.to_lowercase().as_str() {
            "auto" => Device::cuda_if_available(),
            "cpu" => Device::Cpu,
            "cuda" => cuda(0)?,
            name if let Some(index) = name.strip_prefix("cuda:") => cuda(index.parse().context("`local.device`")?)?,
            name => bail!("unknown device `{name}`; use auto, cpu, cuda or cuda:N"),
        };
        let kind = match config.dtype {
            Some(Precision::Bf16) => Kind::BFloat16,
            None if device.is_cuda() => Kind::BFloat16,
            _ => Kind::Float,
        };
        Ok(Self { device, kind })
    }

    /// Indices on the device.
    pub fn indices(self, values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        let values: Vec<i64> = values.into_iter().map(|value| value as i64).collect();
        Ok(Tensor::f_from_slice(&values)?.f_to(self.device)?)
    }
}

fn cuda(index: usize) -> Result<Device> {
    let count = if Cuda::is_available() { Cuda::device_count() } else { 0 };
    ensure!(count > 0, "the device is set to cuda, but libtorch finds no CUDA GPU here; use --device cpu");
    ensure!((index as i64) < count, "there is no device cuda:{index}; this machine has {count}");
    Ok(Device::Cuda(index))
}

/// A tensor's elements, on the host.
pub(crate) fn to_vec<T: tch::kind::Element + Copy>(tensor: &Tensor) -> Result<Vec<T>> {
    Ok(Vec::try_from(tensor.f_detach()?.f_flatten(0, -1)?.f_to(Device::Cpu)?)?)
}

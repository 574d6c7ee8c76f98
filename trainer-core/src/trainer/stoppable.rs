//! A backend whose passes end as soon as the run is asked to stop.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use rllm_gateway::Sampler;
use tokio_util::sync::CancellationToken;

use crate::backend::{Adam, Backend, Batch, Logprobs, Loss, Weights};
use crate::rollout::Interrupted;

/// An optimizer step is never cut short, so the weights are always those before it or after it.
pub(super) struct Stoppable {
    pub backend: Arc<dyn Backend>,
    pub stop: CancellationToken,
}

impl Stoppable {
    async fn unless_stopped(
        &self,
        pass: impl Future<Output = Result<Logprobs>>,
    ) -> Result<Logprobs> {
        self.stop
            .run_until_cancelled(pass)
            .await
            .ok_or(Interrupted)?
    }
}

#[async_trait]
impl Backend for Stoppable {
    async fn forward(&self, batch: Arc<Batch>, weights: Weights) -> Result<Logprobs> {
        let pass = self.backend.forward(batch, weights);
        self.unless_stopped(pass).await
    }

    async fn forward_backward(&self, batch: Arc<Batch>, loss: Loss) -> Result<Logprobs> {
        let pass = self.backend.forward_backward(batch, loss);
        if self.backend.can_abandon_backward() {
            self.unless_stopped(pass).await
        } else {
            pass.await
        }
    }

    async fn optim_step(&self, adam: Adam) -> Result<Option<f64>> {
        self.backend.optim_step(adam).await
    }

    async fn publish(&self, version: i64) -> Result<Arc<dyn Sampler>> {
        self.backend.publish(version).await
    }

    async fn save(&self, folder: &Path) -> Result<()> {
        self.backend.save(folder).await
    }

    fn is_pipelined(&self) -> bool {
        self.backend.is_pipelined()
    }
}

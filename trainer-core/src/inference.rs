//! Publishes weights to whatever samples them: the backend itself, or outside servers.

mod admission;
mod cluster;
mod keeper;
mod launch;
mod outages;
mod pool;
mod reply;
mod weights;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use rllm_gateway::{ChatTokenizer, LogprobKind, SampleRequest, SampledToken, Sampler};

use self::cluster::{Cluster, Connected};
pub(crate) use self::outages::Outages;
pub(crate) use self::weights::Folders;
use crate::backend::{Backend, BackendProvider};
use crate::config::{InferenceConfig, TrainConfig};
use crate::metrics::Metrics;

/// Where a run's replies are sampled.
#[derive(Default)]
pub(crate) struct Inference {
    /// It is `None` where the backend samples.
    cluster: Option<Cluster>,
}

/// What a run needs to open its backend and its servers.
pub(crate) struct Setup<'a> {
    pub config: &'a TrainConfig,
    pub provider: &'a dyn BackendProvider,
    pub tokenizer: &'a ChatTokenizer,
    /// The run's own last checkpoint, if it is resumed and has one.
    pub checkpoint: Option<&'a Path>,
    pub folders: Folders,
    /// An evaluation needs no logprobs, and so takes any kind.
    pub is_for_training: bool,
}

impl Setup<'_> {
    async fn open_backend(&self) -> Result<Box<dyn Backend>> {
        if self.checkpoint.is_none()
            && let Some(start) = &self.config.model.start
        {
            // A resume before the first checkpoint must not take up another run's optimizer.
            let mut config = self.config.clone();
            config.resume = false;
            return self.provider.open(&config, Some(start)).await;
        }
        self.provider.open(self.config, self.checkpoint).await
    }
}

impl Inference {
    /// Opens the backend and the servers. A server that could not serve this run is refused.
    pub async fn open(setup: Setup<'_>) -> Result<(Box<dyn Backend>, Self)> {
        warn_of_idle_settings(setup.config);
        if !setup.config.inference.is_used() {
            return Ok((setup.open_backend().await?, Self::default()));
        }
        // The servers come first, since vLLM sizes its cache by a GPU's memory as it starts.
        let connected = Connected::open(&setup).await?;
        let backend = setup.open_backend().await?;
        let cluster = Some(connected.admit(&setup, &*backend).await?);
        Ok((backend, Self { cluster }))
    }

    /// Makes the backend's current weights the ones that are sampled, as `version`.
    pub async fn publish(&self, backend: &dyn Backend, version: i64) -> Result<Arc<dyn Sampler>> {
        match &self.cluster {
            Some(cluster) => self.while_serving(cluster.publish(backend, version)).await,
            None => {
                let sampler = backend.publish(version).await?;
                Ok(Arc::new(Versioned { sampler, version }))
            }
        }
    }

    /// Does `work`, unless every server stays out for too long first.
    pub async fn while_serving<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(cluster) = &self.cluster else {
            return work.await;
        };
        tokio::select! {
            outcome = work => outcome,
            error = cluster.failure() => Err(error),
        }
    }

    /// The times at which every server was out.
    pub fn outages(&self) -> Outages {
        self.cluster
            .as_ref()
            .map(Cluster::outages)
            .unwrap_or_default()
    }

    /// Adds what the servers did since the last report.
    pub fn report(&self, metrics: &mut Metrics) {
        if let Some(cluster) = &self.cluster {
            cluster.report(metrics);
        }
    }

    /// Takes the run's adapters off the servers, and stops those that it started.
    pub async fn close(self) {
        if let Some(cluster) = self.cluster {
            cluster.close().await;
        }
    }
}

/// Refuses a sampler whose logprobs are not those of the distribution that training samples from.
pub(crate) fn check_logprob_kind(kind: LogprobKind, config: &TrainConfig) -> Result<()> {
    let temperature = config.sampling.temperature;
    // Training allows no top-p or top-k, so at temperature 1 every kind is the same.
    ensure!(
        temperature == 1.0 || matches!(kind, LogprobKind::Tempered | LogprobKind::Processed),
        "the sampler's logprobs are not taken after temperature, so a `sampling.temperature` of \
         {temperature} would bias the gradient. Set it to 1, or start vLLM with \
         --logprobs-mode processed_logprobs, and SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB"
    );
    Ok(())
}

/// One file may hold the settings for several ways of sampling, so those of the others are no
/// error.
fn warn_of_idle_settings(config: &TrainConfig) {
    let inference = &config.inference;
    let without_launch_settings = InferenceConfig {
        servers: inference.servers.clone(),
        weights_dir: inference.weights_dir.clone(),
        server_weights_dir: inference.server_weights_dir.clone(),
        timeout_s: inference.timeout_s,
        ..InferenceConfig::default()
    };
    if !inference.is_used() && *inference != InferenceConfig::default() {
        tracing::warn!("the `inference` settings have no effect without --inference");
    } else if !inference.starts_vllm() && *inference != without_launch_settings {
        tracing::warn!(
            "`inference.program`, `args`, `devices`, `replicas` and `shared_gpu_fraction` have \
             an effect only with `--inference vllm`"
        );
    }
    if inference.is_used() && config.local.kv_cache_gb.is_some() {
        tracing::warn!(
            "`local.kv_cache_gb` has no effect with --inference: the servers hold the cache"
        );
    }
}

/// A backend's sampler, whose tokens get the version that it was published as if they name none.
struct Versioned {
    sampler: Arc<dyn Sampler>,
    version: i64,
}

impl Sampler for Versioned {
    fn sample(&self, request: SampleRequest) -> BoxStream<'static, Result<SampledToken>> {
        let version = self.version;
        let name_version = move |mut token: SampledToken| {
            token.weight_version.get_or_insert(version);
            token
        };
        self.sampler.sample(request).map_ok(name_version).boxed()
    }

    fn context_length(&self) -> usize {
        self.sampler.context_length()
    }

    fn logprob_kind(&self) -> LogprobKind {
        self.sampler.logprob_kind()
    }

    fn takes_grammars(&self) -> bool {
        self.sampler.takes_grammars()
    }

    fn grammars_are_replayed(&self) -> bool {
        self.sampler.grammars_are_replayed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Unversioned;

    impl Sampler for Unversioned {
        fn sample(&self, _: SampleRequest) -> BoxStream<'static, Result<SampledToken>> {
            let tokens =
                [None, Some(3)].map(|version| Ok(SampledToken::new(0, -1.0, version, None)));
            futures::stream::iter(tokens).boxed()
        }

        fn context_length(&self) -> usize {
            8
        }
    }

    #[tokio::test]
    async fn a_token_that_names_no_version_gets_that_of_its_sampler() {
        let sampler = Versioned {
            sampler: Arc::new(Unversioned),
            version: 7,
        };
        let tokens = sampler.sample(SampleRequest::new(vec![1], 2));
        let versions: Vec<_> = tokens
            .map(|token| token.unwrap().weight_version)
            .collect()
            .await;
        assert_eq!(versions, [Some(7), Some(3)]);
    }
}

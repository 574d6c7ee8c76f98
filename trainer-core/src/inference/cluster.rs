//! A run's outside servers, from the checks at its start to the clean-up at its end.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::{join_all, try_join_all};
use rllm_gateway::internal::InferenceServer;
use rllm_gateway::{LogprobKind, Sampler};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::admission::Probe;
use super::keeper::{ANSWER_LIMIT, Identity, Keeper};
use super::launch::Replicas;
use super::outages::Outages;
use super::pool::Pool;
use super::reply::PoolSampler;
use super::weights::{WeightFiles, WeightStore, WeightsKind, is_ours};
use super::{Setup, check_logprob_kind};
use crate::backend::{Backend, Weights};
use crate::metrics::Metrics;

/// A server that is gone must not hold up the end of a run.
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(3);

/// Servers that answer and have the right tokenizer, but have not been given weights yet.
pub(super) struct Connected {
    servers: Vec<InferenceServer>,
    replicas: Replicas,
    store: WeightStore,
    probe: Arc<Probe>,
    timeout: Duration,
}

/// Servers that sample the run's weights.
pub(super) struct Cluster {
    sampler: Arc<PoolSampler>,
    keepers: JoinSet<Vec<Arc<WeightFiles>>>,
    stop_keepers: CancellationToken,
    replicas: Replicas,
    store: WeightStore,
    timeout: Duration,
}

fn unusable(url: &str) -> String {
    format!("cannot use the inference server at {url}")
}

impl Connected {
    pub async fn open(setup: &Setup<'_>) -> Result<Self> {
        let config = &setup.config.inference;
        let timeout = Duration::from_secs_f64(config.timeout_s);
        let (replicas, servers) = if config.starts_vllm() {
            let gpus = setup.provider.gpus(setup.config)?;
            Replicas::start(setup.config, gpus, &setup.folders.logs).await?
        } else {
            let servers = config.servers.iter().map(|url| connect(url, timeout));
            (Replicas::default(), try_join_all(servers).await?)
        };

        let probe = Arc::new(Probe::new(setup.tokenizer)?);
        let store = WeightStore::open(config, &setup.folders)?;
        for (index, server) in servers.iter().enumerate() {
            let url = server.url();
            let is_repeated = servers[..index].iter().any(|earlier| earlier.url() == url);
            ensure!(!is_repeated, "--inference names {url} twice");
            probe
                .check_tokenizer(server)
                .await
                .with_context(|| unusable(&url))?;
            unload_adapters(server, &store)
                .await
                .with_context(|| unusable(&url))?;
        }
        store.clear()?;
        Ok(Self {
            servers,
            replicas,
            store,
            probe,
            timeout,
        })
    }

    /// Gives every server the backend's weights, and checks that it then samples them.
    pub async fn admit(self, setup: &Setup<'_>, backend: &dyn Backend) -> Result<Cluster> {
        let weights = self.store.write(backend).await?;
        let trial = Trial {
            setup,
            backend,
            probe: &self.probe,
            files: &weights.files,
        };
        let trials = self.servers.iter().map(|server| async {
            let identity = trial.run(server).await;
            identity.with_context(|| unusable(&server.url()))
        });
        let identities: Result<Vec<_>> = join_all(trials).await.into_iter().collect();
        let mut identities = match identities {
            Ok(identities) => identities,
            Err(error) => {
                clean_up(&self.servers, &self.store, self.replicas).await;
                return Err(error);
            }
        };

        let takes_grammars = trial.takes_grammars(&self.servers).await;
        let contexts = identities.iter().map(|identity| identity.context_length);
        let context_length = contexts.chain(setup.tokenizer.model_context()).min();
        let context_length = context_length.context("there is no inference server")?;
        for identity in &mut identities {
            identity.context_length = context_length;
        }
        let files = Arc::clone(&weights.files);
        let kind = trial.kind();
        let pool = Arc::new(Pool::new(self.servers, kind, weights));
        let sampler = PoolSampler {
            pool: Arc::clone(&pool),
            context_length,
            logprob_kind: common_logprob_kind(&identities),
            takes_grammars,
        };
        let mut keepers = JoinSet::new();
        let stop_keepers = CancellationToken::new();
        for (index, identity) in identities.into_iter().enumerate() {
            let keeper = Keeper {
                pool: Arc::clone(&pool),
                index,
                identity,
                probe: Arc::clone(&self.probe),
                answer_limit: ANSWER_LIMIT.min(self.timeout),
                loaded: vec![Arc::clone(&files)],
            };
            keepers.spawn(keeper.run(stop_keepers.clone()));
        }
        Ok(Cluster {
            sampler: Arc::new(sampler),
            keepers,
            stop_keepers,
            replicas: self.replicas,
            store: self.store,
            timeout: self.timeout,
        })
    }
}

impl Cluster {
    pub async fn publish(&self, backend: &dyn Backend, version: i64) -> Result<Arc<dyn Sampler>> {
        let pool = &self.sampler.pool;
        // The first version is the weights that the servers were tried with.
        let is_first = pool.newest().version.set(version).is_ok();
        if !is_first {
            let weights = self.store.write(backend).await?;
            weights.version.get_or_init(|| version);
            pool.publish(weights).await;
        }
        Ok(self.sampler.clone())
    }

    /// Ends only if the run cannot go on.
    pub async fn failure(&self) -> anyhow::Error {
        self.sampler.pool.failure(self.timeout).await
    }

    pub fn outages(&self) -> Outages {
        self.sampler.pool.outages.clone()
    }

    pub fn report(&self, metrics: &mut Metrics) {
        self.sampler.pool.report(metrics);
    }

    pub async fn close(self) {
        self.stop_keepers.cancel();
        // The folders stay until the servers have unloaded them.
        let _loaded = self.keepers.join_all().await;
        clean_up(&self.sampler.pool.servers, &self.store, self.replicas).await;
    }
}

async fn connect(url: &str, timeout: Duration) -> Result<InferenceServer> {
    let api_key = std::env::var("RLLM_INFERENCE_API_KEY")
        .ok()
        .filter(|key| !key.is_empty());
    let connecting = InferenceServer::connect(url, api_key, timeout);
    let connected = match tokio::time::timeout(ANSWER_LIMIT, connecting).await {
        Ok(connected) => connected,
        Err(_) => Err(anyhow::anyhow!("it does not answer")),
    };
    connected.context(
        "--inference takes `vllm`, or the URL of a running vLLM or SGLang server, whose key, if it \
         has one, is in RLLM_INFERENCE_API_KEY",
    )
}

/// Takes every adapter of this run off the server.
async fn unload_adapters(server: &InferenceServer, store: &WeightStore) -> Result<()> {
    let mut names = server.models().await?.adapters;
    names.retain(|name| store.is_of_this_run(name));
    for unloaded in join_all(names.iter().map(|name| server.unload_adapter(name))).await {
        // An earlier request may have unloaded it since it was listed.
        if let Err(error) = unloaded {
            tracing::debug!("cannot unload an adapter: {error:#}");
        }
    }
    Ok(())
}

async fn clean_up(servers: &[InferenceServer], store: &WeightStore, replicas: Replicas) {
    let unloading = join_all(servers.iter().map(|server| unload_adapters(server, store)));
    let _ = tokio::time::timeout(CLEAN_UP_LIMIT, unloading).await;
    replicas.stop().await;
}

/// The kind that holds for the replies of every server.
fn common_logprob_kind(identities: &[Identity]) -> LogprobKind {
    let kinds: Vec<_> = identities
        .iter()
        .map(|identity| identity.logprob_kind)
        .collect();
    if kinds.iter().all(|kind| *kind == LogprobKind::Raw) {
        LogprobKind::Raw
    } else if kinds.contains(&LogprobKind::Raw) {
        LogprobKind::Unknown
    } else if kinds.contains(&LogprobKind::Processed) {
        // It differs from `Tempered` only under top-p and top-k, which training does not allow.
        LogprobKind::Processed
    } else {
        LogprobKind::Tempered
    }
}

/// The first load of a run's weights into a server, with the checks before and after it.
struct Trial<'a> {
    setup: &'a Setup<'a>,
    backend: &'a dyn Backend,
    probe: &'a Probe,
    files: &'a WeightFiles,
}

impl Trial<'_> {
    fn kind(&self) -> WeightsKind {
        match self.setup.config.model.lora_rank {
            Some(_) => WeightsKind::Adapter,
            None => WeightsKind::Model,
        }
    }

    async fn run(&self, server: &InferenceServer) -> Result<Identity> {
        let Self { backend, probe, .. } = *self;
        let model = server.models().await?.base;
        let adapter = match self.kind() {
            WeightsKind::Adapter => {
                self.load_adapter(server).await?;
                Some(self.files.name.as_str())
            }
            WeightsKind::Model => {
                self.load_model(server).await?;
                None
            }
        };
        probe
            .check_agreement(server, adapter, backend, Weights::Current)
            .await?;
        let sampling = &self.setup.config.sampling;
        let highest = sampling
            .temperature
            .max(sampling.val_temperature.unwrap_or(0.0));
        probe.check_temperature(server, highest).await?;
        let logprob_kind = probe.logprob_kind(server, adapter).await?;
        if self.setup.is_for_training {
            check_logprob_kind(logprob_kind, self.setup.config)?;
        }
        Ok(Identity {
            model,
            context_length: server.context_length().await?,
            logprob_kind,
        })
    }

    /// Only a vLLM that the run has started is known to have our grammar engine, and its replicas
    /// are all alike.
    async fn takes_grammars(&self, servers: &[InferenceServer]) -> bool {
        let Some(server) = servers
            .first()
            .filter(|_| self.setup.config.inference.starts_vllm())
        else {
            return false;
        };
        let adapter = (self.kind() == WeightsKind::Adapter).then_some(self.files.name.as_str());
        let checked = self
            .probe
            .check_grammars(server, adapter, self.backend)
            .await;
        if let Err(error) = &checked {
            tracing::warn!(
                "vLLM's replies under a grammar could not be trained exactly, so schemas and \
                 forced calls go into the prompt: {error:#}"
            );
        }
        checked.is_ok()
    }

    async fn load_adapter(&self, server: &InferenceServer) -> Result<()> {
        // A little training moves a model by less than the agreement allows. A server that cannot
        // take whole models has no label.
        let is_trained = server
            .model_label()
            .await
            .is_ok_and(|label| is_ours(&label));
        ensure!(
            !is_trained,
            "it still holds the weights of a run that trained all of them; restart it"
        );
        // An adapter of another shape could bring the server down.
        let on_server = match self.setup.config.model.start {
            Some(_) => Weights::Unadapted,
            None => Weights::Base,
        };
        self.probe
            .check_agreement(server, None, self.backend, on_server)
            .await?;
        let loaded = server
            .load_adapter(&self.files.name, &self.files.server_path)
            .await;
        loaded.context("it cannot load the adapter")
    }

    async fn load_model(&self, server: &InferenceServer) -> Result<()> {
        // Weights of another shape would ruin the server's. It can be compared with ours only
        // while neither has been trained.
        let is_trained = is_ours(&server.model_label().await?);
        let is_new = self.setup.checkpoint.is_none() && self.setup.config.model.start.is_none();
        if !is_trained && is_new {
            self.probe
                .check_agreement(server, None, self.backend, Weights::Current)
                .await?;
        }
        let loaded = server
            .load_model(&self.files.name, &self.files.server_path)
            .await;
        loaded.context("it cannot load the weights")
    }
}

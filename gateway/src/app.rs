//! The parts of a running gateway. Only the server and the routes see them all together.

use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::access::Access;
use crate::blocking::CpuPool;
use crate::budget::Budgets;
use crate::call::Recorder;
use crate::chat::ChatTokenizer;
use crate::config::GatewayConfig;
use crate::metrics::Metrics;
use crate::policy::Policies;
use crate::policy::registry::Registry;
use crate::session::Sessions;
use crate::spool::Spool;
use crate::store::Store;
use crate::upstream::generate::Generator;
use crate::upstream::proxy::Proxy;
use crate::workers::Workers;

pub(crate) struct App {
    pub config: Arc<GatewayConfig>,
    pub access: Access,
    pub store: Arc<Store>,
    pub sessions: Sessions,
    pub workers: Arc<Workers>,
    pub metrics: Arc<Metrics>,
    pub recorder: Arc<Recorder>,
    pub registry: Arc<Registry>,
    pub policies: Policies,
    pub proxy: Proxy,
    pub generator: Generator,
    pub cpu: CpuPool,
    /// Wakes those who wait for a session to end.
    pub outcomes: watch::Sender<()>,
    pub stopping: CancellationToken,
    /// It has one permit for each call that may be in flight.
    pub call_slots: Arc<Semaphore>,
    pub budgets: Budgets,
    pub spool: Arc<Spool>,
}

impl App {
    pub async fn open(config: GatewayConfig) -> anyhow::Result<Arc<Self>> {
        let config = Arc::new(config);
        let tokenizer = match config.tokenizer_name()? {
            Some(name) => Some(load_tokenizer(name).await?),
            None => None,
        };
        let metrics = Arc::new(Metrics::default());
        let workers = Arc::new(Workers::new(
            config.worker_timeout(),
            metrics.failovers.clone(),
        )?);
        for worker in &config.workers {
            workers.add(worker.clone())?;
        }

        let store = Store::open(config.database())?;
        let recorder = Recorder::open(Arc::clone(&store), Arc::clone(&metrics))?;
        let stopping = CancellationToken::new();
        let registry = Registry::open(Arc::clone(&store), stopping.clone())?;
        let cpu = CpuPool::new();
        let budgets = Budgets::new();

        Ok(Arc::new(Self {
            access: Access::new(&config),
            sessions: Sessions::open(Arc::clone(&store))?,
            recorder: Arc::new(recorder),
            policies: Policies::new(&config, &registry, &workers, tokenizer),
            proxy: Proxy {
                config: Arc::clone(&config),
                workers: Arc::clone(&workers),
            },
            generator: Generator {
                store: Arc::clone(&store),
                cpu: cpu.clone(),
                budget: budgets.agents.clone(),
            },
            outcomes: watch::Sender::new(()),
            call_slots: Arc::new(Semaphore::new(config.max_calls_in_flight)),
            budgets,
            spool: Arc::new(Spool::new(config.database())?),
            config,
            store,
            workers,
            metrics,
            registry,
            cpu,
            stopping,
        }))
    }
}

async fn load_tokenizer(name: &str) -> anyhow::Result<Arc<ChatTokenizer>> {
    let tokenizer = ChatTokenizer::load(name).await?;
    if tokenizer.has_generic_tool_format() {
        tracing::info!(
            "the chat template of `{name}` has no form for tool calls, so tools will be shown in \
             the generic format of docs/replies.md"
        );
    }
    Ok(Arc::new(tokenizer))
}

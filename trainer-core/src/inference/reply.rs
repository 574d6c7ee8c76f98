//! Samples a reply from the pool. If its server fails, it goes on from its last token on another.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use futures::StreamExt;
use futures::stream::BoxStream;
use rllm_gateway::internal::SampleError;
use rllm_gateway::{LogprobKind, SampleRequest, SampledToken, Sampler};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::pool::{Lease, Pool};
use super::weights::{Published, WeightsKind};

/// A request that makes servers fail must not go round for ever. It gets one attempt for each
/// server, and this many more.
const SPARE_ATTEMPTS: usize = 2;

pub(super) struct PoolSampler {
    pub pool: Arc<Pool>,
    pub context_length: usize,
    pub logprob_kind: LogprobKind,
    pub takes_grammars: bool,
}

impl Sampler for PoolSampler {
    fn sample(&self, request: SampleRequest) -> BoxStream<'static, Result<SampledToken>> {
        let (sender, mut tokens) = unbounded_channel();
        let pool = Arc::clone(&self.pool);
        // It runs by itself, so that an agent that stops reading cannot hold up the next weights.
        tokio::spawn(async move {
            let mut reply = RunningReply {
                pool: &pool,
                rest: request,
                adapter: None,
                sender: &sender,
            };
            tokio::select! {
                () = sender.closed() => {}
                sampled = reply.sample() => {
                    if let Err(error) = sampled {
                        let _ = sender.send(Err(error));
                    }
                }
            }
        });
        futures::stream::poll_fn(move |context| tokens.poll_recv(context)).boxed()
    }

    fn context_length(&self) -> usize {
        self.context_length
    }

    fn logprob_kind(&self) -> LogprobKind {
        self.logprob_kind
    }

    fn takes_grammars(&self) -> bool {
        self.takes_grammars
    }

    fn grammars_are_replayed(&self) -> bool {
        self.takes_grammars
    }
}

/// A reply that is being sampled, which may move from one server to another.
struct RunningReply<'a> {
    pool: &'a Pool,
    /// What is left to sample.
    rest: SampleRequest,
    /// The adapter that the reply began with, and so ends with. A server holds only one whole
    /// model, so a reply of that kind goes on under the newest.
    adapter: Option<Arc<Published>>,
    sender: &'a UnboundedSender<Result<SampledToken>>,
}

impl RunningReply<'_> {
    async fn sample(&mut self) -> Result<()> {
        let pool = self.pool;
        let mut attempts_left = pool.servers.len() + SPARE_ATTEMPTS;
        loop {
            let lease = pool
                .lease(self.rest.session.as_deref(), self.adapter.as_ref())
                .await;
            let sampling = self.sample_on(&lease);
            let fault = match lease.interrupt.run_until_cancelled(sampling).await {
                Some(Ok(())) => return Ok(()),
                Some(Err(SampleError::Fatal(error))) => return Err(error),
                Some(Err(SampleError::ServerFault(fault))) => {
                    // The other replies on that server fail with this one, and add nothing to it.
                    if !pool.is_left_out(lease.index) {
                        pool.leave_out(lease.index, &fault);
                    }
                    fault
                }
                None => anyhow!("the server was left out"),
            };
            attempts_left -= 1;
            if attempts_left == 0 {
                bail!("every attempt at this reply failed; the last: {fault:#}");
            }
            pool.count_failover();
            // The rest must not be drawn with the random numbers that drew the beginning.
            self.rest.seed = xxhash_rust::xxh3::xxh3_64(&self.rest.seed.to_le_bytes());
        }
    }

    async fn sample_on(&mut self, lease: &Lease<'_>) -> Result<(), SampleError> {
        let server = &self.pool.servers[lease.index];
        let is_adapter = self.pool.kind == WeightsKind::Adapter;
        let adapter_name = is_adapter.then_some(lease.weights.files.name.as_str());
        let mut tokens = server.sample(adapter_name, &self.rest).await?;
        if !is_adapter && !self.holds_model(lease).await? {
            return Err(SampleError::ServerFault(anyhow!(
                "it has lost this run's weights"
            )));
        }
        // No server can take a grammar up in the middle. So such a reply is held until it ends, and
        // starts again if its server fails.
        let mut held = Vec::new();
        while let Some(mut token) = tokens.next().await? {
            if is_adapter {
                self.adapter
                    .get_or_insert_with(|| Arc::clone(&lease.weights));
            } else if token.finish.is_some() && !self.holds_model(lease).await? {
                // Nobody can say which of the tokens so far were ours, so no server can go on from
                // them.
                let error = anyhow!("someone else replaced the server's weights during this reply");
                return Err(SampleError::Fatal(error));
            }
            token.weight_version = lease.weights.version.get().copied();
            if self.rest.grammar.is_some() {
                held.push(token);
                continue;
            }
            self.rest.prompt.push(token.id);
            self.rest.max_tokens = self.rest.max_tokens.saturating_sub(1);
            let _ = self.sender.send(Ok(token));
        }
        for token in held {
            let _ = self.sender.send(Ok(token));
        }
        Ok(())
    }

    /// A server that restarted answers from its base model without a word. We never set its
    /// label during a lease, so the right label after a reply has begun proves its weights.
    async fn holds_model(&self, lease: &Lease<'_>) -> Result<bool, SampleError> {
        let server = &self.pool.servers[lease.index];
        let label = server
            .model_label()
            .await
            .map_err(SampleError::ServerFault)?;
        Ok(label == lease.weights.files.name)
    }
}

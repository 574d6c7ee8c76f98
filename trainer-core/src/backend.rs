//! What holds the weights. A backend only sums per-token losses; all other arithmetic lives in this
//! crate.

mod loss;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use rllm_gateway::Sampler;

pub use self::loss::Loss;
use crate::config::TrainConfig;

/// For each row of a batch, the log-probability of each of its targets.
pub type Logprobs = Vec<Vec<f32>>;

/// A model that is being trained. Calls take effect in the order made.
///
/// A run that is stopping may drop a `forward` or a `publish` unfinished, and then call `save`.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Scores the batch's targets.
    async fn forward(&self, batch: Arc<Batch>, weights: Weights) -> Result<Logprobs>;

    /// Scores the batch's targets, and adds the gradient of the sum of their losses to what has
    /// accumulated.
    async fn forward_backward(&self, batch: Arc<Batch>, loss: Loss) -> Result<Logprobs>;

    /// Applies the accumulated gradient and clears it. Returns its norm before clipping, if the
    /// backend knows it. A gradient that is not finite is cleared and not applied.
    async fn optim_step(&self, adam: Adam) -> Result<Option<f64>>;

    /// Makes the current weights the ones that are sampled from, as `version`.
    async fn publish(&self, version: i64) -> Result<Arc<dyn Sampler>>;

    /// Writes what [`BackendProvider::open`] needs to go on from here into `folder`, which exists.
    async fn save(&self, folder: &Path) -> Result<()>;

    /// Writes the current weights alone into `folder`, which exists, for an inference server to
    /// load: a PEFT adapter, or a Hugging Face model.
    async fn write_weights(&self, _folder: &Path) -> Result<()> {
        anyhow::bail!("this backend cannot write its weights for an inference server")
    }

    /// Deletes whatever the checkpoint in `folder` keeps elsewhere.
    async fn discard(&self, _folder: &Path) -> Result<()> {
        Ok(())
    }

    /// Whether it gains from getting `optim_step` before the `forward_backward` ahead of it has
    /// returned.
    fn is_pipelined(&self) -> bool {
        false
    }

    /// Whether a `forward_backward` that is dropped ends soon and leaves no trace in a `save`. If
    /// not, a run that is asked to stop finishes its update first.
    fn can_abandon_backward(&self) -> bool {
        false
    }

    /// Releases what the backend holds. It is called once, when the run has ended.
    async fn close(&self) {}
}

/// Opens backends of one kind.
#[async_trait]
pub trait BackendProvider: Send + Sync {
    /// Refuses settings that the backend cannot honour. It is called before any long work.
    async fn check(&self, config: &TrainConfig) -> Result<()>;

    /// The GPUs that the backend sees, so that a server that the run starts can take the others.
    #[doc(hidden)]
    fn gpus(&self, _config: &TrainConfig) -> Result<Gpus> {
        Ok(Gpus::default())
    }

    /// Loads the model, and then the weights in `checkpoint`. With `config.resume`, its optimizer
    /// too. Without it, `checkpoint` may be any PEFT adapter that the run starts from.
    async fn open(
        &self,
        config: &TrainConfig,
        checkpoint: Option<&Path>,
    ) -> Result<Box<dyn Backend>>;

    /// Loads the model, with the weights in `checkpoint`, only to sample from.
    async fn open_sampler(
        &self,
        config: &TrainConfig,
        checkpoint: Option<&Path>,
    ) -> Result<Arc<dyn Sampler>> {
        self.check(config).await?;
        self.open(config, checkpoint).await?.publish(0).await
    }

    /// Writes the model, with `adapter` merged in, as a Hugging Face model into `folder`, which
    /// exists.
    async fn export(
        &self,
        _config: &TrainConfig,
        _adapter: Option<&Path>,
        _folder: &Path,
    ) -> Result<()> {
        anyhow::bail!("this backend cannot export models")
    }
}

/// The GPUs that this process sees.
#[derive(Debug, Clone, Copy, Default)]
pub struct Gpus {
    /// The number of GPUs.
    pub count: usize,
    /// The index of the GPU that is trained on.
    pub training: Option<usize>,
}

/// Which weights to score with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Weights {
    /// The weights that are being trained.
    Current,
    /// The model as it was before training.
    Base,
    /// The same, but without the adapter that the run started from. Only such a run asks for it.
    #[doc(hidden)]
    Unadapted,
}

/// Rows to score or train on.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Batch {
    /// The rows, which are scored independently of each other.
    pub rows: Vec<Row>,
    /// Logits are divided by this, as they were when the targets were sampled.
    pub temperature: f64,
}

impl Batch {
    /// A batch with both its fields.
    pub fn new(rows: Vec<Row>, temperature: f64) -> Self {
        Self { rows, temperature }
    }
}

/// A token sequence, of which some tokens were sampled.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Row {
    /// Prompts and replies, in order.
    pub tokens: Vec<u32>,
    /// The tokens that have a loss, in order.
    pub targets: Vec<Target>,
    /// The replies that were sampled under a grammar, in order. There are none unless the backend's
    /// sampler says [`Sampler::grammars_are_replayed`].
    pub grammars: Vec<GrammarSpan>,
}

impl Row {
    /// A row whose targets were sampled freely.
    pub fn new(tokens: Vec<u32>, targets: Vec<Target>) -> Self {
        Self {
            tokens,
            targets,
            grammars: Vec::new(),
        }
    }

    /// The reply under a grammar that has the token at `position`, if there is one.
    pub fn grammar_at(&self, position: usize) -> Option<&GrammarSpan> {
        let earlier = self
            .grammars
            .partition_point(|span| span.positions.end <= position);
        let span = self.grammars.get(earlier)?;
        span.positions.contains(&position).then_some(span)
    }
}

/// A reply that was sampled under a grammar. Each of its tokens is scored among those that the
/// grammar allowed in its place, so one that was forced has a logprob of 0 and no gradient.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct GrammarSpan {
    /// Where the reply stands in its row.
    pub positions: Range<usize>,
    /// The grammar, in llguidance's Lark syntax. It names the token that ends the reply.
    pub grammar: Arc<str>,
}

impl GrammarSpan {
    /// A span with both its fields.
    pub fn new(positions: Range<usize>, grammar: Arc<str>) -> Self {
        Self { positions, grammar }
    }
}

/// A token that has a loss.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Target {
    /// The token's index in the row. It is never 0, since a token is predicted from those before
    /// it.
    pub position: usize,
    /// The log-probability that importance ratios are taken against.
    pub logprob: f32,
    /// The token's advantage, with every weight and mean already multiplied in.
    pub advantage: f32,
    /// A token to score in place of the row's own. The trainer never sets it.
    #[doc(hidden)]
    pub token: Option<u32>,
}

impl Target {
    /// A target with all its fields.
    pub fn new(position: usize, logprob: f32, advantage: f32) -> Self {
        Self {
            position,
            logprob,
            advantage,
            token: None,
        }
    }
}

/// The settings of one AdamW step.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Adam {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the gradient's mean.
    pub beta1: f64,
    /// The decay of the squared gradient's mean.
    pub beta2: f64,
    /// It is added to the root of the squared gradient's mean.
    pub eps: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// A larger gradient is scaled down to this norm.
    pub max_grad_norm: Option<f64>,
}

//! The gateway's end of one connection of a trainer, and the sequences that are sampled over it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Registry;
use super::sampler::TrainerSampler;
use crate::chat::ChatTokenizer;
use crate::error::ApiError;
use crate::policy::protocol::{
    HEARTBEAT, Registration, SampleEvent, TAKEOVER_SILENCE, TrainerCommand,
};
use crate::reply::{EventSource, Reply};
use crate::sampler::{SampleRequest, SampledToken};
use crate::trace::LogprobKind;
use crate::upstream::generate::{Policy, Registrant};

type TokenSender = UnboundedSender<Result<SampledToken>>;

/// One connection of a trainer. A trainer that reconnects gets a new one.
pub(crate) struct Link {
    pub id: String,
    /// The name of the training run, which stays the same from one link to the next.
    pub run: String,
    /// Tells the processes of one run apart. A trainer need not give it.
    process: Option<String>,
    commands: UnboundedSender<TrainerCommand>,
    /// Where each sequence's tokens go, by its number. This is `None` once the link is closed.
    sequences: Mutex<Option<HashMap<u64, TokenSender>>>,
    next_sequence: AtomicU64,
    last_heard: Mutex<Instant>,
    closed: CancellationToken,
}

impl Link {
    /// Registers a policy. The reply is the stream of commands, and the trainer is connected for
    /// as long as it reads that stream.
    pub async fn open(
        registry: &Arc<Registry>,
        registration: Registration,
        process: Option<String>,
    ) -> Result<Reply, ApiError> {
        let (commands, queue) = unbounded_channel();
        let run = registration.run.clone();
        let policy = registered_policy(registry, registration).await?;
        let link = Arc::new(Self {
            id: uuid::Uuid::new_v4().to_string(),
            run,
            process,
            commands,
            sequences: Mutex::new(Some(HashMap::new())),
            next_sequence: AtomicU64::new(0),
            last_heard: Mutex::new(Instant::now()),
            closed: CancellationToken::new(),
        });
        link.send(TrainerCommand::Registered {
            link: link.id.clone(),
        });

        // This is made first, so that dropping it undoes a registration that fails half way.
        let commands = Commands {
            registry: Arc::clone(registry),
            link: Arc::clone(&link),
            queue,
        };
        registry.connect(&link, policy).await?;
        Ok(commands.into_reply(None))
    }

    fn send(&self, command: TrainerCommand) {
        let _ = self.commands.send(command);
    }

    /// Passes the events of a trainer's report on to the calls that wait for them.
    pub fn receive(&self, events: Vec<SampleEvent>) {
        self.note_heard();
        let Some(sequences) = &*self.sequences.lock() else {
            return;
        };
        for event in events {
            // A sequence that was cancelled a moment ago may still get tokens.
            if let Some(tokens) = sequences.get(&event.sequence()) {
                let _ = tokens.send(event.into_sampled());
            }
        }
    }

    /// Ends the stream of commands, and breaks off every sequence.
    pub fn close(&self) {
        *self.sequences.lock() = None;
        self.closed.cancel();
    }

    /// The number of sequences that are being sampled.
    pub(super) fn active(&self) -> usize {
        self.sequences.lock().as_ref().map_or(0, HashMap::len)
    }

    /// The time since the trainer's last report.
    pub(super) fn silence(&self) -> Duration {
        self.last_heard().elapsed()
    }

    pub(super) fn last_heard(&self) -> Instant {
        *self.last_heard.lock()
    }

    pub(super) fn note_heard(&self) {
        *self.last_heard.lock() = Instant::now();
    }

    /// Whether `newcomer`, a link of the same run, may take this one's place.
    pub(super) fn gives_way_to(&self, newcomer: &Self) -> bool {
        let is_same_process = self.process.is_some() && self.process == newcomer.process;
        is_same_process || self.silence() > TAKEOVER_SILENCE
    }
}

/// The policy that a registration describes. It samples through whichever link its run has.
async fn registered_policy(
    registry: &Arc<Registry>,
    registration: Registration,
) -> Result<Policy, ApiError> {
    let tokenizer = ChatTokenizer::from_files(registration.tokenizer)
        .await
        .map_err(|error| ApiError::invalid(format!("`tokenizer`: {error:#}")))?;
    let sampler = TrainerSampler {
        registry: Arc::clone(registry),
        run: registration.run.clone(),
        context_length: registration.context_length,
        takes_grammars: registration.takes_grammars,
        grammars_are_replayed: registration.grammars_are_replayed,
        logprob_kind: registration.logprob_kind.unwrap_or(LogprobKind::Tempered),
    };
    Ok(Policy {
        max_prompt_length: registration.max_prompt_length,
        token_continuation: registration.token_continuation,
        keep_thinking: registration.keep_thinking,
        registrant: Some(Registrant {
            run: registration.run,
            sampling_params: registration.sampling_params,
        }),
        ..Policy::new(registration.model, Arc::new(tokenizer), Arc::new(sampler))
    })
}

/// The stream of commands that a trainer reads. Dropping it disconnects the trainer.
struct Commands {
    registry: Arc<Registry>,
    link: Arc<Link>,
    queue: UnboundedReceiver<TrainerCommand>,
}

impl EventSource for Commands {
    async fn next_events(&mut self) -> Result<Option<Bytes>, ApiError> {
        let queued = tokio::time::timeout(HEARTBEAT, self.queue.recv());
        let command = match self.link.closed.run_until_cancelled(queued).await {
            Some(Ok(Some(command))) => command,
            Some(_) => TrainerCommand::Heartbeat,
            None => return Ok(None),
        };
        let json = serde_json::to_string(&command).map_err(ApiError::internal)?;
        Ok(Some(format!("data: {json}\n\n").into()))
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        self.registry.disconnect(&self.link);
    }
}

/// A sequence that the trainer samples over one link. Dropping it tells the trainer to stop.
pub(super) struct RemoteSequence {
    link: Arc<Link>,
    number: u64,
    tokens: UnboundedReceiver<Result<SampledToken>>,
    is_finished: bool,
}

impl RemoteSequence {
    pub fn start(link: Arc<Link>, request: SampleRequest) -> Self {
        let number = link.next_sequence.fetch_add(1, Ordering::Relaxed);
        let (sender, tokens) = unbounded_channel();
        if let Some(sequences) = &mut *link.sequences.lock() {
            sequences.insert(number, sender);
        }
        link.send(TrainerCommand::Sample {
            sequence: number,
            request,
        });
        Self {
            link,
            number,
            tokens,
            is_finished: false,
        }
    }

    /// The next token, or `None` if the link has closed.
    pub async fn next(&mut self) -> Result<Option<SampledToken>> {
        let token = self.tokens.recv().await.transpose()?;
        if let Some(token) = &token {
            self.is_finished = token.finish.is_some();
        }
        Ok(token)
    }
}

impl Drop for RemoteSequence {
    fn drop(&mut self) {
        if let Some(sequences) = &mut *self.link.sequences.lock() {
            sequences.remove(&self.number);
        }
        if !self.is_finished {
            self.link.send(TrainerCommand::Cancel {
                sequence: self.number,
            });
        }
    }
}

//! The thread that owns every tensor. Plain vectors cross its channel.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rllm_gateway::SampleRequest;
use rllm_trainer_core::{Adam, Batch, Logprobs, Loss, TrainConfig, Weights};

use crate::placement::Placement;
use crate::sampling::{Receiver, SamplingEngine};
use crate::threads::Threads;
use crate::training::optimizer::{self, AdamW};
use crate::training::parameters::{ModelSource, Parameters};
use crate::{native, training};

/// Calls come in bursts. After a first one, we wait for a pause this long, so that they start in the same step.
const BURST_PAUSE: Duration = Duration::from_millis(3);
const LONGEST_BURST: Duration = Duration::from_millis(60);

pub(crate) type Job = Box<dyn FnOnce(&mut Engine) + Send>;

pub(crate) enum Command {
    Sample(SampleRequest, Receiver),
    Run(Job),
    /// Waits for the running sequences, so that each is sampled from one set of weights.
    RunWhenIdle(Job),
}

pub(crate) struct Engine {
    pub parameters: Parameters,
    optimizer: AdamW,
    sampling: SamplingEngine,
    token_budget: usize,
    threads: Threads,
}

impl Engine {
    pub fn open(source: ModelSource, config: &TrainConfig, checkpoint: Option<&Path>) -> Result<Self> {
        native::keep_freed_memory();
        let placement = Placement::choose(&config.local)?;
        let token_budget =
            config.local.micro_batch_tokens.unwrap_or(if placement.device.is_cuda() { 4096 } else { 256 });
        let sampling = SamplingEngine::new(&source, placement, &config.local, token_budget)?;
        let parameters = Parameters::open(source, placement, config, checkpoint)?;
        let mut optimizer = AdamW::new(&parameters.trained, placement)?;
        checkpoint.filter(|_| config.resume).map_or(Ok(()), |folder| optimizer.restore(folder, placement))?;
        Ok(Self { parameters, optimizer, sampling, token_budget, threads: Threads::new() })
    }

    /// Runs commands in order, and sampling steps between them, until the last sender is gone.
    pub fn serve(mut self, commands: &mpsc::Receiver<Command>) {
        let mut waiting = VecDeque::new();
        loop {
            if waiting.is_empty() && self.sampling.is_idle() {
                let Ok(command) = commands.recv() else { return };
                waiting.push_back(command);
                let started = Instant::now();
                while matches!(waiting.back(), Some(Command::Sample(..)))
                    && started.elapsed() < LONGEST_BURST
                    && let Ok(command) = commands.recv_timeout(BURST_PAUSE)
                {
                    waiting.push_back(command);
                }
            }
            waiting.extend(commands.try_iter());
            while let Some(command) =
                waiting.pop_front_if(|command| self.sampling.is_idle() || !matches!(command, Command::RunWhenIdle(_)))
            {
                match command {
                    Command::Sample(request, receiver) => self.sampling.add(request, receiver),
                    Command::Run(job) | Command::RunWhenIdle(job) => job(&mut self),
                }
            }
            self.threads.adapt();
            self.sampling.step();
        }
    }

    pub fn score(&mut self, batch: &Batch, weights: Weights, loss: Option<Loss>) -> Result<Logprobs> {
        let scored =
            training::run(&self.parameters.decoder(weights)?, batch, loss, self.token_budget, &mut self.threads);
        if scored.is_err() && loss.is_some() {
            // Half a batch's gradient must not reach a later step.
            optimizer::clear_gradients(&self.parameters.trained)?;
        }
        scored.map_err(|error| explain(error, "`local.micro_batch_tokens` or `local.kv_cache_gb`"))
    }

    pub fn optim_step(&mut self, adam: Adam) -> Result<f64> {
        self.optimizer.step(&self.parameters.trained, adam)
    }

    /// Returns the context length that samplers have.
    pub fn publish(&mut self, version: i64) -> Result<usize> {
        self.sampling.publish(version, || tch::no_grad(|| self.parameters.decoder(Weights::Current)?.freeze()))?;
        native::release_freed_memory();
        Ok(self.sampling.context_length)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        self.parameters.save(folder)?;
        self.optimizer.save(folder)
    }
}

/// Cuts libtorch's C++ backtrace off an error, and names the `settings` to lower if memory ran out.
pub(crate) fn explain(error: anyhow::Error, settings: &str) -> anyhow::Error {
    let message = format!("{error:#}");
    let first_line = message.lines().next().unwrap_or_default();
    if first_line.contains("out of memory") || first_line.contains("can't allocate memory") {
        return anyhow!("memory ran out; lower {settings}: {first_line}");
    }
    anyhow!("{first_line}")
}

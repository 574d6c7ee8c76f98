//! The model that on-policy distillation learns from. It only scores what the student has sampled.

mod server;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rllm_gateway::ChatTokenizer;
use rllm_gateway::internal::TokenizerFiles;

use self::server::Server;
use crate::backend::{Backend, BackendProvider, Batch, Logprobs, Row, Weights};
use crate::config::{BackendKind, TrainConfig};
use crate::saved_model::Resolved;

pub(crate) enum Teacher {
    Local(Box<dyn Backend>),
    Server(Server),
}

impl Teacher {
    /// Returns `None` if the run has no teacher. `student` has its model resolved.
    pub async fn open(
        student: &TrainConfig,
        tokenizer: &ChatTokenizer,
        provider: &dyn BackendProvider,
    ) -> Result<Option<Self>> {
        let Some(name) = &student.teacher.model else {
            return Ok(None);
        };
        let opening = async {
            let vocabulary = vocabulary_of(student).await?;
            if name.starts_with("http://") || name.starts_with("https://") {
                return Server::connect(name, tokenizer, &vocabulary)
                    .await
                    .map(Self::Server);
            }
            Self::load(name, student, &vocabulary, provider).await
        };
        let teacher = opening
            .await
            .with_context(|| format!("cannot use the teacher {name}"))?;
        Ok(Some(teacher))
    }

    async fn load(
        name: &str,
        student: &TrainConfig,
        students_tokens: &HashMap<String, u32>,
        provider: &dyn BackendProvider,
    ) -> Result<Self> {
        let mut config = TrainConfig::default();
        config.model.name = name.into();
        // The smallest adapter changes nothing. A checkpoint brings a rank of its own.
        config.model.lora_rank = Some(1);
        config.data = student.data.clone();
        if student.backend == BackendKind::Local {
            config.local = student.local.clone();
        }
        let config = Resolved::new(&config).await?.config;

        let own_tokens = vocabulary_of(&config).await?;
        let differing = students_tokens
            .iter()
            .filter(|(token, id)| own_tokens.get(*token) != Some(id));
        if let Some((token, id)) = differing.min_by_key(|(_, id)| **id) {
            bail!("it has another tokenizer than the model: their token {id}, {token:?}, differs");
        }
        provider.check(&config).await?;
        Ok(Self::Local(
            provider
                .open(&config, config.model.start.as_deref())
                .await?,
        ))
    }

    /// Scores the rows' targets at temperature 1, whatever they were sampled at.
    pub async fn score(&self, rows: Vec<Row>) -> Result<Logprobs> {
        let scored = match self {
            Self::Local(backend) => {
                backend
                    .forward(Arc::new(Batch::new(rows, 1.0)), Weights::Current)
                    .await
            }
            Self::Server(server) => server.score(&rows).await,
        };
        scored.context("the teacher cannot score the rollouts")
    }

    pub async fn close(&self) {
        if let Self::Local(backend) = self {
            backend.close().await;
        }
    }
}

async fn vocabulary_of(config: &TrainConfig) -> Result<HashMap<String, u32>> {
    let files =
        TokenizerFiles::load_adapted(&config.model.name, config.model.start.as_deref()).await?;
    tokio::task::spawn_blocking(move || files.token_ids()).await?
}

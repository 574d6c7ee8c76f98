//! Builds or finds each image once, and reads its settings.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use rllm_common::process::Program;
use serde::Deserialize;
use tokio::sync::{OnceCell, Semaphore};

const BUILDS_AT_ONCE: usize = 4;
const SHOWN_LOG_BYTES: usize = 2 << 10;

/// The program that runs containers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    /// `podman`.
    Podman,
    /// `docker`.
    Docker,
}

/// Where an image comes from.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum ImageSource {
    /// The engine has an image of this name, or pulls it.
    Named(String),
    /// It is built from this file, with the file's folder as the context.
    Dockerfile {
        /// The file.
        path: PathBuf,
        /// How long the build may take.
        timeout: Option<Duration>,
    },
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Image {
    pub id: String,
    pub config: ImageConfig,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ImageConfig {
    pub user: String,
    pub working_dir: String,
    pub entrypoint: Option<Vec<String>>,
}

/// A failure is kept too, so that a broken Dockerfile is not built for each rollout.
type Outcome = Result<Image, String>;

pub(crate) struct Images {
    known: Mutex<HashMap<ImageSource, Arc<OnceCell<Outcome>>>>,
    builds: Semaphore,
}

impl Images {
    pub fn new() -> Self {
        Self {
            known: Mutex::default(),
            builds: Semaphore::new(BUILDS_AT_ONCE),
        }
    }

    pub async fn get(&self, engine: Engine, source: &ImageSource) -> Result<Image> {
        let cell = Arc::clone(self.known.lock().entry(source.clone()).or_default());
        let prepare = async || {
            let _turn = self.builds.acquire().await;
            let image = engine.prepare(source).await;
            image.map_err(|error| format!("{error:#}"))
        };
        let outcome = cell.get_or_init(prepare).await;
        outcome.clone().map_err(|error| anyhow!(error))
    }
}

impl Engine {
    pub(crate) fn program(self) -> &'static str {
        match self {
            Self::Podman => "podman",
            Self::Docker => "docker",
        }
    }

    async fn prepare(self, source: &ImageSource) -> Result<Image> {
        match source {
            ImageSource::Named(name) => {
                if let Ok(image) = self.inspect(name).await {
                    return Ok(image);
                }
                tracing::info!("pulling the image {name}");
                let pulled = self.run(["pull", "--", name]).await;
                pulled.with_context(|| format!("there is no image {name}"))?;
                self.inspect(name).await
            }
            ImageSource::Dockerfile { path, timeout } => {
                let cannot = || format!("cannot build {}", path.display());
                let building =
                    tokio::time::timeout(timeout.unwrap_or(Duration::MAX), self.build(path));
                building
                    .await
                    .context("it took too long")
                    .flatten()
                    .with_context(cannot)
            }
        }
    }

    /// A Dockerfile always gets the same tag, so the engine keeps one image of it.
    async fn build(self, dockerfile: &Path) -> Result<Image> {
        tracing::info!("building {}", dockerfile.display());
        let path = std::path::absolute(dockerfile)?;
        let hash = xxhash_rust::xxh3::xxh3_64(path.as_os_str().as_encoded_bytes());
        let tag = format!("localhost/rllm-sandbox:{hash:016x}");
        let context = path.parent().unwrap_or(&path).to_string_lossy();
        let path = path.to_string_lossy();
        self.run([
            "build",
            "--force-rm",
            "--tag",
            &tag,
            "--file",
            &path,
            &context,
        ])
        .await?;
        self.inspect(&tag).await
    }

    async fn inspect(self, name: &str) -> Result<Image> {
        let printed = self.run(["image", "inspect", "--", name]).await?;
        let [image] = serde_json::from_str(&printed).context("cannot read the image's settings")?;
        Ok(image)
    }

    /// Runs the engine to its end, and returns its stdout.
    pub(crate) async fn run(
        self,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<String> {
        let stdout = tempfile::tempfile()?;
        let stderr = tempfile::tempfile()?;
        let mut command = Command::new(self.program());
        command
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?);
        let started = Program::start(command, None);
        let mut program = started.with_context(|| format!("cannot start `{}`", self.program()))?;
        let status = program.wait().await?;

        let stdout = text_of(stdout)?;
        let log = format!("{stdout}{}", text_of(stderr)?);
        let log_end = &log[log.ceil_char_boundary(log.len().saturating_sub(SHOWN_LOG_BYTES))..];
        ensure!(
            status.success(),
            "{} says: {}",
            self.program(),
            log_end.trim()
        );
        Ok(stdout)
    }
}

fn text_of(mut file: std::fs::File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

//! `task.toml`. A key that would change the task, and that we do not support, is refused by name.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use toml::{Table, Value};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Settings {
    pub agent: Phase,
    pub verifier: Phase,
    pub environment: Environment,
    #[serde(flatten)]
    others: Table,
}

/// The agent's or the verifier's part of a task.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Phase {
    pub timeout_sec: Option<Seconds>,
    pub user: Option<User>,
    pub env: BTreeMap<String, String>,
    network_mode: Option<String>,
    #[serde(flatten)]
    others: Table,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Environment {
    pub build_timeout_sec: Option<Seconds>,
    pub docker_image: Option<String>,
    pub workdir: Option<String>,
    pub env: BTreeMap<String, String>,
    pub cpus: Option<f64>,
    memory_mb: Option<u32>,
    storage_mb: Option<u32>,
    /// Older tasks give sizes such as `2G`.
    memory: Option<String>,
    storage: Option<String>,
    network_mode: Option<String>,
    allow_internet: Option<bool>,
    #[serde(flatten)]
    others: Table,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Seconds(pub Duration);

impl TryFrom<f64> for Seconds {
    type Error = std::time::TryFromFloatSecsError;

    fn try_from(seconds: f64) -> Result<Self, Self::Error> {
        Duration::try_from_secs_f64(seconds.clamp(f64::MIN, 1e9)).map(Self)
    }
}

impl Default for Seconds {
    /// Harbor's limit for a build and for the tests.
    fn default() -> Self {
        Self(Duration::from_secs(600))
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum User {
    Name(String),
    Id(u32),
}

impl std::fmt::Display for User {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Id(id) => id.fmt(formatter),
        }
    }
}

impl Settings {
    pub fn parse(text: &str) -> Result<Self> {
        let settings: Self = toml::from_str(text)?;
        refuse_others("", &settings.others)?;
        refuse_others("agent.", &settings.agent.others)?;
        refuse_others("verifier.", &settings.verifier.others)?;
        refuse_others("environment.", &settings.environment.others)?;
        ensure!(
            settings.agent.env.is_empty(),
            "`agent.env` is not supported"
        );

        let mode = settings.environment.network_mode();
        ensure!(
            ["public", "no-network"].contains(&mode),
            "`environment.network_mode = {mode:?}` is not supported"
        );
        for (name, phase) in [("agent", &settings.agent), ("verifier", &settings.verifier)] {
            ensure!(
                phase.network_mode.as_deref().is_none_or(|own| own == mode),
                "`{name}.network_mode` is not supported, unless it is the environment's"
            );
        }
        Ok(settings)
    }

    pub fn wants_network(&self) -> bool {
        self.environment.network_mode() == "public"
    }
}

/// Refuses the keys that we do not read, unless they cannot change what happens.
fn refuse_others(section: &str, others: &Table) -> Result<()> {
    for (name, value) in others {
        let key = format!("{section}{name}");
        let is_harmless = match (key.as_str(), value) {
            (
                "version" | "schema_version" | "task" | "metadata" | "source" | "solution"
                | "artifacts",
                _,
            ) => true,
            ("environment.gpus", Value::Integer(count)) => *count == 0,
            ("environment.os", Value::String(os)) => os == "linux",
            ("verifier.environment_mode", Value::String(mode)) => mode == "shared",
            (_, Value::Array(items)) => items.is_empty(),
            _ => false,
        };
        ensure!(is_harmless, "`{key}` is not supported");
    }
    Ok(())
}

impl Environment {
    fn network_mode(&self) -> &str {
        match (&self.network_mode, self.allow_internet) {
            (Some(mode), _) => mode,
            (None, Some(false)) => "no-network",
            (None, _) => "public",
        }
    }

    pub fn memory_mib(&self) -> Result<Option<u64>> {
        mebibytes(self.memory_mb, self.memory.as_deref()).context("`environment.memory`")
    }

    pub fn storage_mib(&self) -> Result<Option<u64>> {
        mebibytes(self.storage_mb, self.storage.as_deref()).context("`environment.storage`")
    }
}

fn mebibytes(number: Option<u32>, text: Option<&str>) -> Result<Option<u64>> {
    let (None, Some(text)) = (number, text) else {
        return Ok(number.map(u64::from));
    };
    for (unit, factor) in [('G', 1024.0), ('M', 1.0), ('K', 1.0 / 1024.0)] {
        if let Some(Ok(amount)) = text
            .trim()
            .to_uppercase()
            .strip_suffix(unit)
            .map(str::parse::<f64>)
        {
            return Ok(Some(u64::from((amount * factor) as u32)));
        }
    }
    bail!("{text:?} is no size, such as 2G or 512M")
}

/// Fills in values of the form `${NAME}` or `${NAME:-DEFAULT}`. A task is not trusted with this
/// machine's variables, so they come only from those that the run has `named`.
pub(super) fn fill(
    variables: &BTreeMap<String, String>,
    named: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>> {
    let mut filled = variables.clone();
    for value in filled.values_mut() {
        let Some(inner) = value
            .strip_prefix("${")
            .and_then(|rest| rest.strip_suffix('}'))
        else {
            continue;
        };
        let (name, default) = match inner.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (inner, None),
        };
        let found = named.get(name).map(String::as_str).or(default);
        let found = found.with_context(|| {
            format!("it needs the variable {name}; add that to `sandbox.variables`")
        })?;
        *value = found.into();
    }
    Ok(filled)
}

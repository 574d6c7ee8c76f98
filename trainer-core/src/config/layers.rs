//! Builds the settings from layers, of which later ones win, and writes them out again.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use rllm_common::settings;
use serde::Serialize;
use serde_json::{Map, Value};

use super::{TrainConfig, interpolate, rllm_keys};

/// Keys whose values are text even where they look like numbers or YAML.
const TEXT_KEYS: [&str; 19] = [
    "group_evaluator",
    "judge.model",
    "judge.base_url",
    "judge.rubric",
    "agent",
    "evaluator",
    "gateway",
    "project",
    "experiment",
    "output",
    "model.name",
    "data.train",
    "data.val",
    "local.device",
    "inference.weights_dir",
    "inference.server_weights_dir",
    "remote.base_url",
    "remote.model",
    "remote.sdk_version",
];

/// Keys that take a list, or a command line, in which a colon or a `#` is no YAML.
const LINE_KEYS: [&str; 3] = ["inference.program", "inference.args", "python.program"];

/// Keys that take text, or a list of texts.
const SOURCE_KEYS: [&str; 2] = ["data.train", "data.val"];

/// Tells whether `text` is the key's value as it stands, and is not to be read as YAML.
fn is_plain_text(key: &str, text: &str) -> bool {
    if SOURCE_KEYS.contains(&key) && text.starts_with('[') && text.ends_with(']') {
        return false;
    }
    TEXT_KEYS.contains(&key) || (LINE_KEYS.contains(&key) && !text.starts_with('['))
}

/// Values by dotted key. Lists and free-form maps are single values.
pub(super) type Flat = BTreeMap<String, Value>;

/// Collects settings. The first error is kept for [`ConfigBuilder::build`].
///
/// ```
/// # use rllm_trainer_core::TrainConfig;
/// let config = TrainConfig::builder()
///     .set("model.name", "Qwen/Qwen3-8B")
///     .set("training.lr", 1e-4)
///     .build()?;
/// assert_eq!(config.training.lr, 1e-4);
/// # anyhow::Ok(())
/// ```
pub struct ConfigBuilder(Result<Flat>);

impl Default for ConfigBuilder {
    fn default() -> Self {
        Self(flatten(&TrainConfig::default()))
    }
}

impl ConfigBuilder {
    /// Applies `change`, unless an earlier layer has failed.
    fn layer(mut self, change: impl FnOnce(&mut Flat) -> Result<()>) -> Self {
        if let Ok(values) = &mut self.0
            && let Err(error) = change(values)
        {
            self.0 = Err(error);
        }
        self
    }

    /// Adds a YAML file, whose values may hold `${a.b}` and `${oc.env:NAME,default}`.
    pub fn file(self, path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        self.layer(|values| {
            for (key, value) in settings::read_yaml(path)? {
                assign(values, &key, value).with_context(|| path.display().to_string())?;
            }
            Ok(())
        })
    }

    /// Sets a dotted key. Text is taken as it is.
    pub fn set(self, key: &str, value: impl Serialize) -> Self {
        self.layer(|values| {
            let value = interpolate::escape(serde_json::to_value(value)?);
            assign(values, key, value)
        })
    }

    /// Applies `dotted.key=value`, whose value is read as in a file.
    pub fn assignment(self, assignment: &str) -> Self {
        self.layer(|values| {
            let (key, text) = assignment
                .split_once('=')
                .with_context(|| format!("`{assignment}` is not key=value"))?;
            let value = if ["", "null", "~"].contains(&text) {
                Value::Null
            } else if is_plain_text(key, text) || text.starts_with("${") {
                text.into()
            } else {
                settings::parse_yaml(text).with_context(|| format!("`{key}`"))?
            };
            assign(values, key, value)
        })
    }

    /// Resolves interpolations and checks every value.
    pub fn build(self) -> Result<TrainConfig> {
        let (values, secrets) = interpolate::resolve(&self.0?)?;
        let defaults = flatten(&TrainConfig::default())?;
        let mut nested = Value::Object(Map::new());
        for (key, value) in values {
            let mut slot = &mut nested;
            for name in key.split('.') {
                slot = &mut slot[name];
            }
            *slot = whole_if_exact(coerce(&key, value, &defaults));
        }

        let config = TrainConfig {
            secrets,
            ..settings::typed(nested)?
        };
        config.validate()?;
        Ok(config)
    }
}

/// Turns a value into text if its key takes text, and reads text as YAML if it does not.
fn coerce(key: &str, value: Value, defaults: &Flat) -> Value {
    match value {
        Value::Number(_) | Value::Bool(_) if TEXT_KEYS.contains(&key) => value.to_string().into(),
        // Variables are always text, and so is a quoted number.
        Value::String(text) if !is_plain_text(key, &text) && !defaults[key].is_string() => {
            settings::parse_yaml(&text).unwrap_or(Value::String(text))
        }
        other => other,
    }
}

/// Lets `1e3` and `8.0` be counts.
fn whole_if_exact(value: Value) -> Value {
    match value.as_f64() {
        Some(number) if value.is_f64() && number.fract() == 0.0 && number.abs() < 1e15 => {
            (number as i64).into()
        }
        _ => value,
    }
}

fn flatten(config: &TrainConfig) -> Result<Flat> {
    let Value::Object(top) = serde_json::to_value(config)? else {
        bail!("the settings are not a map")
    };
    let mut values = Flat::new();
    for (name, value) in top {
        if let Value::Object(section) = value {
            for (key, value) in section {
                values.insert(format!("{name}.{key}"), value);
            }
        } else {
            values.insert(name, value);
        }
    }
    Ok(values)
}

/// Drops the prefix `rllm.`, under which rLLM keeps three of our sections.
pub(super) fn canonical(key: &str) -> &str {
    match key.strip_prefix("rllm.") {
        Some(rest)
            if ["algorithm", "workflow", "data"]
                .iter()
                .any(|name| rest.starts_with(name)) =>
        {
            rest
        }
        _ => key,
    }
}

/// Sets `key`, which may name a setting, a whole section, or an entry of a free-form map.
fn assign(values: &mut Flat, key: &str, value: Value) -> Result<()> {
    let given_key = key;
    let key = canonical(key);
    if !values.contains_key(key)
        && !value.is_object()
        && let Some(settings) = rllm_keys::translate(given_key, &value)?
    {
        return settings
            .into_iter()
            .try_for_each(|(key, value)| assign(values, key, value));
    }
    if let Some(known) = values.get_mut(key) {
        match (known, value) {
            (Value::Object(map), Value::Object(entries)) => map.extend(entries),
            (known, value) => *known = value,
        }
        return Ok(());
    }

    let is_section = is_section(values, key);
    match value {
        Value::Object(entries) if is_section || !entries.is_empty() => {
            for (name, value) in entries {
                assign(values, &format!("{key}.{name}"), value)?;
            }
            Ok(())
        }
        Value::Null if is_section => Ok(()),
        _ if is_section => Err(value_for_section(key)),
        value => insert_into_map(values, key, value),
    }
}

fn is_section(values: &Flat, key: &str) -> bool {
    let mut split_keys = values.keys().filter_map(|known| known.split_once('.'));
    key == "rllm" || split_keys.any(|(section, _)| section == key)
}

/// Makes the error for a section that was given a single value.
fn value_for_section(key: &str) -> anyhow::Error {
    match key {
        "model" => anyhow!("`model` is a section; its name goes in `model.name`"),
        "inference" => anyhow!("`inference` is a section; its servers go in `inference.servers`"),
        _ => anyhow!("`{key}` is a section, which holds keys and not a value"),
    }
}

/// Sets an entry of a free-form map, such as `algorithm.estimators.judge`.
fn insert_into_map(values: &mut Flat, key: &str, value: Value) -> Result<()> {
    if let Some((parent, name)) = key.rsplit_once('.')
        && let Some(Value::Object(map)) = values.get_mut(parent)
    {
        map.insert(name.into(), value);
        return Ok(());
    }
    let known = values.keys().map(String::as_str);
    Err(settings::unknown_key(key, known))
}

impl TrainConfig {
    /// Returns the settings as they may leave this machine.
    pub(crate) fn without_secrets(&self) -> Value {
        let mut config = self.clone();
        // These may hold a secret that came from no variable.
        config.sandbox.variables.clear();
        self.secrets.hide(serde_json::json!(config))
    }

    /// Writes YAML that reads back as these settings, with a reference in place of each secret.
    pub(crate) fn to_yaml(&self) -> Result<String> {
        let config = Self {
            resume: false,
            ..self.clone()
        };
        let saved = interpolate::escape(serde_json::to_value(config)?);
        Ok(serde_saphyr::to_string(&self.secrets.hide(saved))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Estimator;

    fn from_yaml(text: impl AsRef<[u8]>) -> ConfigBuilder {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        TrainConfig::builder().file(&file)
    }

    fn error_of(builder: ConfigBuilder) -> String {
        format!("{:#}", builder.build().unwrap_err())
    }

    #[test]
    fn later_layers_win_and_interpolations_see_them() {
        let yaml = "\u{feff}experiment: lr-${training.lr}\r\n\
                    training:\r\n  lr: 1e-3\r\n  seed: ${oc.env:NO_SUCH_VAR,7}\r\n\
                    rllm:\r\n  algorithm:\r\n    group_size: ${data.train_batch_size}\r\n";
        let builder = from_yaml(yaml)
            .set("training.lr", 0.5)
            .assignment("training.lr=0.25");
        let config = builder
            .assignment("algorithm.estimators.judge=rloo")
            .assignment("project=007")
            .build()
            .unwrap();
        assert_eq!(
            (config.experiment.as_deref(), config.project.as_str()),
            (Some("lr-0.25"), "007")
        );
        assert_eq!((config.training.seed, config.algorithm.group_size), (7, 32));
        assert_eq!(config.algorithm.estimators["judge"], Estimator::Rloo);
    }

    #[test]
    fn mistakes_are_named() {
        let assigned = |text| error_of(TrainConfig::builder().assignment(text));
        assert!(assigned("training.total_step=3").contains("nearest is `training.total_steps`"));
        assert!(assigned("lr=3").contains("nearest is `training.lr`"));
        assert!(assigned("training.lr=fast").contains("`training.lr`"));
        assert!(assigned("training.lr=-1").contains("`training.lr`"));
        assert!(assigned("training.lr=${training.lr}").contains("itself"));
        assert!(assigned("algorithm.name=ppo").contains("grpo"));
        assert!(error_of(from_yaml("trainng:\n  lr: 1\n")).contains("nearest is `training.lr`"));
        assert!(error_of(from_yaml("project: a\nproject: b\n")).contains("line 2"));
    }

    #[test]
    fn saved_settings_read_back_the_same() {
        let config =
            TrainConfig::builder().set("agent", r#"sh -c 'curl "${OPENAI_BASE_URL}" \${x}'"#);
        let config = config
            .set("experiment", "007")
            .set("model.lora_rank", ())
            .build()
            .unwrap();
        assert!(
            config
                .agent
                .as_ref()
                .unwrap()
                .contains(r#""${OPENAI_BASE_URL}" \${x}"#)
        );
        assert_eq!(
            from_yaml(config.to_yaml().unwrap()).build().unwrap(),
            config
        );
    }
}

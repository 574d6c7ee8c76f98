//! Logs to an MLflow server through its REST API.

use std::env::var;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::{Ending, Line, RunInfo, Tracker};

const TIMEOUT: Duration = Duration::from_secs(20);
/// The tag by which a resumed run finds its own.
const RUN_TAG: &str = "rllm_run_id";
/// These are the server's limits.
const ENTRIES_AT_ONCE: usize = 100;
const LONGEST_NAME: usize = 250;
const LONGEST_SETTING: usize = 6000;

pub(super) struct Mlflow {
    run: RunInfo,
    client: reqwest::Client,
    /// The server's id for the run, once it is found or made.
    run_id: Option<String>,
}

pub(super) fn server_url() -> Result<String> {
    let url = var("MLFLOW_TRACKING_URI").unwrap_or_default();
    ensure!(
        url.starts_with("http://") || url.starts_with("https://"),
        "`logger: [mlflow]` needs a server's URL in MLFLOW_TRACKING_URI"
    );
    Ok(url.trim_end_matches('/').into())
}

impl Mlflow {
    pub fn new(run: RunInfo) -> Self {
        Self {
            run,
            client: reqwest::Client::new(),
            run_id: None,
        }
    }

    async fn run_id(&mut self) -> Result<String> {
        if let Some(id) = &self.run_id {
            return Ok(id.clone());
        }
        let experiment = self.experiment_id().await?;
        let filter = format!("tags.{RUN_TAG} = '{}'", self.run.id);
        let found = self
            .post(
                "runs/search",
                json!({"experiment_ids": [experiment], "filter": filter}),
            )
            .await?;
        let id = match found["runs"][0]["info"]["run_id"].as_str() {
            Some(id) => {
                self.post("runs/update", json!({"run_id": id, "status": "RUNNING"}))
                    .await?;
                id.into()
            }
            None => self.create_run(&experiment).await?,
        };
        self.log_settings(&id, &found["runs"][0]["data"]["params"])
            .await?;
        Ok(self.run_id.insert(id).clone())
    }

    /// Sends the settings that the server lacks. It refuses a new value for one that it has.
    async fn log_settings(&self, run_id: &str, logged: &Value) -> Result<()> {
        let logged = logged.as_array().map(Vec::as_slice).unwrap_or_default();
        let mut settings = Vec::new();
        flatten("", &self.run.settings, &mut settings);
        settings.retain(|setting| logged.iter().all(|it| it["key"] != setting["key"]));
        for some in settings.chunks(ENTRIES_AT_ONCE) {
            self.post("runs/log-batch", json!({"run_id": run_id, "params": some}))
                .await?;
        }
        Ok(())
    }

    async fn experiment_id(&self) -> Result<String> {
        let name = &self.run.project;
        let request = self.client.get(route("experiments/get-by-name")?);
        let response = authorize(request.query(&[("experiment_name", name)]))
            .send()
            .await?;
        let id = match response.status() {
            StatusCode::NOT_FOUND => self
                .post("experiments/create", json!({"name": name}))
                .await?["experiment_id"]
                .take(),
            _ => read(response).await?["experiment"]["experiment_id"].take(),
        };
        Ok(id.as_str().context("its reply has no experiment")?.into())
    }

    async fn create_run(&self, experiment: &str) -> Result<String> {
        let run = json!({
            "experiment_id": experiment,
            "run_name": self.run.name,
            "start_time": milliseconds(rllm_common::clock::unix_now()),
            "tags": [{"key": RUN_TAG, "value": self.run.id}],
        });
        let created = self.post("runs/create", run).await?;
        let id = created["run"]["info"]["run_id"]
            .as_str()
            .context("its reply has no run")?;
        Ok(id.into())
    }

    async fn post(&self, path: &str, body: Value) -> Result<Value> {
        read(
            authorize(self.client.post(route(path)?).json(&body))
                .send()
                .await?,
        )
        .await
    }
}

#[async_trait]
impl Tracker for Mlflow {
    async fn send(&mut self, line: &Line) -> Result<()> {
        let run_id = self.run_id().await?;
        let timestamp = milliseconds(
            line.get("timestamp")
                .and_then(Value::as_f64)
                .unwrap_or_default(),
        );
        let mut metrics = Vec::new();
        for (name, value) in line {
            if value.is_number() && name != "step" && name != "timestamp" {
                metrics.push(json!({"key": allowed(name), "value": value, "step": line.get("step"), "timestamp": timestamp}));
            }
        }
        for some in metrics.chunks(ENTRIES_AT_ONCE) {
            self.post("runs/log-batch", json!({"run_id": run_id, "metrics": some}))
                .await?;
        }
        Ok(())
    }

    async fn end(&mut self, ending: Ending) -> Result<()> {
        let status = match ending {
            Ending::Finished => "FINISHED",
            Ending::Interrupted => "KILLED",
            Ending::Failed => "FAILED",
        };
        let now = milliseconds(rllm_common::clock::unix_now());
        let update = json!({"run_id": self.run_id().await?, "status": status, "end_time": now});
        self.post("runs/update", update).await.map(drop)
    }
}

fn route(path: &str) -> Result<String> {
    Ok(format!("{}/api/2.0/mlflow/{path}", server_url()?))
}

/// Takes credentials from the variables that MLflow's own client reads.
fn authorize(request: reqwest::RequestBuilder) -> reqwest::RequestBuilder {
    let request = request.timeout(TIMEOUT);
    match (
        var("MLFLOW_TRACKING_USERNAME"),
        var("MLFLOW_TRACKING_TOKEN"),
    ) {
        (Ok(user), _) => request.basic_auth(user, var("MLFLOW_TRACKING_PASSWORD").ok()),
        (_, Ok(token)) => request.bearer_auth(token),
        _ => request,
    }
}

async fn read(response: reqwest::Response) -> Result<Value> {
    let status = response.status();
    let text = response.text().await?;
    ensure!(status.is_success(), "it answers {status}: {text:.300}");
    Ok(serde_json::from_str(&text)?)
}

fn milliseconds(seconds: f64) -> i64 {
    (seconds * 1000.0) as i64
}

fn flatten(path: &str, value: &Value, settings: &mut Vec<Value>) {
    if let Value::Object(fields) = value {
        for (name, inner) in fields {
            flatten(
                format!("{path}.{name}").trim_start_matches('.'),
                inner,
                settings,
            );
        }
        return;
    }
    let text = value
        .as_str()
        .map_or_else(|| value.to_string(), String::from);
    settings.push(json!({"key": allowed(path), "value": format!("{text:.LONGEST_SETTING$}")}));
}

/// MLflow takes few characters in a name, and only a name that is a plain relative path.
fn allowed(name: &str) -> String {
    let name = name.replace('@', "_at_");
    let name = name.replace(
        |letter: char| !letter.is_alphanumeric() && !"_-. /".contains(letter),
        "_",
    );
    let name = format!("{name:.LONGEST_NAME$}");
    let parts = name.split('/').map(|part| {
        if part.trim_matches('.').is_empty() {
            "_"
        } else {
            part
        }
    });
    parts.collect::<Vec<_>>().join("/")
}

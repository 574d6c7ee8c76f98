//! Writes how a command ended as JSON, for a program that has started it.

use std::path::Path;

use anyhow::{Context, Result};
use rllm_trainer_core::{Report, Severity, Summary};
use serde_json::{Value, json};

/// What a command that ran to its end has to tell.
pub(crate) struct Outcome {
    pub status: u8,
    pub result: Value,
}

/// Returns the exit status, after writing the result or the error to `path`, if there is one.
pub(crate) fn write(path: Option<&Path>, outcome: Result<Outcome>) -> Result<u8> {
    let Some(path) = path else {
        return Ok(outcome?.status);
    };
    let text = match &outcome {
        Ok(outcome) => outcome.result.to_string(),
        Err(error) => json!({"error": format!("{error:#}")}).to_string(),
    };
    let written = std::fs::write(path, text);
    let status = outcome?.status;
    written.with_context(|| format!("cannot write {}", path.display()))?;
    Ok(status)
}

pub(crate) fn of_summary(summary: &Summary) -> Value {
    let absolute = |path: &Path| {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        path.to_string_lossy().into_owned()
    };
    json!({
        "output": absolute(&summary.output),
        "step": summary.step,
        "checkpoint": summary.checkpoint.as_deref().map(absolute),
        "interrupted": summary.interrupted,
        "nothing_learned": summary.nothing_learned,
    })
}

pub(crate) fn of_report(report: &Report) -> Value {
    let mut findings = Vec::new();
    for finding in &report.findings {
        let severity = match finding.severity {
            Severity::Fine => "ok",
            Severity::Warning => "warning",
            _ => "failure",
        };
        findings.push(json!({"topic": finding.topic, "severity": severity, "text": finding.text, "fix": finding.fix}));
    }
    json!({"can_learn": report.can_learn(), "findings": findings})
}

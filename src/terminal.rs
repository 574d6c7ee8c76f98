//! What the command prints: a progress bar and log lines on stderr, a line a step and a summary on
//! stdout.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use rllm_trainer_core::internal::RemoteCheckpoint;
use rllm_trainer_core::{
    Episode, Metrics, Phase, Progress, Report, Severity, Summary, TrainConfig, Validation,
};
use serde_json::Value;
use tracing_subscriber::EnvFilter;

/// A failed call is reported with its rollout, so the gateway need not report it too.
const LOG_FILTER: &str = "error,rllm=info,rllm_gateway::call=off,hf_hub=off";

/// The metrics that count rollouts by what went wrong, and how a line words each.
const OUTCOMES: [(&str, &str); 5] = [
    ("agent_errors", "ended in an agent error"),
    ("failed", "failed"),
    ("timed_out", "timed out"),
    ("overflowed", "overflowed the context"),
    ("retried", "retried"),
];

pub(crate) struct Terminal {
    /// The bar draws nothing if stderr is not a terminal.
    bar: ProgressBar,
}

impl Terminal {
    /// Makes the progress bar and takes over logging, so that log lines do not tear the bar.
    pub fn start() -> Arc<Self> {
        let style = ProgressStyle::with_template(
            "{spinner} {bar:24} step {pos}/{len}  {elapsed}  {wide_msg}",
        );
        let bar = ProgressBar::no_length()
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let terminal = Arc::new(Self { bar });
        let filter =
            EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(LOG_FILTER));
        tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(Arc::clone(&terminal))
            .without_time()
            .with_target(false)
            .with_ansi(false)
            .init();
        terminal
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
    }

    /// Prints a line on stdout. Errors are ignored, since a closed pipe must not end a run.
    pub fn print(&self, line: &str) {
        let _ = self.bar.suspend(|| writeln!(std::io::stdout(), "{line}"));
    }

    pub fn summarize_check(&self, report: &Report) {
        self.finish();
        for finding in &report.findings {
            let mark = match finding.severity {
                Severity::Fine => "ok",
                Severity::Warning => "warn",
                _ => "FAIL",
            };
            let text = printable(&finding.text).replace('\n', &format!("\n{:17}", ""));
            self.print(&format!("{mark:5} {:10} {text}", finding.topic));
            if let Some(fix) = &finding.fix {
                self.print(&format!("{:17}fix: {fix}", ""));
            }
        }
        if report.can_learn() {
            self.print("\nTraining can learn.");
        } else {
            self.print("\nTraining could not learn.");
        }
    }

    pub fn summarize_evaluation(&self, summary: &Summary) {
        self.finish();
        let Some(Validation { metrics, .. }) = &summary.last_validation else {
            return;
        };
        let accuracy = figure(metrics, "val/accuracy", 3);
        let low = figure(metrics, "val/accuracy_low", 3);
        let high = figure(metrics, "val/accuracy_high", 3);
        let reward = figure(metrics, "val/reward_mean", 3);
        let mut headline = vec![format!(
            "accuracy {accuracy} (95% interval {low} to {high})  mean reward {reward}"
        )];
        headline.extend(outcomes(metrics, "val"));
        self.print(&headline.join("  "));

        let mut pass_rates = Vec::new();
        for (name, value) in metrics.iter() {
            if let Some(k) = name.strip_prefix("val/pass@") {
                pass_rates.push(format!("pass@{k} {value:.3}"));
            }
        }
        self.print(&pass_rates.join("  "));

        if metrics.get("val/failed") > Some(0.0) {
            self.print("Failed episodes count as wrong, and are not in the mean reward.");
        }
        let episodes = figure(metrics, "val/episodes", 0);
        let failed = figure(metrics, "val/failed", 0);
        let folder = summary.output.join("episodes");
        self.print(&format!(
            "{episodes} episodes, {failed} failed, saved in {}",
            folder.display()
        ));
    }

    pub fn summarize_training(&self, summary: &Summary, config: &TrainConfig) {
        self.finish();
        match (&summary.first_validation, &summary.last_validation) {
            (_, Some(after)) if after.metrics.get("val/accuracy").is_none() => {}
            (Some(before), Some(after)) => self.compare_validations(before, after),
            (None, Some(after)) => {
                self.print(&format!("\nValidation accuracy: {}", accuracy(after)))
            }
            (_, None) => {}
        }

        let output = summary.output.display();
        if let Some(checkpoint) = &summary.checkpoint {
            let weights = match config.model.lora_rank {
                Some(_) => "adapter",
                None => "model",
            };
            // A run that starts from a remote checkpoint is remote, whatever `backend` says.
            let is_remote = checkpoint.join(RemoteCheckpoint::FILE).exists();
            let place = if is_remote {
                "on the server, and named in"
            } else {
                "in"
            };
            self.print(&format!(
                "\nThe {weights} is {place} {}",
                checkpoint.display()
            ));
            self.print(&format!("To look at the run: rllm-train view {output}"));
        }
        if summary.interrupted && summary.step > 0 {
            self.print(&format!(
                "Stopped after step {}. To go on: rllm-train --resume --output {output}",
                summary.step
            ));
        }
        if let Some(verdict) = &summary.nothing_learned {
            self.print(&format!("\n{}", printable(verdict)));
        }
    }

    fn compare_validations(&self, before: &Validation, after: &Validation) {
        self.print(&format!(
            "\nValidation accuracy: {} before, {} after",
            accuracy(before),
            accuracy(after)
        ));
        for (before, after) in before.examples.iter().zip(&after.examples) {
            let question = before.task.text();
            let last_line = question.lines().next_back().unwrap_or_default();
            self.print(&format!("\n  {}", excerpt(last_line)));
            self.print(&format!("    before  {}", marked_answer(before)));
            self.print(&format!("    after   {}", marked_answer(after)));
        }
    }
}

impl Progress for Terminal {
    fn steps(&self, done: usize, total: usize) {
        // A run without a last step has `usize::MAX` for its total.
        let length = if total == usize::MAX { done + 1 } else { total };
        self.bar.set_length(length as u64);
        self.bar.set_position(done as u64);
    }

    fn phase(&self, phase: Phase, done: usize, total: usize) {
        if phase == Phase::Loading {
            self.bar.enable_steady_tick(Duration::from_millis(250));
        }
        self.bar.set_message(match phase {
            Phase::Loading => "loading the model".into(),
            Phase::Rollouts => format!("rollouts {done}/{total}"),
            Phase::Validation => format!("validation {done}/{total}"),
            _ => "updating".into(),
        });
    }

    fn logged(&self, metrics: &Metrics) {
        let mut parts = vec![format!("step {:>3}", figure(metrics, "step", 0))];
        if let Some(seconds) = metrics.get("time/step_s") {
            parts.extend(figures_of_step(metrics));
            parts.push(format!("{seconds:.1} s"));
        }
        parts.extend(outcomes(metrics, "episodes"));
        let skipped = metrics.get("episodes/skipped").unwrap_or(0.0);
        if skipped > 0.0 {
            parts.push(format!("{skipped} skipped"));
        }
        if let Some(accuracy) = metrics.get("val/accuracy") {
            parts.push(format!("validation accuracy {accuracy:.3}"));
            parts.extend(outcomes(metrics, "val"));
        }
        for (name, words) in [("val/loss", "loss"), ("val/teacher_kl", "KL to teacher")] {
            parts.extend(
                metrics
                    .get(name)
                    .map(|it| format!("validation {words} {it:.3}")),
            );
        }
        self.print(&parts.join("  "));
    }
}

impl Write for &Terminal {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        let _ = self.bar.suspend(|| std::io::stderr().write_all(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn figures_of_step(metrics: &Metrics) -> Vec<String> {
    // Only a supervised step has no episodes.
    if metrics.get("episodes/total").is_none() {
        return vec![format!("loss {}", figure(metrics, "loss", 3))];
    }
    let mut parts = Vec::new();
    if metrics.get("accuracy").is_some() {
        parts.push(format!("reward {}", figure(metrics, "reward/mean", 3)));
    }
    parts.extend(
        metrics
            .get("teacher_kl")
            .map(|it| format!("KL to teacher {it:.3}")),
    );
    parts.push(format!(
        "length {:>5}",
        figure(metrics, "response_length/mean", 1)
    ));
    match metrics.get("logprob_gap/mean_abs") {
        Some(gap) => parts.push(format!("gap {gap:.0e}")),
        None => parts.push("gap -".into()),
    }
    parts
}

/// Formats a metric, or gives `-` if there is none.
fn figure(metrics: &Metrics, name: &str, decimals: usize) -> String {
    metrics
        .get(name)
        .map_or("-".into(), |value| format!("{value:.decimals$}"))
}

/// Names the rollouts under `prefix` that did not simply run to their end, such as `2 timed out`.
fn outcomes(metrics: &Metrics, prefix: &str) -> Vec<String> {
    let mut named = Vec::new();
    for (name, words) in OUTCOMES {
        let count = metrics.get(&format!("{prefix}/{name}")).unwrap_or(0.0);
        if count > 0.0 {
            named.push(format!("{count} {words}"));
        }
    }
    named
}

fn accuracy(validation: &Validation) -> String {
    let accuracy = figure(&validation.metrics, "val/accuracy", 3);
    let outcomes = outcomes(&validation.metrics, "val");
    if outcomes.is_empty() {
        return accuracy;
    }
    format!("{accuracy} ({})", outcomes.join(", "))
}

fn marked_answer(episode: &Episode) -> String {
    let mark = if episode.is_correct { "right" } else { "wrong" };
    let answer = match episode.answer() {
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
        None => String::new(),
    };
    format!("{mark}  {}", excerpt(&answer))
}

/// Shortens text to one line of at most 90 characters.
fn excerpt(text: &str) -> String {
    let line = printable(&text.split_whitespace().collect::<Vec<_>>().join(" "));
    if line.chars().count() > 90 {
        format!("{line:.87}...")
    } else {
        line
    }
}

/// Replaces control characters, so that text from a model or an agent cannot steer the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(
        |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'),
        "\u{fffd}",
    )
}

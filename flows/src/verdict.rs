//! Reads what an outside evaluator said.

use anyhow::{Context, Result, anyhow, bail, ensure};
use rllm_trainer_core::EvalOutput;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::size::{self, Place};

const PRINTED_BYTES: usize = 16 << 10;

/// Parses a verdict: a number, a boolean, or an object with a `reward`.
pub(crate) fn parse(text: &str) -> Result<EvalOutput> {
    let text = text.trim_start_matches('\u{feff}').trim();
    parse_trimmed(text).with_context(|| {
        let start: String = text.chars().take(200).collect();
        format!("cannot read its verdict {start:?}")
    })
}

/// Parses a JSON list of verdicts.
pub(crate) fn parse_list(text: &str) -> Result<Vec<EvalOutput>> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let verdicts: Vec<&RawValue> = serde_json::from_str(text).map_err(|_| {
        anyhow!("it should give a JSON list with a score for each episode, not {text:.200}")
    })?;
    verdicts
        .iter()
        .map(|verdict| parse(verdict.get()))
        .collect()
}

/// Saves the end of what an evaluator printed with its episode.
pub(crate) fn keep_printed(output: &mut EvalOutput, printed: &str) {
    let printed = printed.trim();
    let start = printed.ceil_char_boundary(printed.len().saturating_sub(PRINTED_BYTES));
    if !printed.is_empty() {
        output
            .metadata
            .insert("evaluator_output".into(), printed[start..].into());
    }
}

fn parse_trimmed(text: &str) -> Result<EvalOutput> {
    if let Ok(reward) = text.parse::<f64>() {
        ensure!(reward.is_finite(), "it is not a finite number");
        return Ok(reward.into());
    }
    // Python prints `True`.
    if let Ok(is_correct) = text.to_lowercase().parse::<bool>() {
        return Ok(is_correct.into());
    }

    const EXPECTED: &str = "it should be a number, a boolean, or a JSON object with a `reward`";
    ensure!(text.starts_with('{'), EXPECTED);
    size::parsed_bytes(text, Place::Verdict)?;
    let Ok(Value::Object(mut fields)) = serde_json::from_str(text) else {
        bail!(EXPECTED);
    };
    // A boolean `reward`, or `is_correct` without a `reward`, is a reward of 1 or 0.
    if let Some(&Value::Bool(is_correct)) = fields.get("reward").or(fields.get("is_correct")) {
        fields.insert("reward".into(), f64::from(is_correct).into());
    }
    serde_json::from_value(fields.into()).map_err(size::shorten)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_booleans_and_objects_are_verdicts() {
        let cases = [
            (".5", 0.5),
            ("-1e-2\r", -0.01),
            ("True", 1.0),
            ("false", 0.0),
            (r#"{"reward": true}"#, 1.0),
        ];
        for (text, reward) in cases {
            assert_eq!(parse(text).unwrap().reward, reward);
        }
        let text = r#"{
            "reward": 2, "is_correct": false, "signals": {"a": 3}, "trajectories": {"judge": 1}
        }"#;
        let full = parse(text).unwrap();
        assert_eq!(
            (full.reward, full.is_correct, full.signals[0].value),
            (2.0, Some(false), 3.0)
        );
        assert_eq!(full.trajectories["judge"], 1.0);
    }

    #[test]
    fn anything_else_is_a_failure_and_not_a_zero() {
        for text in [
            "",
            "NaN",
            "inf",
            "null",
            "ok",
            "[1]",
            "{}",
            r#"{"reward": NaN}"#,
            r#"{"reward": 1, "rewrd": 2}"#,
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

//! `shell`: the model runs commands in the rollout's sandbox. Its first reply without a call is the
//! answer.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rllm_sandbox::{Command, Sandbox};
use rllm_trainer_core::config::ShellConfig;
use rllm_trainer_core::{
    AgentConfig, AgentFlow, Episode, Task, TerminationReason, TrainConfig, async_trait,
};
use serde_json::{Value, json};

use super::ChatClient;
use crate::variables;

pub(crate) struct Shell {
    client: ChatClient,
    settings: ShellConfig,
}

impl Shell {
    pub fn new(config: &TrainConfig) -> Result<Self> {
        ensure!(
            config.sandbox.kind.is_some(),
            "the agent `shell` runs the model's commands, so it needs --sandbox"
        );
        Ok(Self {
            client: ChatClient::new()?,
            settings: config.shell.clone(),
        })
    }

    /// Returns the tool's result. A bad call gets an error message, for the model to read and correct.
    async fn run_tool(&self, function: &Value, sandbox: &Sandbox) -> String {
        let arguments = function["arguments"].as_str().unwrap_or_default();
        let arguments: Value = serde_json::from_str(arguments).unwrap_or_default();
        let script = match arguments["command"].as_str() {
            Some(script) if function["name"] == "shell" => script,
            _ => return "Error: call `shell` with a `command`".into(),
        };
        let mut command = Command::shell(script);
        command.variables = variables::in_sandbox(sandbox, variables::withheld());
        command.timeout = Some(Duration::from_secs_f64(self.settings.timeout_s));
        // If the sandbox itself is lost, the trainer finds that out and tries the rollout again.
        let output = match sandbox.run(command).await {
            Ok(output) => output,
            Err(error) => return format!("Error: {error:#}"),
        };

        let printed = output.tail(self.settings.max_output_bytes);
        let ending = if output.has_timed_out {
            format!("[killed after {} s]", self.settings.timeout_s)
        } else if output.status.success() && !printed.is_empty() {
            return printed;
        } else {
            format!("[exit status {}]", output.exit_code())
        };
        format!("{printed}\n{ending}").trim_start().into()
    }
}

#[async_trait]
impl AgentFlow for Shell {
    fn reads_only_the_instruction(&self) -> bool {
        true
    }

    async fn run(&self, task: &Task, config: &AgentConfig) -> Result<Episode> {
        let sandbox = config
            .sandbox
            .as_ref()
            .context("the rollout has no sandbox")?;
        let tools = [shell_tool()];
        let mut messages = task.messages();
        let mut episode = Episode::with_answer("");
        episode.termination_reason = Some(TerminationReason::MaxTurnsExceeded);
        let mut commands = 0.0;
        for _ in 0..self.settings.max_turns {
            let request = json!({"messages": messages, "tools": tools});
            let reply = self.client.ask(&config.base_url, config, request).await?;
            let calls = reply.calls();
            if calls.is_empty() {
                episode = Episode::with_answer(reply.text());
                break;
            }
            messages.push(reply.message);
            for call in &calls {
                let result = self.run_tool(&call["function"], sandbox).await;
                messages
                    .push(json!({"role": "tool", "tool_call_id": call["id"], "content": result}));
                commands += 1.0;
            }
        }
        episode.metrics.insert("commands".into(), commands);
        Ok(episode)
    }
}

fn shell_tool() -> Value {
    json!({
        "type": "function",
        "function": {
            "name": "shell",
            "description": "Runs a command in a new shell, in the working directory.",
            "parameters": {
                "type": "object",
                "properties": {"command": {"type": "string"}},
                "required": ["command"],
            },
        },
    })
}

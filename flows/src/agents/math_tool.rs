//! `math-tool`: the model may call a calculator, over several turns. Its first reply without a call
//! is the answer.

use anyhow::Result;
use rllm_trainer_core::{AgentConfig, AgentFlow, Episode, Task, TerminationReason, async_trait};
use serde_json::{Value, json};

use super::{ChatClient, calculator};

const MAX_TURNS: usize = 6;

pub(crate) struct MathTool {
    client: ChatClient,
}

impl MathTool {
    pub fn new() -> Result<Self> {
        let client = ChatClient::new()?;
        Ok(Self { client })
    }
}

#[async_trait]
impl AgentFlow for MathTool {
    fn reads_only_the_instruction(&self) -> bool {
        true
    }

    async fn run(&self, task: &Task, config: &AgentConfig) -> Result<Episode> {
        let tools = [calculator_tool()];
        let mut messages = task.messages();
        let mut has_used_tool = false;
        for _ in 0..MAX_TURNS {
            let request = json!({"messages": messages, "tools": tools});
            let reply = self.client.ask(&config.base_url, config, request).await?;
            let calls = reply.calls();
            if calls.is_empty() {
                return Ok(episode(reply.text(), has_used_tool));
            }

            has_used_tool = true;
            messages.push(reply.message);
            for call in &calls {
                let result = run_tool(&call["function"]);
                messages
                    .push(json!({"role": "tool", "tool_call_id": call["id"], "content": result}));
            }
        }

        let mut unfinished = episode("", has_used_tool);
        unfinished.termination_reason = Some(TerminationReason::MaxTurnsExceeded);
        Ok(unfinished)
    }
}

fn episode(answer: &str, has_used_tool: bool) -> Episode {
    let mut episode = Episode::with_answer(answer);
    episode
        .metrics
        .insert("used_tool".into(), f64::from(has_used_tool));
    episode
}

fn calculator_tool() -> Value {
    json!({
        "type": "function",
        "function": {
            "name": "calculator",
            "description": "Evaluates arithmetic.",
            "parameters": {
                "type": "object",
                "properties": {"expression": {"type": "string"}},
                "required": ["expression"],
            },
        },
    })
}

/// Returns the tool's result. A bad call gets an error message, for the model to read and correct.
fn run_tool(function: &Value) -> String {
    let arguments = function["arguments"].as_str().unwrap_or_default();
    let arguments: Value = serde_json::from_str(arguments).unwrap_or_default();
    match arguments["expression"].as_str() {
        Some(expression) if function["name"] == "calculator" => calculator::evaluate(expression)
            .unwrap_or_else(|| "Error: use numbers and + - * / % ^ ( )".into()),
        _ => "Error: call `calculator` with an `expression`".into(),
    }
}

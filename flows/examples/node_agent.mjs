// An agent with one tool, on the openai package. Usage: node node_agent.mjs QUESTION [--stream]
import OpenAI from "openai";

const numbers = { type: "object", properties: { a: { type: "number" }, b: { type: "number" } } };
const add = { name: "add", description: "Adds.", parameters: numbers, parse: JSON.parse, function: ({ a, b }) => a + b };

const runner = new OpenAI().chat.completions.runTools({
  model: process.env.RLLM_MODEL ?? "default",
  messages: [{ role: "user", content: process.argv[2] }],
  tools: [{ type: "function", function: add }],
  stream: process.argv.includes("--stream"),
});
console.log(await runner.finalContent());

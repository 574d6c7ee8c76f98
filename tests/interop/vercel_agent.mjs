import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const add = tool({ inputSchema: z.object({ a: z.number(), b: z.number() }), execute: ({ a, b }) => a + b });
const request = { model: openai("gpt-5"), prompt: "What is 1 + 2?", tools: { add }, stopWhen: stepCountIs(5) };
const result = process.argv.includes("--stream") ? streamText(request) : await generateText(request);
console.log(await result.text);

// Reads its task from stdin, streams one reply, and prints it.
import { readFileSync } from "node:fs";
import { request } from "node:http";
import { createInterface } from "node:readline";

const task = JSON.parse(readFileSync(0, "utf8"));
const body = { model: "gpt-4o", stream: true, messages: [{ role: "user", content: task.instruction }] };
request(`${process.env.OPENAI_BASE_URL}/chat/completions`, { method: "POST" }, async (response) => {
  for await (const line of createInterface(response)) {
    if (line.startsWith("data: {")) process.stdout.write(JSON.parse(line.slice(6)).choices[0].delta.content ?? "");
  }
}).end(JSON.stringify(body));

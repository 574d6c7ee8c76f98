// An episode's calls as a conversation with its branches, and a group's episodes side by side.

import { badge, block, element, link, logName, number, read, signed, toneOf } from "./page.js";
import { tokenRows } from "./tokens.js";

const LARGEST_GROUP = 16;

function asText(content) {
  if (typeof content === "string") return content;
  if (!Array.isArray(content)) return JSON.stringify(content ?? "", null, 2).replace(/^""$/, "");
  return content.map((part) => (typeof part?.text === "string" ? part.text : `[${part?.type}]`)).join("\n");
}

function message(given, isSampled, ...notes) {
  const { role, content, reasoning_content, tool_calls } = given ?? {};
  const calls = Array.isArray(tool_calls) ? tool_calls.map((call) => call?.function ?? {}) : [];
  return block(
    isSampled ? "message sampled" : "message",
    block("role", asText(role ?? "assistant"), notes),
    reasoning_content && element("details", {}, element("summary", {}, "Reasoning"), block("text", asText(reasoning_content))),
    block("text", asText(content)),
    calls.map((call) => block("tool", element("strong", {}, asText(call.name)), " ", asText(call.arguments))),
  );
}

function turn(call) {
  const { branch, error, untrainable } = call.metadata ?? {};
  const notes = [
    call.agent && badge(call.agent),
    call.tokens && badge(`${call.tokens.prompt} + ${call.tokens.completion} tokens`),
    Number.isInteger(call.weight_version) && badge(`weights ${call.weight_version}`),
    call.finish_reason === "length" && badge("cut off", "warn"),
    call.status !== "complete" && badge(call.status, "bad"),
    untrainable && badge(untrainable, "warn"),
  ];
  return [
    branch && block("notice", `The token prefix broke at message ${branch.message}: ${branch.reason}`),
    call.messages.map((it) => message(it, false)),
    message(error ? { content: error.message } : call.reply, true, notes),
  ];
}

/** The calls that follow `parent`. Where there are several, each starts a branch. */
function thread(calls, parent = null) {
  const following = (index) => [...calls.keys()].filter((it) => calls[it].parent === index);
  const shown = [];
  let next = following(parent);
  for (; next.length === 1; next = following(next[0])) shown.push(turn(calls[next[0]]));
  const branch = (index, at) => {
    const title = `${parent === null && !shown.length ? "Conversation" : "Branch"} ${at + 1} of ${next.length}`;
    return block("branch", block("role", title), turn(calls[index]), thread(calls, index));
  };
  return [shown, next.map(branch)];
}

function scores(episode) {
  const trajectories = episode.trajectories ?? [];
  const named = (it) => (trajectories.length > 1 ? `${it.name}: reward ${number(it.reward)}, ` : "");
  return [
    badge(episode.reward === null ? "not scored" : `reward ${number(episode.reward)}`, episode.is_correct ? "good" : ""),
    trajectories.filter((it) => it.advantage !== null).map((it) => badge(`${named(it)}advantage ${signed(it.advantage)}`, toneOf(it.advantage))),
    Object.entries(episode.metrics ?? episode.signals ?? {}).map(([name, value]) => badge(`${name} ${number(value)}`)),
  ];
}

export async function episodePage({ log, id, view }) {
  const episode = await read("episode", { log, id });
  const { calls, is_cut } = episode.conversation;
  const tab = (name, text) => Object.assign(link("episode", { log, id, view: name }, text), { className: name === view ? "current" : "" });
  const task = episode.task.id;
  return [
    element("h1", {}, `${log ? "Episode" : "Session"} ${id}`),
    block(
      "facts",
      log && link("list", { log }, logName(log)),
      task && link("group", { log, task }, `Group of task ${task}`),
      scores(episode),
      episode.termination_reason && badge(episode.termination_reason.replaceAll("_", " ")),
    ),
    episode.metadata?.error && block("notice", asText(episode.metadata.error)),
    is_cut && block("notice", "This session is too long to be shown whole."),
    block("tabs", tab(undefined, "Conversation"), tab("tokens", "Tokens")),
    !calls.length ? element("p", {}, "It has no model calls.") : view === "tokens" ? tokenRows(episode) : block("thread", thread(calls)),
  ];
}

/** All but the last message are folded, so that the rollouts stay in sight. */
function opening(messages) {
  const shown = messages.map((it) => message(it, false));
  const earlier = shown.length > 2 ? shown.splice(0, shown.length - 1) : [];
  const summary = element("summary", {}, `${earlier.length} earlier messages`);
  return block("thread", earlier.length > 0 && element("details", {}, summary, earlier), shown);
}

export async function groupPage({ log, task }) {
  const { rows } = await read("list", { log, task });
  const episodes = await Promise.all(rows.slice(0, LARGEST_GROUP).map(({ id }) => read("episode", { log, id })));
  episodes.sort((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
  const rewards = episodes.map((it) => it.reward).filter((it) => it !== null);
  const mean = rewards.reduce((sum, it) => sum + it, 0) / rewards.length;
  // The opening that all share is shown once.
  const openings = episodes.map((it) => it.conversation.calls[0]).filter(Boolean);
  const isShared = openings.every((it) => JSON.stringify(it.messages) === JSON.stringify(openings[0].messages));
  const shared = isShared && openings.length ? openings.map((it) => it.messages.splice(0))[0] : [];
  const column = (episode) => {
    const aboveMean = !log && episode.reward !== null && badge(`${signed(episode.reward - mean)} from the mean`, toneOf(episode.reward - mean));
    const open = link("episode", { log, id: episode.id }, "Open");
    return block("card", block("facts", scores(episode), aboveMean, open), thread(episode.conversation.calls));
  };
  return [
    element("h1", {}, `Task ${task}`),
    block("facts", log && link("list", { log }, logName(log)), badge(`${episodes.length} rollouts`), rewards.length > 0 && badge(`mean reward ${number(mean)}`)),
    rows.length > LARGEST_GROUP && block("notice", `Only ${LARGEST_GROUP} of its rollouts are shown.`),
    opening(shared),
    block("group", episodes.map(column)),
  ];
}

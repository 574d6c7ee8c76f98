// An episode's calls as a conversation with its branches.

import { asText, badge, block, element } from "./page.js";

/** A message's content is text or a list of parts. A part that is no text is shown by its type. */
function contentText(content) {
  if (!Array.isArray(content)) return asText(content ?? "");
  return content.map((part) => (typeof part?.text === "string" ? part.text : `[${part?.type}]`)).join("\n");
}

function toolCall(call) {
  const { name, arguments: given } = call?.function ?? {};
  const id = call?.id && element("span", { className: "faint" }, ` ${asText(call.id)}`);
  return block("tool", element("strong", {}, asText(name ?? "")), " ", asText(given ?? ""), id);
}

/** Says which call a tool's result answers. */
function answeredCall({ answered_call, tool_call_id, name }) {
  const tool = answered_call?.name ?? name;
  const words = [tool, answered_call?.arguments, tool_call_id].filter(Boolean).map(asText);
  return words.length > 0 && element("span", { className: "answers" }, `result of ${words.join(" ")}`);
}

/** `kind` is `sampled` for the model's own reply, and `rewritten` for what an agent made of one. */
function message(given, kind, notes) {
  const { role, content, reasoning_content, reasoning, tool_calls } = given ?? {};
  const thoughts = reasoning_content || reasoning;
  return block(
    `message ${kind}`,
    block("role", asText(role ?? "assistant"), role === "tool" && answeredCall(given), notes),
    Boolean(thoughts) && element("details", {}, element("summary", {}, "Reasoning"), block("text", contentText(thoughts))),
    block("text", contentText(content)),
    Array.isArray(tool_calls) && tool_calls.map(toolCall),
  );
}

/** A message that the agent sent. One in the model's name need not be what the model said. */
function sentMessage(given) {
  return message(given, "", given?.role === "assistant" && badge("sent by the agent"));
}

function sentMessages(call) {
  return call.messages.map((given, index) => {
    if (index > 0 || !call.rewrites_reply) return sentMessage(given);
    return message(given, "rewritten", badge("the reply above, as the agent rewrote it", "warn"));
  });
}

function reply(call) {
  const { branch, error, untrainable } = call.metadata ?? {};
  const isDelivered = call.status === "complete";
  const notes = [
    call.agent && badge(call.agent),
    isDelivered && call.tokens && badge(`${call.tokens.prompt} + ${call.tokens.completion} tokens`),
    Number.isInteger(call.weight_version) && badge(`weights ${call.weight_version}`),
    call.finish_reason === "length" && badge("cut off", "warn"),
    !isDelivered && badge(call.status, "bad"),
    isDelivered && untrainable && badge(`untrainable: ${untrainable}`, "warn"),
    branch && badge("branched", "warn"),
  ];
  return [
    branch && block("notice", `The token prefix broke at message ${branch.message}: ${branch.reason}`),
    // A stream can fail after part of its reply.
    (!error || call.reply?.content) && message(call.reply, isDelivered ? "sampled" : "sampled failed", notes),
    error && message({ role: "error", content: error.message }, "failed", call.reply?.content ? [] : notes),
  ];
}

const haveSameMessages = (first, second) => JSON.stringify(first.messages) === JSON.stringify(second.messages);

/**
 * Maps each call's index, and null for the start, to the turns that follow it. A turn is a list of
 * calls' indexes: the attempts that failed, and then the one that repeated them.
 */
function turnsAfter(calls) {
  const turns = new Map();
  for (const [index, call] of calls.entries()) {
    if (!turns.has(call.parent)) turns.set(call.parent, []);
    const siblings = turns.get(call.parent);
    const previous = calls[siblings.at(-1)?.at(-1)];
    if (previous && previous.status !== "complete" && haveSameMessages(previous, call)) {
      siblings.at(-1).push(index);
    } else {
      siblings.push([index]);
    }
  }
  return turns;
}

/** With `isOpeningShown`, the first call's messages stand elsewhere on the page. */
export function thread(calls, isOpeningShown = false) {
  const turns = turnsAfter(calls);
  const showTurn = (turn) => [
    !(isOpeningShown && turn[0] === 0) && sentMessages(calls[turn[0]]),
    turn.map((index) => reply(calls[index])),
  ];
  // Where several turns follow one call, each starts a branch.
  const showAfter = (parent) => {
    const shown = [];
    let next = turns.get(parent) ?? [];
    while (next.length === 1) {
      shown.push(showTurn(next[0]));
      next = turns.get(next[0].at(-1)) ?? [];
    }
    const kind = parent === null && !shown.length ? "Conversation" : "Branch";
    for (const [index, turn] of next.entries()) {
      const title = block("role", `${kind} ${index + 1} of ${next.length}`);
      shown.push(block("branch", title, showTurn(turn), showAfter(turn.at(-1))));
    }
    return shown;
  };
  return block("thread", showAfter(null));
}

/** The messages that all of these episodes start with, or null if they differ. */
export function sharedOpening(episodes) {
  const firstCalls = episodes.map((episode) => episode.conversation.calls[0]).filter(Boolean);
  if (!firstCalls.length || !firstCalls.every((call) => haveSameMessages(call, firstCalls[0]))) return null;
  const shown = firstCalls[0].messages.map(sentMessage);
  if (shown.length <= 2) return block("thread", shown);
  // All but the last message are folded, so that the rollouts stay in sight.
  const summary = element("summary", {}, `${shown.length - 1} earlier messages`);
  return block("thread", element("details", {}, summary, shown.slice(0, -1)), shown.at(-1));
}

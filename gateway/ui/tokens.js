// An episode's rows of tokens. Sampled ones are coloured by logprob, and trained ones are underlined.

import { block, element, number, signed } from "./page.js";

/** The logprob at and below which the colour is at its strongest. */
const UNLIKELY = -8;

/** A token's advantage by its index, for each call that had a loss. A gateway knows only which calls could have one. */
function trainedCalls({ trajectories, conversation }) {
  if (!trajectories) {
    const trainable = conversation.calls.filter((call) => call.status === "complete" && !call.metadata.untrainable);
    return new Map(trainable.map((call) => [call.id, () => null]));
  }
  const steps = trajectories.flatMap((it) => it.steps).filter((step) => step.advantage !== null && step.logprobs.length);
  return new Map(steps.map(({ id, advantage }) => [id, (index) => advantage[index] ?? advantage]));
}

function token(text, logprob, title, isTrained) {
  const made = element("span", { className: isTrained ? "token trained" : "token", title }, text.replaceAll("\n", "↵\n"));
  made.style.setProperty("--surprise", `${Math.min((logprob ?? 0) / UNLIKELY, 1) * 75}%`);
  return made;
}

function row({ ids, pieces, replies }, calls, trained) {
  const text = (index) => (pieces ? pieces[index] : `${ids[index]} `);
  const parts = [];
  let shown = 0;
  for (const { call, start, length } of replies) {
    parts.push(Array.from({ length: start - shown }, (_, at) => text(shown + at)).join(""));
    const { id, logprobs } = calls[call];
    for (let at = 0; at < length; at++) {
      const advantage = trained.get(id)?.(at);
      const facts = `id ${ids[start + at]}, logprob ${number(logprobs[at])}, probability ${number(Math.exp(logprobs[at]))}`;
      const title = typeof advantage === "number" ? `${facts}, advantage ${signed(advantage)}` : facts;
      parts.push(token(text(start + at), logprobs[at], title, trained.has(id)));
    }
    shown = start + length;
  }
  return block("tokens", parts);
}

export function tokenRows(episode) {
  const { rows, calls } = episode.conversation;
  if (!rows.length) return element("p", {}, "Its calls were recorded without token ids.");
  const trained = trainedCalls(episode);
  const legend = block(
    "facts",
    "Logprob",
    [0, -1, -2, -4, UNLIKELY].map((logprob) => token(` ${logprob} `, logprob, "", false)),
    token(episode.trajectories ? " trained " : " can be trained on ", 0, "", true),
    element("span", { className: "hint" }, "Grey text was given to the model. Point at a token for its figures."),
  );
  const title = (it, at) => block("role", `Row ${at + 1} of ${rows.length}: ${it.ids.length} tokens`, !it.pieces && ", shown as ids for want of their tokenizer");
  return [legend, rows.map((it, at) => block("card", title(it, at), row(it, calls, trained)))];
}

// An episode's rows of tokens. Sampled ones are coloured by logprob, and trained ones are underlined.

import { block, element, hint, number, signed } from "./page.js";
import { read } from "./server.js";

/** The logprob at and below which the colour is at its strongest. */
const UNLIKELY = -8;

/** The class of each kind of underlined token, with its text in the legend. */
const LEGEND = {
  trained: "trained",
  penalized: "trained only by a KL penalty",
  trainable: "can be trained on",
};

/** Returns a function that says how a call's token entered the loss, from the run's log. */
function creditInRun({ trajectories = [] }, hasPenalty) {
  const steps = new Map(trajectories.flatMap((it) => it.steps).map((step) => [step.id, step]));
  return (call, index) => {
    const step = steps.get(call.id);
    if (!step || step.advantage === null || !step.logprobs.length) return { kind: "", note: "not in the loss" };
    // A grammar that allows one token gives it the probability 1, whatever the weights are.
    if (step.metadata.constrained && step.logprobs[index] === 0) return { kind: "", note: "forced, so no gradient" };
    const advantage = Array.isArray(step.advantage) ? step.advantage[index] : step.advantage;
    if (advantage !== 0) return { kind: "trained", note: `advantage ${signed(advantage)}` };
    return hasPenalty ? { kind: "penalized", note: "advantage 0" } : { kind: "", note: "advantage 0, so no gradient" };
  };
}

/** A gateway knows only which calls could be trained on. */
function creditInGateway(call) {
  const isTrainable = call.status === "complete" && !call.metadata.untrainable;
  return isTrainable ? { kind: "trainable", note: LEGEND.trainable } : { kind: "", note: "cannot be trained on" };
}

function token(text, logprob, kind = "", title = "") {
  const made = element("span", { className: `token ${kind}`, title }, text.replaceAll("\n", "↵\n"));
  made.style.setProperty("--surprise", `${Math.min((logprob ?? 0) / UNLIKELY, 1) * 75}%`);
  return made;
}

function figures(logprob) {
  if (logprob === undefined) return "no logprob";
  return `logprob ${number(logprob)}, probability ${number(Math.exp(logprob))}`;
}

function row({ ids, pieces, replies }, calls, creditOf) {
  const text = (index) => (pieces ? pieces[index] : `${ids[index]} `);
  const parts = [];
  let shown = 0;
  for (const { call, start, length } of replies) {
    parts.push(Array.from({ length: start - shown }, (_, at) => text(shown + at)).join(""));
    for (let at = 0; at < length; at++) {
      const logprob = calls[call].logprobs[at];
      const { kind, note } = creditOf(calls[call], at);
      parts.push(token(text(start + at), logprob, kind, `id ${ids[start + at]}, ${figures(logprob)}, ${note}`));
    }
    shown = start + length;
  }
  return block("tokens", parts);
}

export async function tokenRows(episode, run) {
  const { rows, calls } = episode.conversation;
  if (!rows.length) return element("p", {}, "Its calls were recorded without token ids.");
  let creditOf = creditInGateway;
  if (run) {
    const { algorithm, teacher } = await read("settings");
    // A penalty to the base model or to a teacher gives a gradient to a token with no advantage.
    const hasPenalty = algorithm?.kl_beta > 0 || Boolean(teacher?.model && teacher.coef);
    creditOf = creditInRun(episode, hasPenalty);
  }

  const cards = rows.map((it, index) => {
    const title = `Row ${index + 1} of ${rows.length}: ${it.ids.length} tokens`;
    const withoutText = !it.pieces && ", shown as ids for want of their tokenizer";
    return block("card", block("role", title, withoutText), row(it, calls, creditOf));
  });
  const kinds = Object.keys(LEGEND).filter((kind) => cards.some((card) => card.querySelector(`.${kind}`)));
  const noneTrained = run ? "No token of this episode has a gradient." : "No token can be trained on.";
  const legend = block(
    "facts",
    "Logprob",
    [0, -1, -2, -4, UNLIKELY].map((logprob) => token(` ${logprob} `, logprob)),
    kinds.map((kind) => token(` ${LEGEND[kind]} `, 0, kind)),
    kinds.length === 0 && element("strong", {}, noneTrained),
    hint("Grey text was given to the model. Point at a token for its figures."),
  );
  return [legend, cards];
}

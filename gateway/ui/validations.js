// One task's replies across a run's validations, side by side.

import { sharedOpening } from "./conversation.js";
import { episodeCard, expectedAnswer } from "./episode.js";
import { groupFigures } from "./group.js";
import { block, checkbox, element, go, hint, link, logName } from "./page.js";
import { read } from "./server.js";

const PREFIX = "val-step-";
/** How many validations are shown until the reader chooses. */
const SHOWN_AT_FIRST = 4;

/** Picks the first and the last step, and others at even distances between them. */
function spread(steps) {
  if (steps.length <= SHOWN_AT_FIRST) return steps;
  const distance = (steps.length - 1) / (SHOWN_AT_FIRST - 1);
  return Array.from({ length: SHOWN_AT_FIRST }, (_, index) => steps[Math.round(index * distance)]);
}

/** The task's first rollout has the same seed in each validation, so that is the one to compare. */
async function readValidation(step, task) {
  const log = PREFIX + step;
  const [first] = (await read("list", { log, task })).rows;
  if (!first) return { log };
  return { log, group: await read("group", { log, task }), episode: await read("episode", { log, id: first.id }) };
}

function stepCheckboxes(steps, chosen, task) {
  return steps.map((step) => {
    const isChosen = chosen.includes(step);
    const toggled = isChosen ? chosen.filter((other) => other !== step) : [...chosen, step];
    return checkbox(step, isChosen, () => go("validations", { task, steps: toggled.join() || "none" }));
  });
}

export async function validationsPage(query, { run }) {
  const { task } = query;
  const logs = run.logs.filter((log) => log.startsWith(PREFIX));
  const steps = logs.map((log) => log.slice(PREFIX.length)).reverse();
  const named = query.steps?.split(",") ?? spread(steps);
  const chosen = steps.filter((step) => named.includes(step));
  const validations = await Promise.all(chosen.map((step) => readValidation(step, task)));
  const episodes = validations.map(({ episode }) => episode).filter(Boolean);
  const opening = sharedOpening(episodes);

  const column = ({ log, group, episode }) => {
    const title = element("h2", {}, link("group", { log, task }, logName(log)));
    if (!episode) return block("card", title, hint("It does not have this task."));
    const figures = group.total > 1 && [block("facts", groupFigures(group)), hint("The first rollout:")];
    return block("card", title, figures, episodeCard(episode, opening !== null));
  };
  return [
    element("h1", {}, `Task ${task} across validations`),
    block("filters", element("span", { className: "faint" }, "Steps"), stepCheckboxes(steps, chosen, task)),
    opening,
    episodes.length > 0 && element("dl", {}, expectedAnswer(episodes[0].task)),
    block("group in-one-row", validations.map(column)),
  ];
}

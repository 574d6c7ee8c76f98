// The rollouts of one task side by side, with the best first.

import { sharedOpening } from "./conversation.js";
import { episodeCard, expectedAnswer, validationsLink } from "./episode.js";
import { badge, block, counted, element, hint, link, logName, number, pageLinks, signed, toneOf } from "./page.js";
import { read } from "./server.js";

/** These figures cover the whole group, however many of its rollouts are shown. */
export function groupFigures({ total, scored, correct, mean }) {
  return [
    badge(counted(total, "rollout")),
    scored > 0 && badge(`mean reward ${number(mean)}`),
    scored > 0 && badge(`${correct} right`),
    scored < total && badge(`${total - scored} not scored`, "warn"),
  ];
}

export async function groupPage(query) {
  const { log, task } = query;
  const group = await read("group", query);
  const episodes = await Promise.all(group.rows.map(({ id }) => read("episode", { log, id })));
  const opening = sharedOpening(episodes);

  const column = (episode) => {
    // A gateway knows no advantages, so this stands in for them.
    const aboveMean = episode.reward - group.mean;
    const note = !episode.log && episode.reward !== null && badge(`${signed(aboveMean)} from the mean`, toneOf(aboveMean));
    return block("card", episodeCard(episode, opening !== null, note));
  };
  const first = Number(query.from ?? 0) + 1;
  const isPaged = episodes.length > 0 && episodes.length < group.total;
  return [
    element("h1", {}, `Task ${task}`),
    block("facts", log && link("list", { log }, logName(log)), validationsLink(log, task), groupFigures(group)),
    opening,
    episodes.length > 0 && element("dl", {}, expectedAnswer(episodes[0].task)),
    isPaged && hint(`Rollouts ${first} to ${first + episodes.length - 1}, with the best first.`),
    block("group", episodes.map(column)),
    pageLinks("group", query, group.next),
  ];
}

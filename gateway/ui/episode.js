// One episode: its task, why it got its reward, and its calls.

import { thread } from "./conversation.js";
import { asText, badge, block, element, isGiven, link, logName, number, signed, tab, table, toneOf } from "./page.js";
import { read } from "./server.js";
import { tokenRows } from "./tokens.js";

/** The fields of a task's row that may hold its right answer. The first that is filled counts. */
const REFERENCE_FIELDS = ["answer", "ground_truth", "solution"];
/** The fields of an episode's metadata that explain its reward, with their labels. */
const VERDICTS = {
  evaluator_reason: "Evaluator's reason",
  evaluator_output: "Evaluator's output",
  group_evaluator_reason: "Group evaluator's reason",
  group_evaluator_output: "Group evaluator's output",
};
const UNLOGGED =
  "The run has logged no episode for this session. It is still under way, or it was retried, skipped or cut short.";

const isFilled = (value) => value !== null && value !== undefined && value !== "";

/** A label and its value, or nothing if there is no value. */
function field(label, value) {
  return isFilled(value) && [element("dt", {}, label), element("dd", {}, asText(value))];
}

function fields(object) {
  const entries = Object.entries(object).map(([name, value]) => field(name, value ?? "null"));
  return element("dl", {}, entries);
}

function folded(title, object) {
  if (!object || !Object.keys(object).length) return null;
  return element("details", {}, element("summary", {}, title), fields(object));
}

function instructionText(instruction) {
  if (!Array.isArray(instruction)) return instruction;
  const line = (message) => (message?.role ? `${message.role}: ${asText(message.content ?? "")}` : asText(message));
  return instruction.map(line).join("\n");
}

export function expectedAnswer({ metadata }) {
  const answers = REFERENCE_FIELDS.map((name) => metadata?.[name]);
  return field("Expected answer", answers.find(isFilled));
}

const verdicts = ({ metadata }) => Object.entries(VERDICTS).map(([name, label]) => field(label, metadata?.[name]));

/** A run's log has an episode's trajectories. A gateway has only the rewards that it was given. */
function trajectoriesOf(episode) {
  if (episode.trajectories) return episode.trajectories;
  return Object.entries(episode.rewards ?? {}).map(([name, reward]) => ({ name, reward }));
}

function scores({ reward, is_correct, metrics, signals }) {
  return [
    badge(reward === null ? "not scored" : `reward ${number(reward)}`, is_correct ? "good" : ""),
    Object.entries(metrics ?? signals ?? {}).map(([name, value]) => badge(`${name} ${number(value)}`)),
  ];
}

function trajectoryBadges(episode) {
  const trajectories = trajectoriesOf(episode);
  return trajectories.map(({ name, reward, advantage }) => {
    const figures = [];
    if (trajectories.length > 1 || reward !== episode.reward) figures.push(`${name}: reward ${number(reward)}`);
    if (isGiven(advantage)) figures.push(`advantage ${signed(advantage)}`);
    return figures.length > 0 && badge(figures.join(", "), toneOf(advantage ?? 0));
  });
}

function notices({ metadata, conversation }) {
  return [
    isFilled(metadata?.error) && block("notice", asText(metadata.error)),
    conversation.is_cut && block("notice", "This session is too long to be shown whole."),
  ];
}

/** An episode as one column among others. */
export function episodeCard(episode, isOpeningShown, ...notes) {
  const open = link("episode", { log: episode.log, id: episode.id }, "Open");
  return [
    block("facts", scores(episode), trajectoryBadges(episode), notes, open),
    notices(episode),
    element("dl", {}, verdicts(episode)),
    thread(episode.conversation.calls, isOpeningShown),
  ];
}

function taskCard({ task }) {
  const parts = [field("Asked", instructionText(task.instruction)), expectedAnswer(task)];
  const row = folded("The task's row", task.metadata);
  if (!parts.some(Boolean) && !row) return null;
  return block("card task", element("h2", {}, "Task"), element("dl", {}, parts), row);
}

function resultCard(episode) {
  const { answer, ...artifacts } = episode.artifacts ?? {};
  const isOther = ([name]) => name !== "error" && !Object.hasOwn(VERDICTS, name);
  const metadata = Object.fromEntries(Object.entries(episode.metadata ?? {}).filter(isOther));
  const parts = [
    field("Answer", answer === "" ? "(empty)" : answer),
    verdicts(episode),
    Object.entries(artifacts).map(([name, value]) => field(`Artifact ${name}`, value)),
  ].flat();
  const rest = folded("Metadata", metadata);
  if (!parts.some(Boolean) && !rest) return null;
  return block("card result", element("h2", {}, "Result"), element("dl", {}, parts), rest);
}

function trajectoryTable(episode) {
  const cells = ({ name, reward, advantage, steps, output }) => [
    name,
    number(reward),
    signed(advantage),
    number(steps?.length),
    block("text", asText(output ?? "")),
  ];
  const rows = trajectoriesOf(episode).map(cells);
  const hasOutputs = trajectoriesOf(episode).some(({ output }) => isFilled(output));
  const heads = ["Trajectory", "Reward", "Advantage", "Calls", hasOutputs ? "Output" : ""];
  return rows.length > 0 && block("trajectories", table(heads, rows));
}

/** Leads to the same task in each validation, from one of them. */
export function validationsLink(log, task) {
  return Boolean(log?.startsWith("val-")) && link("validations", { task }, "Across validations");
}

export async function episodePage(query, { run }) {
  const { id, view } = query;
  const episode = await read("episode", { log: query.log, id });
  const { log, termination_reason } = episode;
  const task = episode.task.id;

  let calls = element("p", {}, "It has no model calls.");
  if (episode.conversation.calls.length) {
    calls = view === "tokens" ? await tokenRows(episode, run) : thread(episode.conversation.calls);
  }
  const viewTab = (name, text) => tab("episode", { ...query, view: name }, text, name === view);
  return [
    element("h1", {}, `${log ? "Episode" : "Session"} ${id}`),
    block(
      "facts",
      log && link("list", { log }, logName(log)),
      task && link("group", { log, task }, `Group of task ${task}`),
      validationsLink(log, task),
      scores(episode),
      termination_reason && badge(termination_reason.replaceAll("_", " ")),
    ),
    run && !log && episode.reward === null && block("notice", UNLOGGED),
    notices(episode),
    block("pair", taskCard(episode), resultCard(episode)),
    trajectoryTable(episode),
    block("tabs", viewTab(undefined, "Conversation"), viewTab("tokens", "Tokens")),
    calls,
  ];
}

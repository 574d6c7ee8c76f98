// A page of a log's episodes, or of the database's sessions.

import {
  badge,
  block,
  choice,
  counted,
  element,
  go,
  hint,
  link,
  logName,
  number,
  pageLinks,
  signed,
  table,
  toneOf,
} from "./page.js";
import { read } from "./server.js";

const PAGE_ROWS = 50;
const OUTCOMES = { "": "Any outcome", right: "Right", wrong: "Wrong", unscored: "Not scored" };
const MARKS = {
  "": "Any calls",
  failed: "With a failed call",
  untrainable: "With an untrainable call",
  branched: "With a branched call",
};

function filters(query, run) {
  const change = (name, value) => go("list", { ...query, from: null, [name]: value });
  const filter = (name, label, options) => choice(label, options, query[name] ?? "", (value) => change(name, value));
  // Only a run knows of its agents' and evaluators' errors.
  const outcomes = run ? { ...OUTCOMES, error: "Ended in an error" } : OUTCOMES;
  const search = element("input", {
    type: "search",
    placeholder: "Find a task's text or an id",
    ariaLabel: "Search",
    value: query.search ?? "",
    onchange: (event) => change("search", event.target.value),
  });
  return block(
    "filters",
    query.log && filter("log", "Log", new Map(run.logs.map((log) => [log, logName(log)]))),
    filter("outcome", "Outcome", Object.entries(outcomes)),
    filter("mark", "Calls", Object.entries(MARKS)),
    search,
  );
}

const isSkipped = (row) => Boolean(row.log?.startsWith("skipped"));

/** An id is never cut, since many differ only at their ends. */
const idCell = (row) => block("id", isSkipped(row) ? row.id : link("episode", { log: row.log, id: row.id }, row.id));

function taskCell(row) {
  const id = isSkipped(row) || !row.task_id ? row.task_id : link("group", { log: row.log, task: row.task_id }, row.task_id);
  return [block("task-id", id), element("div", { className: "preview faint", title: row.task }, row.task)];
}

function callsCell({ calls }) {
  return block(
    "marks",
    String(calls.total),
    calls.failed > 0 && badge(`${calls.failed} failed`, "bad"),
    calls.untrainable > 0 && badge(`${calls.untrainable} untrainable`, "warn"),
    calls.branched > 0 && badge(`${calls.branched} branched`, "warn"),
  );
}

function answerCell({ note, answer }) {
  const text = note ?? answer ?? "";
  return element("div", { className: note ? "preview error" : "preview", title: text }, text);
}

const rewardCell = (row) => (row.reward === null ? "–" : badge(number(row.reward), row.is_correct ? "good" : ""));
const advantageCell = (row) => block("marks", row.advantages.map((it) => badge(signed(it), toneOf(it))));
const startCell = (row) => new Date(1000 * row.time).toLocaleString();
const logCell = (row) => (row.log ? link("list", { log: row.log }, logName(row.log)) : "–");

/** Maps each column's head to the function that makes its cells. */
function columnsOf(log, run) {
  if (log?.startsWith("skipped")) return { Session: idCell, Task: taskCell, Reason: answerCell };
  const common = { Task: taskCell, Reward: rewardCell };
  if (log) return { Episode: idCell, ...common, Advantage: advantageCell, Calls: callsCell, Answer: answerCell };
  const when = run ? { "Logged in": logCell } : { Started: startCell };
  return { Session: idCell, ...common, ...when, Calls: callsCell, "Last reply": answerCell };
}

function results(query, run, { rows, next, is_unfinished, damaged_lines }) {
  const columns = columnsOf(query.log, run);
  const cells = rows.map((row) => Object.values(columns).map((cell) => cell(row)));
  return element(
    "div",
    {},
    damaged_lines > 0 && block("notice", `${counted(damaged_lines, "line")} of this log cannot be read.`),
    rows.length > 0 && block("list", table(Object.keys(columns), cells)),
    rows.length === 0 && !is_unfinished && element("p", {}, "There are none."),
    is_unfinished && hint("Searching older sessions…"),
    pageLinks("list", query, next),
  );
}

/** The server ends a long search early, so this goes on with it for as long as `shown` is on the page. */
async function searchOn(query, run, firstPage, shown) {
  let page = firstPage;
  while (page.is_unfinished) {
    const more = await read("list", { ...query, from: page.next });
    if (!shown.isConnected) return;
    const rows = [...page.rows, ...more.rows];
    page = { ...more, rows, is_unfinished: more.is_unfinished && rows.length < PAGE_ROWS };
    shown.replaceChildren(results(query, run, page));
  }
}

export async function listPage(query, { run }) {
  const page = await read("list", query);
  const shown = element("div", {}, results(query, run, page));
  searchOn(query, run, page, shown).catch((error) => shown.append(block("notice", `The search stopped: ${error.message}`)));
  return [filters(query, run), shown];
}

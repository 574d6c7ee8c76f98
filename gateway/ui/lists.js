// A page of a log's episodes, or of the database's sessions.

import { address, badge, block, element, link, logName, number, read, signed, toneOf } from "./page.js";

const OUTCOMES = { "": "Any outcome", right: "Right", wrong: "Wrong", unscored: "Not scored" };

function filters(query, logs, hasRewards) {
  const go = (change) => (location.hash = address("list", { ...query, from: null, ...change }));
  const choice = (name, label, options) =>
    element(
      "select",
      { ariaLabel: label, onchange: (event) => go({ [name]: event.target.value }) },
      options.map(([value, text]) => element("option", { value, selected: value === (query[name] ?? "") }, text)),
    );
  const onchange = (event) => go({ search: event.target.value });
  return block(
    "filters",
    query.log && choice("log", "Log", logs.map((log) => [log, logName(log)])),
    hasRewards && choice("outcome", "Outcome", Object.entries(OUTCOMES)),
    element("input", { type: "search", placeholder: "Find an id or a task", value: query.search ?? "", onchange }),
  );
}

export async function listPage(query, { run }) {
  const { log } = query;
  const { rows, next } = await read("list", query);
  const isSkipped = log?.startsWith("skipped");
  // A run keeps rewards with its episodes, and none with its sessions.
  const hasRewards = Boolean(log) || !run;
  const columns = {
    [log ? "Episode" : "Session"]: (row) => (isSkipped ? row.id : link("episode", { log, id: row.id }, row.id)),
    Task: (row) => (isSkipped || !row.task_id ? row.task_id : link("group", { log, task: row.task_id }, row.task_id)),
    ...(hasRewards && { Reward: (row) => (row.reward === null ? "–" : badge(number(row.reward), row.is_correct ? "good" : "")) }),
    ...(log
      ? { Advantage: (row) => row.advantages.map((it) => badge(signed(it), toneOf(it))) }
      : { Started: (row) => new Date(1000 * row.time).toLocaleString() }),
    Calls: (row) => String(row.calls),
    [log ? "Answer" : "Last reply"]: (row) => (row.note ? element("span", { className: "error" }, row.note) : row.answer),
  };
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const body = rows.map((row) => line("td", Object.values(columns).map((cell) => cell(row))));
  return [
    filters(query, run?.logs, hasRewards),
    rows.length ? block("card table", element("table", {}, line("th", Object.keys(columns)), body)) : element("p", {}, "There are none."),
    block(
      "pages",
      query.from && link("list", { ...query, from: null }, "First page"),
      next !== null && link("list", { ...query, from: next }, "Next page"),
    ),
  ];
}

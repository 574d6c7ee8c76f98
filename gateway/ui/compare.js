// Several runs on the same charts, and the settings in which they differ.

import { COLOURS, chart, lineClass, lineOf } from "./chart.js";
import { metricChooser } from "./curves.js";
import { block, checkbox, element, go, hint, runLabels } from "./page.js";
import { Metrics, follow } from "./server.js";
import { differingSettings } from "./settings.js";

/** Each metric that gets a chart, with its title. */
const TITLES = {
  "reward/mean": "Reward",
  "val/accuracy": "Validation accuracy",
  "val/reward_mean": "Validation reward",
  loss: "Loss",
  "val/loss": "Validation loss",
  "response_length/mean": "Reply length, in tokens",
  "time/step_s": "Time for a step, in seconds",
};

function runCheckboxes(labels, chosen, query) {
  const runs = [...labels.keys()];
  return runs.map((run) => {
    const isChosen = chosen.includes(run);
    const toggled = runs.filter((other) => (other === run ? !isChosen : chosen.includes(other)));
    const box = checkbox(labels.get(run), isChosen, () => go("compare", { ...query, runs: JSON.stringify(toggled) }));
    if (isChosen) box.className = lineClass(chosen.indexOf(run));
    return box;
  });
}

export async function comparePage(query, { runs }) {
  const labels = runLabels(runs);
  // Folders that are named by their time sort with the newest last.
  const named = query.runs ? JSON.parse(query.runs) : runs.slice(-COLOURS);
  const chosen = runs.filter((run) => named.includes(run));
  const checkboxes = block("filters", runCheckboxes(labels, chosen, query));
  if (!chosen.length) return [checkboxes, hint("Choose the runs to compare.")];

  const allMetrics = chosen.map((run) => new Metrics(run));
  await Promise.all(allMetrics.map((metrics) => metrics.update()));
  const keys = new Set([query.metric, ...Object.keys(TITLES)].filter(Boolean));
  const chartOf = (key) => {
    const line = ({ run, steps }, index) => lineOf(steps, key, labels.get(run), lineClass(index));
    const lines = allMetrics.map(line);
    const lastStep = Math.max(...lines.map(({ points }) => points.at(-1)?.step ?? 0));
    return chart({ title: TITLES[key] ?? key, lines, lastStep });
  };
  const charts = block("charts");
  const draw = () => {
    const made = [...keys].map(chartOf).filter(Boolean);
    charts.replaceChildren(...(made.length ? made : ["No step has ended yet."]));
  };
  draw();

  const chooser = metricChooser(allMetrics, query.metric, (metric) => go("compare", { ...query, metric }));
  const settings = chosen.length > 1 && [element("h2", {}, "Settings that differ"), await differingSettings(chosen, labels)];
  follow(allMetrics, charts, draw);
  return [checkboxes, block("filters", chooser), charts, settings];
}

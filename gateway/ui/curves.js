// A run's figures by step, which follow the run as it goes on.

import { chart, lineClass, lineOf } from "./chart.js";
import { block, choice, go, hint } from "./page.js";
import { Metrics, follow, read } from "./server.js";

/** `log` is the kind of log that a click opens, and `lines` gives each metric's label. */
const CHARTS = [
  { title: "Reward", log: "step", lines: { "reward/mean": "reward", accuracy: "accuracy" } },
  { title: "Validation", log: "val-step", lines: { "val/reward_mean": "reward", "val/accuracy": "accuracy" } },
  { title: "Loss", log: "step", lines: { loss: "training", "val/loss": "validation" } },
  {
    title: "KL divergence",
    log: "step",
    lines: { kl: "base model", teacher_kl: "teacher", "val/teacher_kl": "teacher, in validation" },
  },
  { title: "Entropy", log: "step", lines: { entropy: "mean" } },
  { title: "Gradient norm", log: "step", lines: { grad_norm: "norm" } },
  { title: "Reply length, in tokens", log: "step", lines: { "response_length/mean": "mean" } },
  {
    title: "Logprob gap, sampler against trainer",
    log: "step",
    lines: { "logprob_gap/mean_abs": "mean", "logprob_gap/max_abs": "largest" },
  },
  {
    title: "Time by phase, in seconds",
    log: "step",
    lines: { "time/step_s": "whole step", "time/rollout_s": "rollouts", "time/update_s": "update" },
  },
  {
    title: "Episodes",
    log: "step",
    lines: {
      "episodes/truncated": "truncated",
      "episodes/agent_errors": "agent errors",
      "episodes/failed": "failed",
      "episodes/skipped": "skipped",
    },
  },
];

/** A list of every metric that one of `allMetrics` has. */
export function metricChooser(allMetrics, chosen, onChoose) {
  const keys = new Set();
  for (const step of allMetrics.flatMap((metrics) => metrics.steps)) {
    for (const key of Object.keys(step)) {
      if (typeof step[key] === "number") keys.add(key);
    }
  }
  keys.delete("step");
  keys.delete("timestamp");
  const options = new Map([["", "Chart another metric"]]);
  for (const key of [...keys].sort()) options.set(key, key);
  return choice("Metric", options, chosen ?? "", onChoose);
}

/** The run may have gone on since the page was opened, so its logs are read afresh. */
async function openStep(kind, step) {
  const { run } = await read("overview");
  const log = [`${kind}-${step}`, `step-${step}`].find((name) => run.logs.includes(name));
  if (log) go("list", { log });
}

/** A supervised run has no rewards, and so no episodes to open. */
const hasEpisodes = (steps) => steps.some((step) => "reward/mean" in step || "val/reward_mean" in step);

function runChart({ title, log, lines }, steps, run) {
  const line = ([key, label], index) => lineOf(steps, key, label, lineClass(index));
  const open = run ? (step) => openStep(log, step).catch(() => {}) : () => go("list", {});
  return chart({
    title,
    lines: Object.entries(lines).map(line),
    lastStep: steps.at(-1)?.step,
    stepName: run ? "step" : "session",
    onOpen: hasEpisodes(steps) ? open : null,
  });
}

export async function curvesPage({ metric }, { run }) {
  const metrics = new Metrics(run?.name);
  await metrics.update();
  const wanted = [...CHARTS];
  if (metric) {
    const log = metric.startsWith("val/") ? "val-step" : "step";
    wanted.unshift({ title: metric, log, lines: { [metric]: "value" } });
  }

  const charts = block("charts");
  const controls = block("filters");
  const draw = () => {
    const made = wanted.map((it) => runChart(it, metrics.steps, run)).filter(Boolean);
    if (!made.length) made.push(run ? "No step has ended yet." : "No session has been scored yet.");
    charts.replaceChildren(...made);
    // Making the list anew would close it under the reader's hand.
    if (!run || !metrics.steps.length || controls.contains(document.activeElement)) return;
    controls.replaceChildren(metricChooser([metrics], metric, (key) => go("curves", { metric: key })));
    if (hasEpisodes(metrics.steps)) controls.append(hint("Click a step to open its episodes."));
  };
  draw();
  follow([metrics], charts, draw);
  const scope = "Over the last 10,000 scored sessions. A run's own curves are in rllm-train view.";
  return [run ? controls : hint(scope), charts];
}

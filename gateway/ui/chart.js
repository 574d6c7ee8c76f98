// Draws lines of figures by step.

import { block, element, number } from "./page.js";

const WIDTH = 400;
const HEIGHT = 200;
const MARGIN = { left: 52, right: 16, top: 10, bottom: 24 };
/** The style sheet has this many colours. Further lines take them again, and are dashed. */
export const COLOURS = 8;
/** A line with more points than this has no dots. */
const MOST_DOTS = 40;

/** The metrics that bound another one's 95% interval. */
const INTERVALS = { "val/accuracy": { low: "val/accuracy_low", high: "val/accuracy_high" } };

export const lineClass = (index) => `line-${index % COLOURS}${index < COLOURS ? "" : " dashed"}`;

/** Makes the line of the metric `key`. Steps that lack it have no point. */
export function lineOf(steps, key, label, className) {
  const interval = INTERVALS[key];
  const points = [];
  for (const metrics of steps) {
    if (typeof metrics[key] !== "number") continue;
    const point = { step: metrics.step, value: metrics[key] };
    if (interval && typeof metrics[interval.low] === "number") {
      point.low = metrics[interval.low];
      point.high = metrics[interval.high];
    }
    points.push(point);
  }
  return { label, className, points };
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

/** Round values that span from `low` to `high`, at least `finest` apart. */
function ticks(low, high, finest = 0) {
  const least = (high - low || 1) / 5;
  const unit = 10 ** Math.floor(Math.log10(least));
  const roundGaps = [1, 2, 5, 10].map((factor) => factor * unit);
  const gap = Math.max(finest, roundGaps.find((it) => it >= least));
  const first = Math.floor(low / gap);
  const last = Math.max(Math.ceil(high / gap - 1e-9), first + 1);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

/** The axes, which span all points and 0, with the functions that place a step and a value. */
function axesOf(points, lastStep) {
  let lowest = 0;
  let highest = 0;
  for (const point of points) {
    lowest = Math.min(lowest, point.low ?? point.value);
    highest = Math.max(highest, point.high ?? point.value);
  }
  const values = ticks(lowest, highest);
  const span = values.at(-1) - values[0];
  return {
    values,
    steps: ticks(0, lastStep, 1).filter((step) => step <= lastStep),
    x: (step) => MARGIN.left + (step / lastStep) * (WIDTH - MARGIN.left - MARGIN.right),
    y: (value) => HEIGHT - MARGIN.bottom - ((value - values[0]) / span) * (HEIGHT - MARGIN.bottom - MARGIN.top),
  };
}

function drawAxes(plot, { values, steps, x, y }) {
  for (const value of values) {
    plot.append(shape("line", { class: "grid", x1: MARGIN.left, x2: WIDTH - MARGIN.right, y1: y(value), y2: y(value) }));
    plot.append(shape("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, number(value)));
  }
  for (const step of steps) {
    plot.append(shape("text", { x: x(step), y: HEIGHT - 6, "text-anchor": "middle" }, step));
  }
}

function drawLine(plot, { className, points }, { x, y }) {
  const path = (some, field) => some.map((point) => `${x(point.step)},${y(point[field])}`).join(" ");
  const bounded = points.filter((point) => "low" in point);
  if (bounded.length) {
    const outline = `${path(bounded, "high")} ${path(bounded.toReversed(), "low")}`;
    // A band around one point has no width, so it is drawn as a bar.
    const kind = bounded.length === 1 ? "interval single" : "interval";
    plot.append(shape("polygon", { class: `${kind} ${className}`, points: outline }));
  }
  plot.append(shape("polyline", { class: className, points: path(points, "value") }));
  if (points.length > MOST_DOTS) return;
  for (const point of points) {
    plot.append(shape("circle", { class: className, cx: x(point.step), cy: y(point.value), r: 2 }));
  }
}

function legendEntry({ label, className }, point, stepName) {
  let text = `${label} ${number(point?.value)}`;
  if (point && "low" in point) text += ` (95%: ${number(point.low)} to ${number(point.high)})`;
  if (point && stepName) text += ` at ${stepName} ${point.step}`;
  return element("span", { className }, text);
}

/** Lines without points are left out, and with none left there is no chart. A click on a step calls `onOpen`. */
export function chart({ title, lines: allLines, lastStep, stepName = "step", onOpen }) {
  const lines = allLines.filter((line) => line.points.length);
  if (!lines.length) return null;
  const points = lines.flatMap((line) => line.points);
  const axes = axesOf(points, Math.max(lastStep, 1));

  const plot = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  drawAxes(plot, axes);
  for (const line of lines.toReversed()) drawLine(plot, line, axes);
  const cursor = plot.appendChild(shape("line", { class: "cursor", y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom }));

  const legend = block("legend");
  const showStep = (step) => {
    cursor.setAttribute("x1", axes.x(step));
    cursor.setAttribute("x2", axes.x(step));
    const pointOf = (line) => line.points.findLast((point) => point.step === step);
    const entries = lines.map((line) => legendEntry(line, pointOf(line)));
    legend.replaceChildren(element("span", {}, `${stepName} ${step}`), ...entries);
  };
  const showEnds = () => {
    const ends = new Set(lines.map((line) => line.points.at(-1).step));
    if (ends.size === 1) {
      showStep(lines[0].points.at(-1).step);
    } else {
      legend.replaceChildren(...lines.map((line) => legendEntry(line, line.points.at(-1), stepName)));
    }
  };
  const nearestStep = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    const pointer = ((event.clientX - left) / width) * WIDTH;
    const distance = (point) => Math.abs(axes.x(point.step) - pointer);
    return points.reduce((best, point) => (distance(point) < distance(best) ? point : best)).step;
  };
  plot.onpointermove = (event) => showStep(nearestStep(event));
  plot.onpointerleave = showEnds;
  if (onOpen) {
    plot.classList.add("opens");
    plot.onclick = (event) => onOpen(nearestStep(event));
  }
  showEnds();
  // The legend's height changes under the pointer, so it stands below the plot.
  return element("figure", { className: "card" }, element("figcaption", {}, title), plot, legend);
}

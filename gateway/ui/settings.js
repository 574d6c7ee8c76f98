// A run's settings, and those in which several runs differ.

import { block, element, hint, table } from "./page.js";
import { read } from "./server.js";

/** Adds each setting's value to `flat`, as text, under its dotted key. */
function flatten(section, prefix, flat) {
  for (const [name, value] of Object.entries(section)) {
    const isSection = value?.constructor === Object && Object.keys(value).length > 0;
    if (isSection) {
      flatten(value, `${prefix}${name}.`, flat);
    } else {
      flat.set(prefix + name, typeof value === "string" ? value : JSON.stringify(value));
    }
  }
  return flat;
}

const readSettings = async (run) => flatten(await read("settings", { run }), "", new Map());

function valueCell(text) {
  if (text === undefined) return hint("not in this run");
  return element("span", { className: text === "null" ? "value unset" : "value" }, text);
}

export async function settingsPage(_query, { run }) {
  const rows = [];
  for (const [key, text] of await readSettings(run.name)) rows.push([key, valueCell(text)]);
  return [hint("The settings in the run's config.yaml."), block("settings", table(["Setting", "Value"], rows))];
}

export async function differingSettings(runs, labels) {
  const allSettings = await Promise.all(runs.map(readSettings));
  const keys = new Set(allSettings.flatMap((settings) => [...settings.keys()]));
  const rows = [];
  for (const key of keys) {
    const texts = allSettings.map((settings) => settings.get(key));
    if (new Set(texts).size > 1) rows.push([key, ...texts.map(valueCell)]);
  }
  if (!rows.length) return hint("There are none.");
  return block("settings", table(["Setting", ...runs.map((run) => labels.get(run))], rows));
}

// Reads from the server.

import { queryString } from "./page.js";

/** A whole number in JSON that may have more digits than a JavaScript number keeps. */
const LONG_INTEGER = /[:,[]-?\d{16,}[,\]}]/;

export class KeyNeeded extends Error {}
export class ServerGone extends Error {}

/** A task's answer or a seed must be shown with all of its digits. */
function keepDigits(_key, value, context) {
  const isRounded = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
  return isRounded ? JSON.rawJSON(context.source) : value;
}

export async function read(what, query = {}, signal = null) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  let response;
  let body;
  try {
    response = await fetch(`ui/api/${what}?${queryString(query)}`, { headers, signal });
    const text = await response.text();
    body = JSON.parse(text, LONG_INTEGER.test(text) ? keepDigits : undefined);
  } catch {
    // A proxy in front of a stopped server answers, but not with JSON.
    throw new ServerGone("This page could not be loaded.");
  }
  if (response.ok) return body;
  // With no key sent, a 403 has another cause, which its message names.
  if (response.status === 401 || (response.status === 403 && key)) throw new KeyNeeded();
  throw new Error(body.error.message);
}

/** A run's metrics. Each update reads only the steps that are new. */
export class Metrics {
  steps = [];

  constructor(run) {
    this.run = run;
  }

  /** Returns whether the steps have changed. */
  async update() {
    const before = this.steps;
    const last = before.at(-1);
    // A gateway's curve is made anew each time, and has no steps to go on from.
    const newer = this.run && last ? await read("metrics", { run: this.run, from: last.step }) : [];
    // A resume may have gone back on the last step, and then everything is read again.
    const place = newer.findIndex((step) => isSame(step, last));
    if (place >= 0) {
      this.steps = before.concat(newer.slice(place + 1));
    } else {
      this.steps = await read("metrics", { run: this.run });
    }
    return this.steps.length !== before.length || !isSame(this.steps.at(-1), last);
  }
}

const isSame = (first, second) => JSON.stringify(first) === JSON.stringify(second);

const FOLLOW_MS = 2000;

/** Calls `draw` whenever one of `allMetrics` has changed, for as long as `shown` is on the page. */
export function follow(allMetrics, shown, draw) {
  const look = async () => {
    // The page itself says when the server is gone, so a read that fails is just made again.
    const changes = await Promise.all(allMetrics.map((metrics) => metrics.update().catch(() => false)));
    if (!shown.isConnected) return;
    if (changes.includes(true)) draw();
    setTimeout(look, FOLLOW_MS);
  };
  setTimeout(look, FOLLOW_MS);
}

// What all pages share: elements, links, numbers, and reads from the server.

/** Strings among `children` become text nodes. Nothing in the viewer is ever parsed as HTML. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) if (isShown(child)) made.append(child);
  return made;
}

const isShown = (child) => child !== null && child !== undefined && child !== false;

export const block = (className, ...children) => element("div", { className }, ...children);
export const badge = (text, tone = "") => element("span", { className: `badge ${tone}` }, text);

function queryString(query) {
  return new URLSearchParams(Object.entries(query).filter(([, value]) => isShown(value) && value !== "")).toString();
}

export const address = (page, query = {}) => `#${page}?${queryString(query)}`;
export const link = (page, query, ...children) => element("a", { href: address(page, query) }, ...children);

export function number(value) {
  if (typeof value !== "number") return "–";
  if (value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6)) return value.toExponential(1);
  return String(Number(value.toPrecision(Math.abs(value) < 1000 ? 3 : 6)));
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const toneOf = (value) => (value > 0 ? "good" : value < 0 ? "bad" : "");

/** `step-3` as `Step 3`, and likewise the other logs. */
export function logName(log) {
  const name = log.replace("val-", "validation at ").replace("skipped-", "skipped in ").replace("-", " ");
  return name[0].toUpperCase() + name.slice(1);
}

export class KeyNeeded extends Error {}

export async function read(what, query = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(`ui/api/${what}?${queryString(query)}`, { headers });
  const body = await response.json();
  if (response.ok) return body;
  throw new ([401, 403].includes(response.status) ? KeyNeeded : Error)(body.error.message);
}

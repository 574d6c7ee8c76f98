// What all pages share: elements, links and numbers.

/** Strings among `children` become text nodes. Nothing in the viewer is ever parsed as HTML. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) {
    if (isGiven(child)) made.append(child);
  }
  return made;
}

export const isGiven = (value) => value !== null && value !== undefined && value !== false;

export const block = (className, ...children) => element("div", { className }, ...children);
export const badge = (text, tone = "") => element("span", { className: `badge ${tone}` }, text);
export const hint = (...children) => element("p", { className: "hint" }, ...children);

/** Each of `rows` is a list of cells, as is `heads`. */
export function table(heads, rows) {
  const line = (tag, cells) => {
    const made = cells.map((cell) => element(tag, {}, cell));
    return element("tr", {}, made);
  };
  const body = rows.map((cells) => line("td", cells));
  return block("card table", element("table", {}, line("th", heads), body));
}

/** A drop-down list. `options` maps each value to its text. */
export function choice(label, options, chosen, onChoose) {
  const items = [...options].map(([value, text]) => element("option", { value, selected: value === chosen }, text));
  return element("select", { ariaLabel: label, onchange: (event) => onChoose(event.target.value) }, items);
}

export function checkbox(text, checked, onchange) {
  return element("label", {}, element("input", { type: "checkbox", checked, onchange }), text);
}

/** The page that the address names, and its query. */
export function currentPlace() {
  const [page, search] = location.hash.slice(1).split("?");
  return { page, query: Object.fromEntries(new URLSearchParams(search)) };
}

/** A query that names no run stays with the one that is being shown. */
export function queryString(query) {
  const fields = Object.entries({ run: currentPlace().query.run, ...query });
  return new URLSearchParams(fields.filter(([, value]) => isGiven(value) && value !== "")).toString();
}

export const address = (page, query = {}) => `#${page}?${queryString(query)}`;
export const link = (page, query, ...children) => element("a", { href: address(page, query) }, ...children);

export function go(page, query) {
  location.hash = address(page, query);
}

export function tab(page, query, text, isCurrent) {
  return element("a", { href: address(page, query), className: isCurrent ? "current" : "" }, text);
}

/** The links under a page of rows. `next` is where the next page starts, or null. */
export function pageLinks(page, query, next) {
  return block(
    "pages",
    Boolean(query.from) && link(page, { ...query, from: null }, "First page"),
    next !== null && link(page, { ...query, from: next }, "Next page"),
  );
}

export function number(value) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return value.toExponential(1);
  return String(Number(value.toPrecision(size < 1000 ? 3 : 6)));
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function toneOf(value) {
  if (value === 0) return "";
  return value > 0 ? "good" : "bad";
}

/** Text stays as it is, and any other value is written as JSON. */
export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

/** `step-3` as `Step 3`, and likewise the other logs. */
export function logName(log) {
  const name = log.replace("val-", "validation at ").replace("skipped-", "skipped in ").replace("-", " ");
  return name[0].toUpperCase() + name.slice(1);
}

/** Maps each run's name to what is left of it without the folders that all of them are in. */
export function runLabels(runs) {
  const paths = runs.map((name) => name.split("/"));
  const isShared = (depth) => paths.every((path) => depth < path.length - 1 && path[depth] === paths[0][depth]);
  let shared = 0;
  while (isShared(shared)) shared++;
  return new Map(runs.map((name, index) => [name, paths[index].slice(shared).join("/")]));
}

// Shows the page that the address names, and says when the server is gone.

import { comparePage } from "./compare.js";
import { curvesPage } from "./curves.js";
import { episodePage } from "./episode.js";
import { groupPage } from "./group.js";
import { listPage } from "./lists.js";
import { choice, currentPlace, element, go, runLabels, tab } from "./page.js";
import { KeyNeeded, ServerGone, read } from "./server.js";
import { settingsPage } from "./settings.js";
import { validationsPage } from "./validations.js";

const PAGES = {
  compare: comparePage,
  curves: curvesPage,
  episode: episodePage,
  group: groupPage,
  list: listPage,
  settings: settingsPage,
  validations: validationsPage,
};
const WATCH_MS = 2000;
const WATCH_TIMEOUT_MS = 10_000;

const nav = document.querySelector("nav");
const main = document.querySelector("main");
const serverNotice = document.querySelector("#server-gone");

/** Counts the pages that were asked for, so that a slow one does not replace a later one. */
let latestRequest = 0;
let awaitsServer = false;
/** What the navigation was last made from. */
let shownNavigation = null;
/** The id of the history entry whose page is shown. */
let shownEntry = null;
/** The id of the episode that is shown, if one is. */
let shownEpisode;
/** How far the page of each history entry was scrolled when it was left. */
const scrollPositions = new Map();

function pageName({ run, runs }) {
  const { page } = currentPlace();
  if (Object.hasOwn(PAGES, page)) return page;
  if (!run) return "list";
  return runs.length > 1 ? "compare" : "curves";
}

function runChooser({ run, runs }, page) {
  if (!run) return "gateway";
  if (runs.length === 1) return run.name;
  const onChoose = (name) => go(page === "settings" ? page : "curves", { run: name });
  return choice("Run", runLabels(runs), run.name, onChoose);
}

function showNavigation(overview) {
  const { run, runs, has_sessions } = overview;
  const page = pageName(overview);
  const { query } = currentPlace();
  const log = query.log ?? run?.logs[0];
  // Making it anew would close the list of runs under the reader's hand.
  const state = JSON.stringify([location.hash, run?.name, runs, has_sessions, log]);
  if (state === shownNavigation) return;
  shownNavigation = state;

  const isOfRollouts = !["compare", "curves", "settings"].includes(page);
  const isOfLog = Boolean(query.log) || page === "validations";
  const items = [
    element("strong", {}, "rllm"),
    runs?.length > 1 && tab("compare", {}, "Compare", page === "compare"),
    tab("curves", {}, "Curves", page === "curves"),
    log && tab("list", { log }, "Episodes", isOfRollouts && isOfLog),
    has_sessions && tab("list", {}, "Sessions", isOfRollouts && !isOfLog),
    run && tab("settings", {}, "Settings", page === "settings"),
    element("span", { className: "name" }, runChooser(overview, page)),
  ];
  nav.replaceChildren(...items.filter(Boolean));
}

function keyForm() {
  const input = element("input", { type: "password", placeholder: "Admin key", ariaLabel: "Admin key", pattern: "[!-~]+" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("key", input.value);
    show();
  };
  const refusal = "That is not the admin key. Enter the one that the server was started with.";
  return [
    element("h1", {}, "This needs the admin key"),
    element("form", { onsubmit }, input, element("button", {}, "Open")),
    Boolean(sessionStorage.getItem("key")) && element("p", { className: "error" }, refusal),
  ];
}

/** Returns the id of the current history entry, which gets one if it is new. */
function currentEntry() {
  if (!history.state) history.replaceState(Math.random(), "");
  return history.state;
}

async function show() {
  const request = ++latestRequest;
  scrollPositions.set(shownEntry, scrollY);
  let content;
  let failure = null;
  try {
    const overview = await read("overview");
    showNavigation(overview);
    content = await PAGES[pageName(overview)](currentPlace().query, overview);
  } catch (error) {
    failure = error;
    content = error instanceof KeyNeeded ? keyForm() : element("p", { className: "error" }, error.message);
  }
  if (request !== latestRequest) return;

  awaitsServer = failure instanceof ServerGone;
  serverNotice.hidden = !awaitsServer;
  main.replaceChildren(element("div", {}, content));
  // Another tab of the same episode opens where the reader is.
  const { id } = currentPlace().query;
  const start = id && id === shownEpisode ? scrollPositions.get(shownEntry) : 0;
  shownEpisode = id;
  shownEntry = currentEntry();
  scrollTo(0, scrollPositions.get(shownEntry) ?? start);
}

async function watchServer() {
  try {
    showNavigation(await read("overview", {}, AbortSignal.timeout(WATCH_TIMEOUT_MS)));
    serverNotice.hidden = true;
  } catch (error) {
    serverNotice.hidden = !(error instanceof ServerGone);
  }
  if (awaitsServer && serverNotice.hidden) await show();
  setTimeout(watchServer, WATCH_MS);
}

// The browser would scroll before the page has been read from the server.
history.scrollRestoration = "manual";
addEventListener("hashchange", show);
show();
setTimeout(watchServer, WATCH_MS);

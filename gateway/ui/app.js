// Shows the page that the address names.

import { episodePage, groupPage } from "./conversation.js";
import { curvesPage } from "./curves.js";
import { listPage } from "./lists.js";
import { KeyNeeded, element, link, read } from "./page.js";

const PAGES = { curves: curvesPage, list: listPage, episode: episodePage, group: groupPage };
const [nav, main] = [document.querySelector("nav"), document.querySelector("main")];
let latest = 0;

function showNavigation({ run, has_sessions }, page, query) {
  const current = page === "curves" ? "Curves" : query.log ? "Episodes" : "Sessions";
  const tab = (name, ...target) => Object.assign(link(...target, name), { className: name === current ? "current" : "" });
  nav.replaceChildren(
    element("strong", {}, "rllm"),
    tab("Curves", "curves", {}),
    ...(run?.logs.length ? [tab("Episodes", "list", { log: query.log ?? run.logs[0] })] : []),
    ...(has_sessions ? [tab("Sessions", "list", {})] : []),
    element("span", { className: "name" }, run?.name ?? "gateway"),
  );
}

function keyForm(error) {
  const input = element("input", { type: "password", placeholder: "Admin key", ariaLabel: "Admin key", pattern: "[!-~]+" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("key", input.value);
    show();
  };
  const refusal = sessionStorage.getItem("key") && element("p", { className: "error" }, `Not accepted: ${error.message}`);
  const form = element("form", { onsubmit }, input, element("button", {}, "Open"));
  return [element("h1", {}, "This needs the admin key"), form, refusal];
}

async function show() {
  const turn = ++latest;
  const [named, search] = location.hash.slice(1).split("?");
  const query = Object.fromEntries(new URLSearchParams(search));
  let content;
  try {
    const overview = await read("overview");
    const page = Object.hasOwn(PAGES, named) ? named : overview.run ? "curves" : "list";
    showNavigation(overview, page, query);
    content = await PAGES[page](query, overview);
  } catch (error) {
    content = error instanceof KeyNeeded ? keyForm(error) : element("p", { className: "error" }, error.message);
  }
  if (turn !== latest) return;
  main.replaceChildren(element("div", {}, content));
  scrollTo(0, 0);
}

addEventListener("hashchange", show);
show();

// Every page works without this script. It adds the theme switch, keyboard shortcuts, local times,
// and updates without a reload.
"use strict";

const root = document.documentElement;
const byId = (id) => document.getElementById(id);

// Read a saved preference, after saving `value` if it is given. If the browser refuses storage,
// a preference lasts only until the next page.
function preference(name, value) {
  try {
    if (value !== undefined) localStorage.setItem(name, value);
    return localStorage.getItem(name);
  } catch {
    return null;
  }
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  preference("theme", root.dataset.theme === system ? "" : root.dataset.theme);
}

async function fetchHtml(url) {
  const response = await fetch(url, { redirect: "error" });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

const openRow = () => document.querySelector(".row[aria-current]");

async function openSpan(row) {
  openRow()?.setAttribute("tabindex", "-1");
  openRow()?.removeAttribute("aria-current");
  row.setAttribute("aria-current", "true");
  row.removeAttribute("tabindex");
  row.focus();
  history.replaceState(null, "", row.href);
  try {
    const part = await fetchHtml(byId("rows").dataset.spans + row.dataset.span);
    if (row !== openRow()) return;
    byId("panel").replaceChildren(...part.body.childNodes);
    byId("panel").scrollTop = 0;
  } catch {
    if (row === openRow()) location.assign(row.href); // the full page will show the error
  }
}

function moveBy(steps) {
  const rows = [...document.querySelectorAll("a.row")];
  const row = rows[rows.indexOf(openRow()) + steps];
  if (row) openSpan(row);
}

// Reload the content, unless the reader is using the page. If the reload fails, mark the page as stale.
async function refresh() {
  const main = byId("main");
  const busy = () => main.contains(document.activeElement) || !getSelection().isCollapsed || main.dataset.edited;
  if (!document.hidden && !busy()) {
    try {
      const page = await fetchHtml(location.href);
      if (!busy()) {
        for (const tag of ["main", "footer"]) document.querySelector(tag).replaceWith(page.querySelector(tag));
      }
    } catch {
      main.classList.add("stale");
    }
  }
  scheduleRefresh();
}

function scheduleRefresh() {
  const seconds = byId("main").dataset.refresh;
  if (seconds) setTimeout(refresh, seconds * 1000);
}

document.addEventListener("click", (event) => {
  if (event.target.id === "theme") return switchTheme();
  const span = event.target.closest("a[data-span]")?.dataset.span;
  const row = span && document.querySelector(`.row[data-span="${CSS.escape(span)}"]`);
  if (!row || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  openSpan(row);
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, textarea")) return;
  const arrows = event.target.matches(".row") ? { ArrowDown: 1, ArrowUp: -1 } : {};
  const steps = { j: 1, k: -1, ...arrows }[event.key];
  if (steps && byId("rows")) moveBy(steps);
  else if (event.key === "/") byId("find")?.focus();
  else return;
  event.preventDefault();
});

document.addEventListener("input", (event) => {
  if (byId("main").contains(event.target)) byId("main").dataset.edited = "yes";
  if (event.target.name === "author") preference("author", event.target.value);
});

document.addEventListener("mouseover", ({ target }) => {
  if (target.matches("time")) target.title = new Date(target.dateTime).toLocaleString([], { timeZoneName: "short" });
});

document.addEventListener("DOMContentLoaded", () => {
  const author = document.querySelector("input[name=author]");
  if (author) author.value = preference("author") ?? "";
  if (openRow()) byId("rows").scrollTop = openRow().offsetTop - byId("rows").clientHeight / 3;
  scheduleRefresh();
});

// Set the theme before the first paint, so that the wrong theme never flashes.
root.dataset.theme = preference("theme") ?? "";

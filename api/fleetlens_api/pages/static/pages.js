// Every page works without this script. It adds the theme switch, keyboard shortcuts, local times,
// copy buttons and updates without a reload.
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

// Browsers offer the clipboard only over HTTPS and on localhost. Elsewhere, copy the selected text.
async function copy(button) {
  const text = byId(button.dataset.copy);
  try {
    await navigator.clipboard.writeText(text.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(text);
    button.textContent = document.execCommand("copy") ? "Copied" : "Copy the selected text";
  }
  setTimeout(() => (button.textContent = "Copy"), 3000);
}

// Reload the content, unless the reader is using the page. If the reload fails, mark the page as stale.
// A page with `data-waiting` is always reloaded. While it still waits for the same thing, only its
// `data-live` parts are replaced, so that its text can stay selected.
async function refresh() {
  const main = byId("main");
  const { waiting } = main.dataset;
  const inUse = () => main.contains(document.activeElement) || !getSelection().isCollapsed || main.dataset.edited;
  const busy = () => !waiting && inUse();
  if (!document.hidden && !busy()) {
    try {
      const page = await fetchHtml(location.href);
      const stillWaiting = waiting && page.querySelector("main").dataset.waiting === waiting;
      const parts = `${stillWaiting ? "[data-live]" : "main"}, footer`;
      if (!busy()) {
        const fresh = page.querySelectorAll(parts);
        document.querySelectorAll(parts).forEach((part, index) => part.replaceWith(fresh[index]));
        main.classList.remove("stale");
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
  if (event.target.dataset.copy) return copy(event.target);
  const span = event.target.closest("a[data-span]")?.dataset.span;
  const row = span && document.querySelector(`.row[data-span="${CSS.escape(span)}"]`);
  if (!row || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  // On a narrow screen the panel is below the waterfall, where a tap would seem to do nothing.
  openSpan(row).then(() => byId("panel").firstElementChild?.scrollIntoView({ block: "nearest" }));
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
  if (author && !author.value) author.value = preference("author") ?? "";
  for (const button of document.querySelectorAll("[data-copy]")) button.hidden = false;
  if (openRow()) byId("rows").scrollTop = openRow().offsetTop - byId("rows").clientHeight / 3;
  scheduleRefresh();
});

// Set the theme before the first paint, so that the wrong theme never flashes.
root.dataset.theme = preference("theme") ?? "";

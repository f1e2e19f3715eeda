// Pages are drawn by the server. This keeps them fresh, sends their forms and reads charts out.
"use strict";

const KEY = "trimtab-key";
const COPIED_MS = 2000;
const MOST_EVENTS = 500;
const main = document.querySelector("main");
const toast = document.getElementById("toast");
const reading = document.getElementById("reading");

if (/^#key=[0-9a-f]{32}$/.test(location.hash)) {
  localStorage.setItem(KEY, location.hash.slice("#key=".length));
  history.replaceState(null, "", location.pathname);
}

// A link to a job has just been made, and only this browser knows its code.
const made = document.getElementById("made");
if (made && /^#link=[\w-]+$/.test(location.hash)) {
  made.querySelector("code").textContent = `${location.origin}/shared?${location.hash.slice(1)}`;
  made.hidden = false;
  history.replaceState(null, "", location.pathname + location.search);
}

// Another tab has signed out.
addEventListener("storage", ({ key, newValue }) => key === KEY && !newValue && location.reload());

function say(text) {
  toast.textContent = text;
  toast.hidden = !text;
}
toast.addEventListener("click", () => say(""));

// Live pages

/** Changes only what differs, so that focus, selection, scrolling and open details stay. */
function morph(old, fresh) {
  if (old.isEqualNode(fresh) || old.hasAttribute?.("data-keep")) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const wantedIds = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...old.children]) if (child.id && !wantedIds.has(child.id)) child.remove();
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const twin = child.id ? [...old.children].find((each) => each.id === child.id) : next;
    if (twin?.nodeName !== child.nodeName || (twin.id ?? "") !== (child.id ?? "")) {
      old.insertBefore(child, next);
      continue;
    }
    // Moving the twin would take the focus from it, so what lies before it goes instead.
    while (next && next !== twin) next = removeAndAdvance(next);
    morph(twin, child);
    next = twin.nextSibling;
  }
  while (next) next = removeAndAdvance(next);
}

function removeAndAdvance(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

const UNREACHABLE = "The console is not answering, so this page may be out of date.";
let refreshes = 0;

async function refresh() {
  const mine = ++refreshes;
  try {
    const response = await fetch(location.href);
    if (response.status === 401) return location.reload();
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!page.querySelector("main")) throw new Error("not one of our pages");
    if (mine === refreshes) morph(main, page.querySelector("main"));
    if (toast.textContent === UNREACHABLE) say("");
  } catch {
    say(UNREACHABLE);
  }
}

async function keepFresh() {
  const started = performance.now();
  if (main.dataset.refresh && !document.hidden) await refresh();
  // A page that is slow to make is asked for less often.
  setTimeout(keepFresh, Math.max(refreshInterval(), 3 * (performance.now() - started)));
}
const refreshInterval = () => 1000 * (main.dataset.refresh ?? 1);
setTimeout(keepFresh, refreshInterval());

// Forms

function showError(form, { error, field, line }) {
  const input = field && form.querySelector(`[name="${field}"]`);
  const place = input?.closest(".field")?.querySelector(".error");
  if (!place) return say(error);
  place.textContent = line && !/^line /i.test(error) ? `Line ${line}: ${error}` : error;
  input.setAttribute("aria-invalid", "true");
  input.closest("details")?.setAttribute("open", "");
  if (line) {
    const lines = input.value.split("\n");
    const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
    input.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
    input.scrollTop = (input.scrollHeight * (line - 4)) / lines.length;
  }
  input.focus();
}

async function send(form) {
  say("");
  for (const place of form.querySelectorAll(".error")) place.textContent = "";
  for (const input of form.querySelectorAll("[aria-invalid]")) input.removeAttribute("aria-invalid");
  const response = await fetch(form.getAttribute("action"), {
    method: "POST",
    headers: { "X-Trimtab-Key": localStorage.getItem(KEY) ?? "none" },
    body: new URLSearchParams(new FormData(form)),
  });
  const answer = await response.json();
  if (answer.error) return showError(form, answer);
  if (form.getAttribute("action") === "/sign-out") localStorage.removeItem(KEY);
  if (answer.key) {
    localStorage.setItem(KEY, answer.key);
    return location.pathname === "/sign-in" ? location.replace("/") : location.reload();
  }
  return answer.next ? location.assign(answer.next) : refresh();
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  try {
    await send(form);
  } catch {
    say("The console did not answer. Look whether it was done before you try again.");
  }
  form.ariaBusy = null;
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const code = target.previousElementSibling;
  getSelection().selectAllChildren(code);
  // The clipboard API exists only on loopback and with TLS.
  const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  if (copied || document.execCommand("copy")) target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), COPIED_MS);
});

// Charts

let pointed = { chart: null, index: 0 };

function readOut(chart, choose) {
  pointed.chart?.querySelector(".cursor")?.classList.remove("shown");
  reading.hidden = !chart;
  if (!chart) return void (pointed = { chart: null, index: 0 });
  const readings = JSON.parse(chart.dataset.readings);
  const from = chart === pointed.chart ? pointed.index : readings.length;
  const index = Math.min(readings.length - 1, Math.max(0, choose(readings, from)));
  const [at, text] = readings[index];
  const [cursor, box] = [chart.querySelector(".cursor"), chart.getBoundingClientRect()];
  pointed = { chart, index };
  for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${100 * at}%`);
  cursor.classList.add("shown");
  reading.textContent = text;
  const widest = document.documentElement.clientWidth - reading.offsetWidth - 8;
  const left = box.left + at * box.width - reading.offsetWidth / 2;
  reading.style.left = `${Math.max(8, Math.min(left, widest))}px`;
  reading.style.top = `${scrollY + box.top - reading.offsetHeight - 4}px`;
}

document.addEventListener("pointermove", ({ target, clientX }) => {
  const chart = target.closest?.("[data-readings]");
  readOut(chart, (readings) => {
    const box = chart.getBoundingClientRect();
    const distances = readings.map(([at]) => Math.abs(box.left + at * box.width - clientX));
    return distances.indexOf(Math.min(...distances));
  });
});
document.addEventListener("focusout", () => readOut(null));
document.addEventListener("keydown", (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
  if (event.key === "Escape") {
    say("");
    readOut(null);
  } else if (move && event.target.matches("[data-readings]")) {
    event.preventDefault();
    readOut(event.target, (_, from) => from + move);
  }
});

// The feed of events

function followFeed(feed) {
  const problem = document.getElementById("feed-problem");
  const follow = document.getElementById("follow");
  const clock = new Intl.DateTimeFormat([], {
    month: "short", day: "numeric",
    hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
  });
  const seen = new Set();
  let source = null;
  let allClear = null;

  function add(html) {
    const row = new DOMParser().parseFromString(html, "text/html").querySelector("li");
    problem.hidden = true;
    const { id, series } = row.dataset;
    if (seen.has(id)) return;
    if (seen.add(id).size > MOST_EVENTS) seen.delete(seen.values().next().value);
    if (series) [...feed.children].find((known) => known.dataset.series === series)?.remove();
    const time = row.querySelector("time");
    if (Date.parse(time.dateTime)) time.textContent = clock.format(new Date(time.dateTime));
    feed.prepend(row);
    feed.children[MOST_EVENTS]?.remove();
  }

  function complain(text) {
    clearTimeout(allClear);
    problem.textContent = text;
    problem.hidden = false;
  }

  // A hidden tab lets go, since a browser has only six connections to a host.
  function connect() {
    source?.close();
    if (!follow.checked || document.hidden) return;
    source = new EventSource(feed.dataset.source);
    // A problem that lasts is told again just after each reconnection.
    source.addEventListener("open", () => (allClear = setTimeout(() => (problem.hidden = true), 1500)));
    source.addEventListener("row", ({ data }) => add(JSON.parse(data)));
    source.addEventListener("renew", connect);
    source.addEventListener("problem", ({ data }) => complain(JSON.parse(data)));
    source.addEventListener("error", async () => {
      if (problem.hidden) complain(UNREACHABLE);
      // The browser gives up on a refusal without saying which.
      if (source.readyState !== EventSource.CLOSED) return;
      const answer = await fetch(location.href, { method: "HEAD" }).catch(() => null);
      if (answer?.status === 401) location.reload();
    });
  }
  follow.addEventListener("change", connect);
  document.addEventListener("visibilitychange", connect);
  connect();
}

const feed = document.getElementById("feed");
if (feed) followFeed(feed);

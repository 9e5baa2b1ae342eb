import { charts } from "./charts.js";
import { legend } from "./dom.js";
import { events, parts, pools, tiles } from "./fleet.js";
import { STAGES, timeline } from "./requests.js";

const POLL_MS = 1000;
const KEY_NAME = "baton-admin-key";
const byId = (id) => document.getElementById(id);
const fill = (id, nodes) => byId(id).replaceChildren(...nodes);

let latest = null, isPaused = false;

function say(text, colour) {
  Object.assign(byId("status"), { textContent: text, className: `state ink ${colour}` });
}

function draw() {
  if (!latest) return;
  const { axis, rows } = timeline(latest.requests, latest.taken_at, byId("filter").value.trim());
  byId("model").textContent = latest.model;
  fill("tiles", tiles(latest));
  const lists = () => [...document.querySelectorAll(".workers, #parts > div")];
  const offsets = lists().map((list) => list.scrollTop);
  fill("pools", pools(latest));
  fill("parts", parts(latest));
  lists().forEach((list, index) => (list.scrollTop = offsets[index] ?? 0));
  fill("charts", charts(latest.intervals));
  fill("axis", axis);
  fill("requests", rows);
  fill("events", events(latest.events));
}

async function refresh() {
  const key = sessionStorage.getItem(KEY_NAME);
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  let response, body;
  try {
    response = await fetch("v1/activity", { headers, cache: "no-store", signal: AbortSignal.timeout(5000) });
    body = await response.json();
  } catch {
    return say("The gateway does not answer", "bad");
  }
  if (isPaused) return;
  const isLocked = response.status === 401 || response.status === 403;
  byId("login").hidden = !isLocked;
  document.querySelector("main").hidden = isLocked || !(latest || response.ok);
  if (isLocked && !key) return say("Locked", "slow");
  if (!response.ok) return say(body.error?.message ?? `HTTP ${response.status}`, "bad");
  latest = body;
  draw();
  say("Live", "local");
}

async function poll() {
  try {
    const needsKey = !byId("login").hidden;
    if (!isPaused && !document.hidden && !needsKey) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_NAME, byId("key").value.trim());
  refresh();
});
byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  byId("pause").textContent = isPaused ? "Resume" : "Pause";
  if (isPaused) say("Paused", "slow");
});
byId("filter").addEventListener("input", draw);
fill("stages", legend(STAGES));
poll();

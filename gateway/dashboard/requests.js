import { bytes, clipped, count, html, percent, seconds, span } from "./dom.js";

const NUM_ROWS = 12;
const GOOD_OUTCOMES = ["", "stop", "length", "repetition"];
const USUAL_MISSES = ["", "new_tokens"];

/** Workers' ids without their random ends, or the Helm release's name that they all start with. */
const shorten = (text) => text.replace(/-[0-9a-f]{8}\b|\b[a-z0-9-]+-(?=(prefill|decode)-)/g, "");

export const STAGES = [
  ["queue", "queued"], ["prefill", "remote prefill"], ["handoff", "on the decode worker"],
  ["decode", "streaming"], ["bad", "moved or failed"],
];

/** Rows on one time axis, and that axis's labels. */
export function timeline(all, now, filter) {
  const words = (r) => [r.request_id, r.tenant, r.trace_id, r.outcome, r.miss_reason, ...r.placements.flatMap(Object.values)];
  const matches = all.filter((r) => words(r).join(" ").toLowerCase().includes(filter.toLowerCase()));
  const shown = filter ? matches : matches.slice(0, NUM_ROWS);
  if (!shown.length) {
    const cell = html("td", "dim", filter ? "No recent request matches." : "No requests yet.");
    return { axis: [], rows: [html("tr", "", Object.assign(cell, { colSpan: 10 }))] };
  }
  const length = (r) => r.ended_seconds ?? now - r.arrived_at;
  const start = Math.min(...shown.map((r) => r.arrived_at));
  const end = Math.max(start + 0.001, ...shown.map((r) => r.arrived_at + length(r)));
  const ago = (at) => (now - at < 0.05 ? "now" : `${seconds(now - at)} ago`);
  const place = (r) => (offset) => (r.arrived_at + offset - start) / (end - start);
  return {
    axis: [html("span", "", ago(start)), html("span", "end", ago(end))],
    rows: shown.map((r) => row(r, track(r, length(r), place(r)))),
  };
}

function track(request, length, at) {
  const first = request.placements[0];
  const placed = first?.seconds ?? length;
  const answered = request.first_token_seconds ?? length;
  const isRemote = first && first.prefill_worker !== first.decode_worker;
  const prefilled = isRemote ? Math.min(request.prefilled_seconds ?? answered, answered) : placed;
  const edges = [0, placed, prefilled, answered, length];
  const parts = STAGES.slice(0, 4)
    .map(([colour, name], index) => ({ colour, name, from: edges[index], to: edges[index + 1] }))
    .filter(({ from, to }) => to - from > 0.002);
  const marks = request.placements.slice(1).map((step) => step.seconds);
  if (!GOOD_OUTCOMES.includes(request.outcome)) marks.push(length);
  const node = html("div", "track",
    ...parts.map(({ colour, from, to }) => span(colour, at(from), at(to))),
    ...marks.map((offset) => span("bad mark", at(offset), at(offset))));
  node.title = [
    ...parts.map(({ name, from, to }) => `${name}: ${seconds(to - from)}`),
    `pulled ${bytes(request.moved_bytes)} in ${seconds(request.transfer_seconds)}`,
  ].join("\n");
  return node;
}

function row(request, bar) {
  const last = request.placements.at(-1);
  const hasAnswered = request.first_token_seconds !== undefined;
  const reasons = request.placements.map((step) =>
    step.moved_because ? `moved (${step.moved_because}): ${step.reason}` : step.reason);
  const isGood = GOOD_OUTCOMES.includes(request.outcome);
  if (!isGood) reasons.push([request.outcome, request.error].filter(Boolean).join(": "));
  const reason = shorten(reasons.at(-1) ?? "waiting for a place");
  const reuse = hasAnswered ? percent(request.cached_tokens / request.prompt_tokens) : "–";
  const why = `${request.cached_tokens} tokens from ${request.source || "nowhere"}`;
  const isLoss = !USUAL_MISSES.includes(request.miss_reason);
  const labelled = (label, cell) => (cell.dataset.label = label, cell); // shown on a narrow screen
  return html("tr", "",
    clipped("td", "code dim", request.request_id.replace(/^\w*cmpl-/, ""), `${request.request_id}\n${request.trace_id}`),
    clipped("td", "tenant", request.tenant || "–"),
    labelled("prompt", html("td", "number", count(request.prompt_tokens))),
    labelled("reused", clipped("td", `number ${request.cached_tokens ? `ink ${request.source}` : "dim"}`, reuse, why)),
    labelled("miss", clipped("td", `miss ${isLoss ? "ink slow" : "dim"}`, request.miss_reason || "–")),
    labelled("answer", html("td", "number", count(request.output_tokens))),
    labelled("first token", html("td", "number", seconds(request.first_token_seconds))),
    html("td", "timeline", bar),
    html("td", "path code", ...(last ? path(last) : ["–"])),
    html("td", "reason", clipped("div", isGood ? "dim" : "ink bad", reason, reasons.join("\n"))));
}

function path({ prefill_worker: prefill, decode_worker: decode }) {
  const name = (colour, id) => clipped("span", `ink ${colour}`, shorten(id), id);
  return prefill === decode ? [name("decode", decode)] : [name("prefill", prefill), "\u00a0→ ", name("decode", decode)];
}

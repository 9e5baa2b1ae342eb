import { abridge, bytes, clipped, clock, count, html, legend, percent, seconds, span } from "./dom.js";

export function tiles({ last_minute: minute, workers }) {
  const total = (...names) => names.reduce((sum, name) => sum + (minute.counts[name] ?? 0), 0);
  const rate = (name) => (minute.seconds ? total(name) / minute.seconds : 0);
  const reused = total("local", "peer", "pool");
  const running = workers.reduce((sum, worker) => sum + (worker.role === "decode" ? worker.running : 0), 0);
  const lost = total("refused", "failed");
  const tile = (name, value, note, className = "") =>
    html("div", "panel", html("h2", "", name), html("strong", className, value), html("span", "dim", note));
  return [
    tile("Requests/min", count(60 * rate("arrived")), `${running} running now`),
    tile("Output tokens/s", count(rate("output_tokens")), `${count(total("output_tokens"))} in the last minute`),
    tile("First token", seconds(minute.first_token.p50), `median; p95 ${seconds(minute.first_token.p95)}`),
    tile("Between tokens", seconds(minute.inter_token.p50), `median; p95 ${seconds(minute.inter_token.p95)}`),
    tile("Prompt reused", percent(reused / (reused + total("computed"))), `${bytes(total("moved_bytes"))} moved`, "ink local"),
    tile("Refused or failed", count(lost), `${total("failed")} failed, ${total("moves")} failovers`, lost ? "ink bad" : ""),
  ];
}

export function pools({ pools: sizes, workers }) {
  const panels = sizes.map((size) => {
    const load = size.ready ? `, ${percent(size.demand / size.ready)} loaded (${size.limited_by.replace("_", "-")})` : "";
    const members = workers.filter((worker) => worker.role === size.role);
    return pool(size.role, `${size.ready} ready, ${size.wanted} wanted${load}`, members);
  });
  const others = workers.filter((worker) => !sizes.some((size) => size.role === worker.role));
  return others.length ? [...panels, pool("connecting", "no answer yet", others)] : panels;
}

function pool(role, summary, members) {
  const troubledFirst = members.toSorted((a, b) => (a.state === "ready") - (b.state === "ready"));
  return html("div", `panel pool-of ${role}`,
    html("div", "title",
      html("h2", "ink", role), html("span", "dim", summary),
      html("span", "legend", ...legend([["used", "in use"], ["parked", "parked"], ["host", "host tier"]]))),
    html("div", "workers", ...(members.length ? troubledFirst.map(card) : [html("span", "dim", "No workers.")])));
}

function card(worker) {
  const used = worker.used_bytes / (worker.capacity_bytes || 1);
  const parked = Math.min(1, used + worker.parked_bytes / (worker.capacity_bytes || 1));
  const memory = `${bytes(worker.used_bytes)} + ${bytes(worker.parked_bytes)} of ${bytes(worker.capacity_bytes)}`;
  const weights = worker.traits.weights ?? "";
  const host = `${bytes(worker.host_used_bytes)} of ${bytes(worker.host_capacity_bytes)}`;
  return html("div", "worker",
    html("div", "line",
      clipped("span", "code name", worker.id, `${worker.id} at ${worker.address}`),
      html("span", `state ink ${worker.state === "ready" ? "local" : "slow"}`, worker.state)),
    html("div", "track memory", span("used", 0, used), span("parked", used, parked)),
    html("div", "line dim",
      html("span", "", `${worker.running} running`),
      clipped("span", "", memory, `${bytes(worker.leased_bytes)} leased for transfers`)),
    html("div", "track memory", span("host", 0, worker.host_used_bytes / (worker.host_capacity_bytes || 1))),
    html("div", "line dim",
      clipped("span", "", weights && `weights ${abridge(weights)}`, weights),
      html("span", "", worker.host_capacity_bytes ? `host ${host}` : "no host tier")),
    ...(worker.detail ? [html("div", "detail ink slow", abridge(worker.detail))] : []));
}

export function parts({ gateways, routers, stores }) {
  const lists = [["Gateways", gateways], ["Routers", routers], ["Stores", stores]];
  return lists.map(([title, members]) =>
    html("div", "", html("h2", "", title), ...(members.length ? members.map(part) : [html("span", "dim", "None.")])));
}

function part(one) {
  const memory = `${bytes(one.used_bytes)} of ${bytes(one.capacity_bytes)}`;
  const onSsd = one.ssd_used_bytes ? `, ${bytes(one.ssd_used_bytes)} on SSD` : "";
  const load = { gateway: "", router: `${one.running} running`, master: `master${onSsd}`, store: memory };
  const isReady = one.state === "ready";
  return html("div", "part line",
    clipped("span", "code", one.address),
    html("span", "dim", isReady ? load[one.role] ?? "" : ""),
    html("span", `state ink ${isReady ? "local" : "bad"}`, one.state));
}

export const events = (all) =>
  all.slice(0, 9).map((event) =>
    html("li", "", html("time", "code dim", clock(event.happened_at)), clipped("span", "", event.text)));

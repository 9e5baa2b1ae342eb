// Every node is built here, and strings only ever become text. The page's policy forbids the rest.

export function html(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Text that may be cut short, with the whole of it as a tooltip. */
export function clipped(tag, className, text, whole = text) {
  return Object.assign(html(tag, `clipped ${className}`, text), { title: whole });
}

export function span(className, from, to) {
  const node = html("i", className);
  node.style.left = `${100 * from}%`;
  node.style.width = `${100 * (to - from)}%`;
  return node;
}

export const legend = (entries) =>
  entries.map(([colour, name]) => html("span", "", html("i", colour), name));

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const digits = (value) => String(Number(value.toPrecision(3)));

/** Digests keep their first eight digits. */
export const abridge = (text) => text.replace(/\b([0-9a-f]{8})[0-9a-f]{8,}\b/g, "$1");

export const count = (value) => compact.format(value < 1 ? Number(value.toFixed(2)) : value);
export const percent = (share) => (Number.isFinite(share) ? `${Math.round(100 * share)}%` : "–");
export const clock = (at) => new Date(1000 * at).toLocaleTimeString("en-GB");

export function seconds(value) {
  if (value === undefined) return "–";
  return value < 0.9995 ? `${digits(1000 * value)}\u00a0ms` : `${digits(value)}\u00a0s`;
}

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return `${digits(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

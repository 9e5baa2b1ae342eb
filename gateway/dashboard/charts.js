import { clock, count, html, legend, seconds, svg } from "./dom.js";

const WIDTH = 340, HEIGHT = 128, LEFT = 46, TOP = 8, BOTTOM = HEIGHT - 18;

const rate = (name) => (interval) => (interval.counts[name] ?? 0) / interval.seconds;
const quantiles = (stage, colour) => [
  { name: "p95", colour: "slow", value: (interval) => interval[stage].p95 },
  { name: "median", colour, value: (interval) => interval[stage].p50 },
];
const CHARTS = [
  { title: "First token", format: seconds, series: quantiles("first_token", "prefill") },
  { title: "Between tokens", format: seconds, series: quantiles("inter_token", "decode") },
  {
    title: "Prompt tokens/s",
    format: count,
    isStacked: true,
    series: ["local", "peer", "pool", "computed"].map((name) => ({ name, colour: name, value: rate(name) })),
  },
  {
    title: "Output tokens/s",
    format: count,
    isStacked: true,
    series: [{ name: "all streams", colour: "decode", value: rate("output_tokens") }],
  },
];

export const charts = (intervals) =>
  CHARTS.map((chart) =>
    html("div", "panel",
      html("h2", "", chart.title),
      plot(chart, intervals),
      html("span", "legend", ...legend(chart.series.map((one) => [one.colour, one.name])))));

function plot({ title, format, series, isStacked }, intervals) {
  const rows = intervals.map((interval) => series.map((one) => one.value(interval)));
  const tops = rows.map((row) => (isStacked ? row.reduce((a, b) => a + b) : row[0] ?? 0));
  const highest = roundUp(Math.max(0, ...tops));
  const slot = (WIDTH - LEFT) / Math.max(intervals.length, 20);
  const x = (index) => WIDTH - slot * (intervals.length - index);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / highest;
  const box = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });

  for (const level of [0, highest / 2, highest]) {
    box.append(
      svg("line", { class: "grid", x1: LEFT, x2: WIDTH, y1: y(level), y2: y(level) }),
      svg("text", { x: LEFT - 6, y: y(level) + 3, "text-anchor": "end" }, level ? format(level) : "0"));
  }
  if (intervals.length) {
    const end = intervals.at(-1).ended_at;
    const start = intervals.length < 20 ? end - 20 * intervals[0].seconds : intervals[0].ended_at;
    box.append(
      svg("text", { x: LEFT, y: HEIGHT - 3 }, clock(start)),
      svg("text", { x: WIDTH, y: HEIGHT - 3, "text-anchor": "end" }, clock(end)));
  }
  box.append(...(isStacked ? bars : lines)(series, rows, x, y, slot));
  rows.forEach((row, index) => {
    const values = series.map((one, column) => `${one.name}: ${format(row[column])}`);
    const tip = svg("title", {}, [clock(intervals[index].ended_at), ...values].join("\n"));
    box.append(svg("rect", { class: "hover", x: x(index), y: TOP, width: slot, height: BOTTOM - TOP }, tip));
  });
  return box;
}

function bars(series, rows, x, y, slot) {
  return rows.flatMap((row, index) => {
    let below = 0;
    return row.map((value, column) => {
      below += value;
      const size = { width: 0.8 * slot, height: y(0) - y(value) };
      return svg("rect", { class: `bar ${series[column].colour}`, x: x(index) + 0.1 * slot, y: y(below), ...size });
    });
  });
}

/** An interval in which nothing was measured leaves a gap. */
function lines(series, rows, x, y, slot) {
  return series.map((one, column) => {
    const steps = rows.map((row, index) => {
      if (row[column] === undefined) return "";
      const point = `${x(index) + slot / 2} ${y(row[column])}`;
      return rows[index - 1]?.[column] === undefined ? `M${point}h0` : `L${point}`;
    });
    return svg("path", { class: `line ${one.colour}`, d: steps.join("") });
  });
}

function roundUp(value) {
  if (!value) return 1;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= value * 0.999);
}

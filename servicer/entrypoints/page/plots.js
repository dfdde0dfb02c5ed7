// The plots of throughput and first-token time.

const RECENT_S = 10;

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((factor) => power * factor >= value);
}

// A plot's grid lines and labels, with the edges and the vertical scale of its area.
function plotFrame(canvas, ceiling, label, start, end) {
  const [left, right, top, bottom] = [48, canvas.clientWidth, 8, canvas.clientHeight - 18];
  const y = (value) => bottom - ((bottom - top) * value) / ceiling;
  const shapes = [0, ceiling / 2, ceiling].flatMap((level) => [
    svg("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
    svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, level ? label(level) : "0"),
  ]);
  shapes.push(
    svg("text", { x: left, y: bottom + 16 }, start),
    svg("text", { x: right, y: bottom + 16, "text-anchor": "end" }, end),
  );
  return { left, right, bottom, y, shapes };
}

function drawPlot(figure, values, { step, least, label, filled }) {
  const canvas = figure.querySelector(".canvas");
  const ceiling = roundUp(Math.max(least, ...values));
  const start = `${duration(values.length * step)} ago`;
  const { left, right, bottom, y, shapes } = plotFrame(canvas, ceiling, label, start, "now");
  const x = (index) => left + ((right - left) * index) / (values.length - 1);
  const points = values.flatMap((value, index) => (value === null ? [] : [[x(index), y(value)]]));
  if (filled) {
    shapes.push(
      svg("polygon", { class: "area", points: [[left, bottom], ...points, [right, bottom]] }),
      svg("polyline", { class: "curve", points }),
    );
  } else {
    shapes.push(...points.map(([cx, cy]) => svg("circle", { cx, cy, r: 2.25 })));
  }
  show(canvas, [svg("svg", { "aria-hidden": true }, ...shapes)]);
}

function headline(figure, value, unit) {
  say(figure.querySelector("b"), value);
  say(figure.querySelector("span"), unit);
}

function showPlots({ step_s: step, tokens_per_s: rates, time_to_first_token_s: waits }) {
  const recent = rates.slice(-RECENT_S / step);
  const rate = recent.reduce((sum, value) => sum + value) / recent.length;
  headline($("#throughput"), rate ? speed(rate) : "0", "tokens/s");
  drawPlot($("#throughput"), rates, { step, least: 10, label: whole, filled: true });
  headline($("#first-token"), duration(waits.findLast((wait) => wait !== null) ?? null), "latest");
  drawPlot($("#first-token"), waits, { step, least: 0.1, label: duration, filled: false });
}

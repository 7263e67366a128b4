// Draws each `data-chart` (see charts.py) with uPlot.

const REACH = 24; // pixels from a point within which its note shows
const DASHES = [[], [7, 4], [2, 3], [9, 3, 2, 3], [14, 5]];
// Each marker is a regular polygon: its glyph in the legend, its corners and its turn.
const MARKERS = [["●", 16, 0], ["■", 4, 0.125], ["▲", 3, -0.25], ["◆", 4, 0], ["▶", 3, 0], ["◀", 3, 0.5]];
const LOSS_MARKER = ["▼", 3, 0.25];

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const label = (value) => value?.toLocaleString("en", { maximumSignificantDigits: 6 }) ?? "";
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** Gives each series a colour, and a marker or dashes of its own. */
function dressed(series) {
  let [markers, lines] = [0, 0];
  return series.map((one) => {
    const marked = one.style === "points";
    const marker = marked && (one.tone === "loss" ? LOSS_MARKER : MARKERS[markers++ % MARKERS.length]);
    const dash = one.style === "rule" ? DASHES[1] : one.style === "line" ? DASHES[lines++ % DASHES.length] : [];
    return { ...one, marker, dash, colour: colour(one.tone ?? `series-${((markers - 1) % 4) + 1}`) };
  });
}

function scale(values, axis) {
  const [into, back] = axis.log ? [Math.log, Math.exp] : [Number, Number];
  const [low, high] = [into(Math.min(...values)), into(Math.max(...values))];
  const margin = (high - low) * 0.05 || Math.abs(high) * 0.05 || 1;
  const range = [back(low - margin), back(high + margin)];
  return { time: false, distr: axis.log ? 3 : 1, log: axis.log ?? 10, range: () => range };
}

/** The densest round ticks that leave room for their labels. */
function logTicks(base, low, high, room) {
  const ladders = base === 2 ? [[1]] : [[1, 1.5, 2, 3, 4, 5, 7], [1, 2, 5], [1, 3], [1]];
  const powers = Array.from({ length: 60 }, (_, exponent) => base ** (exponent - 10));
  const fitting = ladders.map((steps) =>
    powers.flatMap((power) => steps.map((step) => step * power)).filter((tick) => low <= tick && tick <= high),
  );
  const ticks = fitting.find((ladder) => ladder.length <= room) ?? fitting.at(-1);
  return ticks.filter((_, index) => index % Math.ceil(ticks.length / room) === 0);
}

function axis({ label: title, log }, pixels) {
  const font = `12px ${getComputedStyle(document.body).fontFamily}`;
  return {
    label: title,
    font,
    labelFont: font,
    labelSize: 18,
    stroke: colour("muted"),
    grid: { stroke: colour("grid"), width: 1 },
    ticks: { show: false },
    filter: (_, ticks) => ticks,
    values: (_, ticks) => ticks.map(label),
    ...(log && { splits: (_plot, _axis, low, high) => logTicks(log, low, high, pixels / 45) }),
  };
}

function paint(plot, { style, points, marker, dash, colour }) {
  const { ctx, bbox } = plot;
  const places = points.map(([x, y]) => [plot.valToPos(x, "x", true), plot.valToPos(y, "y", true)]);
  const radius = (points.length > 300 ? 2.5 : 4.5) * devicePixelRatio;
  ctx.save();
  Object.assign(ctx, { strokeStyle: colour, fillStyle: colour, lineWidth: 1.75 * devicePixelRatio });
  ctx.setLineDash(dash.map((length) => length * devicePixelRatio));
  ctx.beginPath();
  if (style === "rule") for (const x of [bbox.left, bbox.left + bbox.width]) ctx.lineTo(x, places[0][1]);
  else if (style !== "points")
    places.forEach(([x, y], index) => {
      if (style === "steps" && index) ctx.lineTo(x, places[index - 1][1]);
      if (style === "bars" && index % 2 === 0) ctx.moveTo(x - 3 * devicePixelRatio, y); // one M still has a length
      ctx.lineTo(style === "bars" && index % 2 ? x + 3 * devicePixelRatio : x, y);
    });
  ctx.stroke();
  for (const [x, y] of marker ? places : []) {
    const [, corners, turn] = marker;
    const size = radius * (0.8 + 6 / corners ** 2);
    ctx.beginPath();
    for (let corner = 0; corner < corners; corner++) {
      const angle = 2 * Math.PI * (turn + corner / corners);
      ctx.lineTo(x + size * Math.cos(angle), y + size * Math.sin(angle));
    }
    ctx.fill();
  }
  ctx.restore();
}

function legend(series) {
  const caption = element("figcaption");
  for (const { label, marker, dash, colour } of series) {
    const key = element("i", { textContent: marker ? marker[0] : "" });
    key.style.color = colour;
    if (!marker) {
      const stops = [0, ...(dash.length ? dash : [1])].map((_, i, all) => all.slice(0, i + 1).reduce((a, b) => a + b));
      const bands = stops.slice(1).map((end, i) => `${i % 2 ? "transparent" : colour} ${stops[i]}px ${end}px`);
      Object.assign(key, { className: "stroke" }).style.background = `repeating-linear-gradient(90deg, ${bands})`;
    }
    caption.appendChild(element("span")).append(key, label);
  }
  return caption;
}

/** Shows the note of the nearest point, and follows its link on a click. */
function annotate(plot, points) {
  const tip = plot.over.appendChild(element("div", { className: "tip", hidden: true }));
  let nearest;
  plot.over.onpointermove = ({ offsetX, offsetY }) => {
    const distance = ([x, y]) => Math.hypot(plot.valToPos(x, "x") - offsetX, plot.valToPos(y, "y") - offsetY);
    [nearest] = points.filter((point) => distance(point) < REACH).sort((a, b) => distance(a) - distance(b));
    Object.assign(tip, { hidden: !nearest, textContent: nearest?.[2] });
    tip.style.translate = `calc(${offsetX}px - ${(100 * offsetX) / plot.over.clientWidth}%) ${offsetY + 14}px`;
    plot.over.style.cursor = nearest?.[3] ? "pointer" : "";
  };
  plot.over.onpointerleave = () => (tip.hidden = true);
  plot.over.onclick = () => nearest?.[3] && location.assign(nearest[3]);
}

const plots = new Map();

function draw(figure) {
  const chart = JSON.parse(figure.dataset.chart);
  const series = dressed(chart.series.filter((one) => one.points.length));
  const points = series.flatMap((one) => one.points);
  const [xs, ys] = [0, 1].map((index) => points.map((point) => point[index]));
  const caption = legend(series);
  plots.get(figure)?.destroy();
  figure.replaceChildren(caption);
  const [width, height] = [figure.clientWidth, figure.clientHeight - caption.offsetHeight - 4];
  const options = {
    width,
    height,
    scales: { x: scale(xs, chart.x), y: scale(ys, chart.y) },
    axes: [{ ...axis(chart.x, width * 0.7), size: 26 }, axis(chart.y, height * 1.3)],
    // uPlot's own series share their x values, which scattered trials do not. It keeps the frame, and `paint` the rest.
    series: [{}, { paths: () => null, points: { show: false } }],
    hooks: { draw: [(plot) => series.forEach((one) => paint(plot, one))] },
    legend: { show: false },
    cursor: { show: false },
  };
  const corners = [xs, ys].map((values) => [Math.min(...values), Math.max(...values)]);
  plots.set(figure, new uPlot(options, corners, figure));
  annotate(plots.get(figure), points.filter((point) => point[2]));
  figure.append(caption);
}

function drawAll() {
  for (const [figure, plot] of plots) if (!figure.isConnected && plots.delete(figure)) plot.destroy();
  document.querySelectorAll("[data-chart]").forEach(draw);
}

drawAll();
addEventListener("resize", drawAll);
addEventListener("htmx:afterSwap", drawAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);

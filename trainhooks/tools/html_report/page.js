"use strict";

const { axis, runs } = JSON.parse(document.getElementById("data").textContent);
const all = (selector) => [...document.querySelectorAll(selector)];
const tone = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const count = (number) => number.toLocaleString("en");
const switches = all(".runs input");

// The marks lie in rows above the curve: one for saves and one for stops, or one for each of several runs.
const MARKS = {
  save: { symbol: "line-ns-open", size: 7, row: 0 },
  ranked: { symbol: "line-ns-open", size: 7, row: 0 },
  best: { symbol: "star", size: 12, row: 0 },
  preempted: { symbol: "triangle-down", size: 10, row: 1, isStop: true },
  lost: { symbol: "square", size: 8, row: 1, isStop: true },
  failed: { symbol: "diamond", size: 9, row: 1, isStop: true },
  rollback: { symbol: "triangle-left", size: 11, row: 1, isStop: true },
};
const ENDINGS = { lost: "died without a word", rollback: "stopped to roll back" };
const CHARTS_AT_ONCE = 8;
const MOST_LINES = 40;
const MOST_ROWS = 5;

// Plotly reads tags, %{fields} and $maths$ in any text. It shows a character reference as the character.
function asText(text) {
  const lines = text.split("\n").flatMap((line) => line.match(/.{1,70}(?: |$)|.{1,70}/gu) ?? []);
  const shown = lines.length > 8 ? [...lines.slice(0, 8), "…"] : lines;
  return shown.map((line) => line.replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`)).join("<br>");
}

function layoutWith(parts) {
  const grid = { gridcolor: "#edf0f4", zeroline: false, automargin: true };
  return {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: tone("faint") },
    hoverlabel: { bgcolor: "white", align: "left", font: { color: tone("ink"), size: 12 } },
    margin: { l: 48, r: 30, t: 4, b: 30 },
    modebar: { orientation: "v", bgcolor: "white" },
    showlegend: false,
    hovermode: "closest",
    ...parts,
    xaxis: { ...grid, ...parts.xaxis },
    yaxis: { ...grid, ...parts.yaxis },
  };
}

function points(x, y, texts, marker, more = {}) {
  return { x, y, hovertext: texts.map(asText), hoverinfo: "text", mode: "markers", marker, cliponaxis: false, ...more };
}

function curveTraces(run, metric, isAlone, ownRow) {
  const curve = run.curves[metric];
  const title = runs.length > 1 ? `${run.name}\n` : "";
  const hover = (what) => `${title && `${asText(run.name)}<br>`}${axis} %{x:,d}<br>${what}<b>%{y:.6~g}</b><extra></extra>`;
  const isThinned = curve.mean_x.length > 0;
  // A line does not show a value that has no neighbour.
  const dots = curve.y.map((_, at) => (curve.y[at - 1] == null && curve.y[at + 1] == null) || curve.y.length <= 60);
  const traces = [
    {
      name: "values",
      x: curve.x,
      y: curve.y,
      mode: dots.includes(true) ? "lines+markers" : "lines",
      marker: { size: dots.map((dot) => (dot ? 5 : 0)), opacity: 1, line: { width: 0 } },
      line: { color: run.colour, width: curve.x.length > 200 ? 1 : 1.8, simplify: false },
      opacity: isThinned ? 0.5 : isAlone ? 1 : 0.85,
      hovertemplate: hover(""),
    },
  ];
  if (isThinned) {
    const line = { color: run.colour, width: 1.8 };
    traces.push({ name: "mean", x: curve.mean_x, y: curve.mean_y, mode: "lines", line, hovertemplate: hover("mean ") });
  }
  const told = ({ value, first, last, count: many }) =>
    `${title}${value} at ${axis} ${count(first)}` + (many > 1 ? `\nAnd ${count(many - 1)} more up to ${count(last)}.` : "");
  const cross = { symbol: "x", size: 10, color: tone("failed") };
  const holes = curve.holes.map((hole) => hole.first);
  traces.push(points(holes, holes.map(() => -1), curve.holes.map(told), cross, { name: "holes", yaxis: "y2" }));

  for (const [kind, { symbol, size, row }] of Object.entries(MARKS)) {
    const marks = run.marks.filter((mark) => mark.kind === kind);
    const x = marks.map((mark) => mark.x);
    const texts = marks.map((mark) => `${title}${axis} ${count(mark.x)}\n${mark.text}`);
    const marker = { symbol, size, color: isAlone ? tone(kind) : run.colour };
    traces.push(points(x, x.map(() => (isAlone ? row : ownRow)), texts, marker, { name: kind, yaxis: "y2" }));
    if (kind === "best" && run.ranking === metric && Number.isFinite(Number(run.score))) {
      const star = { ...marker, size: 15, line: { color: "white", width: 1 } };
      traces.push(points(x, x.map(() => Number(run.score)), texts, star, { name: "score" }));
    }
  }
  return traces.filter((trace) => trace.x.length);
}

function stopShapes(run) {
  const stops = run.marks.filter((mark) => MARKS[mark.kind].isStop);
  return (stops.length > MOST_LINES ? [] : stops).flatMap(({ kind, x, until }) => {
    const across = { yref: "paper", y0: 0, y1: 0.93, x0: x, layer: "below" };
    const line = { ...across, type: "line", x1: x, line: { color: tone(kind), width: 1, dash: "dot" } };
    const undone = { ...across, type: "rect", x1: until, fillcolor: tone(kind), opacity: 0.09, line: { width: 0 } };
    return until === null ? [line] : [line, undone];
  });
}

function curveFigure(chart) {
  const metric = Number(chart.dataset.metric);
  const chosen = runs.filter((_, at) => switches[at]?.checked ?? true);
  const shown = chosen.filter((run) => metric in run.curves);
  const hasHoles = shown.some((run) => run.curves[metric].holes.length);
  const isLog = chart.closest("figure").querySelector("input").checked;
  // Every chart has the same span, so that the marks line up from one to the next.
  const ends = chosen.flatMap(({ curves, marks }) => [
    ...Object.values(curves).map((curve) => curve.x.at(-1)),
    ...marks.map((mark) => mark.until ?? mark.x),
  ]);
  const end = ends.reduce((most, x) => Math.max(most, x), 1);
  const rows = Math.min(Math.max(shown.length, 2), MOST_ROWS);
  const top = 1 - 0.055 * (rows + hasHoles);
  const layout = layoutWith({
    xaxis: { title: { text: axis, standoff: 4 }, range: [-0.02 * end, 1.02 * end], ...(end < 6 && { dtick: 1 }) },
    yaxis: { domain: [0, top - 0.01], type: isLog ? "log" : "linear", exponentformat: "e" },
    yaxis2: { domain: [top, 1], range: [-0.5 - hasHoles, rows - 0.5], visible: false, fixedrange: true },
    shapes: shown.length === 1 ? stopShapes(shown[0]) : [],
  });
  return [shown.flatMap((run, at) => curveTraces(run, metric, shown.length === 1, rows - 1 - (at % rows))), layout];
}

// Each launch climbs from the step at which it began. The dotted line between two is the wait, and drops where work was undone.
function timelineFigure(chart) {
  const { launches, colour } = runs[chart.dataset.run];
  const line = (pieces, style) => ({
    x: pieces.flatMap((piece) => [...piece.map(([time]) => time), null]),
    y: pieces.flatMap((piece) => [...piece.map(([, place]) => place), null]),
    mode: "lines",
    line: style,
    hoverinfo: "skip",
  });
  const waits = launches.slice(1).map(({ times, from }, at) => {
    const before = launches[at];
    return [[before.times[2], before.to], [times[0], before.to], [times[0], from]];
  });
  const texts = launches.map(
    ({ number, from, to, ending, cause }) =>
      `Launch ${number}: ${axis} ${count(from)} to ${count(to)}\n${ENDINGS[ending] ?? ending}${cause ? `: ${cause}` : ""}`,
  );
  const marker = {
    symbol: launches.map(({ ending }) => MARKS[ending]?.symbol ?? "circle"),
    color: launches.map(({ ending }) => tone(ending)),
    size: 12,
    line: { color: "white", width: 1 },
  };
  const isFew = launches.length <= MOST_LINES;
  const numbers = { mode: "markers+text", text: launches.map(({ number }) => `${number}`), textposition: "top center" };
  const traces = [
    line(waits, { color: tone("save"), width: 1.2, dash: "dot" }),
    line(launches.map(({ times, from }) => [[times[0], from], [times[1], from]]), { color: "#e9a23b", width: 3 }),
    line(launches.map(({ times, from, to }) => [[times[1], from], [times[2], to]]), { color: colour, width: 3 }),
    points(launches.map(({ times }) => times[2]), launches.map(({ to }) => to), texts, marker, { name: "endings", ...(isFew && numbers) }),
  ];
  const shapes = (isFew ? launches : []).map(({ times }) => ({
    type: "rect", yref: "paper", x0: times[0], x1: times[2], y0: 0, y1: 1,
    layer: "below", fillcolor: colour, opacity: 0.06, line: { width: 0 },
  }));
  const margin = { l: 48, r: 30, t: 18, b: 36 };
  return [traces, layoutWith({ xaxis: { type: "date", showgrid: false }, yaxis: { title: { text: axis } }, shapes, margin })];
}

function draw(chart) {
  const [traces, layout] = "metric" in chart.dataset ? curveFigure(chart) : timelineFigure(chart);
  // The buttons are named one by one, since Plotly's own choice includes one that uploads the chart.
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]] };
  return Plotly.newPlot(chart, traces, layout, config);
}

async function loadPlotly() {
  const packed = atob(document.getElementById("plotly").textContent);
  const bytes = new Uint8Array(packed.length);
  for (let at = 0; at < packed.length; at++) bytes[at] = packed.charCodeAt(at);
  const unpacked = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(unpacked).text();
  document.head.append(script);
}

async function start() {
  await loadPlotly();
  // A run may have hundreds of metrics, so a chart is drawn once it comes near the window.
  const stale = new Set();
  const refresh = (chart) => stale.delete(chart) && draw(chart);
  const watcher = new IntersectionObserver(
    (entries) => entries.forEach((entry) => entry.isIntersecting && refresh(entry.target)),
    { rootMargin: "600px" },
  );
  const redraw = (charts) => {
    for (const chart of charts) {
      stale.add(chart);
      watcher.unobserve(chart);
      watcher.observe(chart);
    }
  };
  const visible = () => all(".chart").filter((chart) => !chart.closest("details:not([open])"));
  redraw(all(".chart"));
  await Promise.all(visible().slice(0, CHARTS_AT_ONCE).map(refresh));

  addEventListener("beforeprint", () => visible().forEach(refresh));
  for (const box of switches) box.onchange = () => redraw(all("figure .chart"));
  for (const box of all("figure input")) box.onchange = () => redraw([box.closest("figure").querySelector(".chart")]);
  for (const link of all(".runs a")) link.onclick = () => void (document.querySelector(link.hash).open = true);
  for (const button of all("[data-only]")) {
    button.onclick = () => {
      switches.forEach((box, at) => (box.checked = [`${at}`, "all"].includes(button.dataset.only)));
      redraw(all("figure .chart"));
    };
  }
}

start()
  .catch((error) => {
    Object.assign(document.getElementById("failure"), { hidden: false, textContent: `The charts could not be drawn. ${error}` });
  })
  .finally(() => document.body.classList.add("drawn"));

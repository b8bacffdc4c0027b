// The report's plots. Each function returns plotly's traces and layout for the rows that are shown.

const COLOURS = ["#d9480f", "#1971c2", "#2f9e44", "#9c36b5", "#b08800"];
const SHADES = ["#08306b", "#2171b5", "#6baed6", "#b5d4e9", "#dde3e9"]; // from best to worst
const GREY = "#c3c8ce";
const MANY = 400; // a browser slows down with more markers than this in each plot

// plotly reads tags and entities in any text, so users' text goes through here.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;")
  .replaceAll(">", "&gt;").replaceAll("%{", "%&#123;");
const axis = (title, more) => ({ title: { text: plain(title), standoff: 6 }, automargin: true,
  zeroline: false, gridcolor: "#eef0f2", exponentformat: "e", ...more });
const named = (names) => ({ tickvals: names.map((_, n) => n), range: [-0.5, names.length - 0.5],
  ticktext: names.map((name) => plain(name.length > 28 ? `…${name.slice(-27)}` : name)) });
const wrapped = (key) => key.match(/[^.]{1,13}(?:\.|$)|[^.]{1,12}_|.{1,13}/gsu).map(plain).join("<br>");
const byText = new Intl.Collator("en", { numeric: true }).compare;
const isCutShort = (row) => row.status === "pruned" || row.status === "paused";
const keysOf = (group) => group.columns.filter((column) => column.scale);

// The text that appears under the pointer.
function label(group, row, keys = keysOf(group).slice(0, 6)) {
  const lines = [group.columns[1], ...keys].filter((column) => row.cells[column.index] !== "")
    .map((column) => plain(`${column.name}: ${row.cells[column.index]}`));
  const status = row.status === "completed" ? "" : `, ${row.status}`;
  return [`<b>${plain(row.cells[0])}</b>${plain(status)}`, ...lines].join("<br>");
}

// Returns markers for the rows' scores, and a function that finds the rows in a box. Of many rows,
// the best are drawn with a sample of the rest, which the golden ratio keeps off a grid's period.
function markers(group, all, x, keys) {
  const y = (row) => row.numbers[1], isTop = (row) => row.standing && row.standing <= MANY / 8;
  const rows = all.filter((row, n) => (n * 0.618034) % 1 < MANY / all.length || isTop(row));
  const isIn = (value, ends) => value !== null && value >= Math.min(...ends) && value <= Math.max(...ends);
  const kinds = [
    ["pruned, at its last score", isCutShort, { color: "#8c959f", symbol: "circle-open", size: 6 }],
    ["completed", (row) => row.rank > 1, { color: `${COLOURS[1]}a6`, size: 7 }],
    ["best", (row) => row.rank === 1, { color: COLOURS[0], symbol: "star", size: 12 }],
  ];
  const traces = kinds.map(([name, belongs, marker]) => {
    const own = rows.filter(belongs);
    return { name, marker, mode: "markers", x: own.map(x), y: own.map(y), hoverinfo: "text",
      text: own.map((row) => label(group, row, keys)) };
  }).filter((trace) => trace.x.length);
  return [traces, (box) => all.filter((row) => isIn(x(row), box.x) && isIn(y(row), box.y))];
}

// A few diverged scores would flatten all others, so a loss that spans decades gets a log axis.
function scoreAxis(name, values) {
  const sorted = values.filter((value) => value !== null).sort((a, b) => a - b);
  const isLog = sorted[0] > 0 && sorted.at(-1) > 100 * sorted[0];
  return axis(name, isLog ? { type: "log", dtick: sorted.at(-1) > 1e7 * sorted[0] ? null : 1 } : {});
}

function progressPlot(group, rows) {
  const total = group.rows.reduce((sum, row) => sum + row.seconds, 0);
  const [unit, size] = total > 1e4 ? ["hours", 3600] : total > 200 ? ["minutes", 60] : ["seconds", 1];
  const ends = new Map(), points = new Map(), line = { x: [], y: [] };
  let spent = 0, best = Infinity;
  for (const row of group.rows) ends.set(row, (spent += row.seconds / size));
  for (const row of rows.filter((row) => row.rank)) {
    const point = row.point ?? `row ${row.id}`;
    points.set(point, [...(points.get(point) ?? []), row]);
  }
  for (const own of points.values()) { // with several seeds, a point counts by its mean
    if (own[0].rank >= best) continue;
    best = own[0].rank;
    line.x.push(ends.get(own.at(-1)));
    line.y.push(own.reduce((sum, row) => sum + row.numbers[1], 0) / own.length);
  }
  const steps = { name: "best so far", mode: "lines", line: { shape: "hv", color: COLOURS[0] },
    x: [...line.x, spent], y: [...line.y, line.y.at(-1)], hoverinfo: "skip" };
  const [traces, within] = markers(group, rows, (row) => ends.get(row));
  return [[steps, ...traces],
    { showlegend: true, dragmode: "select", xaxis: axis(`${unit} of training, summed`),
      yaxis: scoreAxis(group.metric, rows.map((row) => row.numbers[1])) }, within];
}

// One row for each point that has a standing, since its seeds and folds share that.
const pointsOf = (rows) => [...new Map(rows.filter((row) => row.standing)
  .map((row) => [row.point ?? `row ${row.id}`, row])).values()];

// Sorts rows into a key's values, or into bins of equal size where the numbers are many.
function binned(rows, key) {
  const numbers = rows.map((row) => row.numbers[key.index]).filter((number) => number !== null);
  const count = Math.max(2, Math.min(12, Math.round(Math.sqrt(numbers.length) * 0.8)));
  const isFew = key.scale.type === "category" || new Set(numbers).size <= Math.max(count, 4);
  numbers.sort((a, b) => a - b);
  const cuts = Array.from({ length: count }, (_, n) => numbers[Math.floor(n * numbers.length / count)]);
  const bins = new Map();
  rows.forEach((row, n) => {
    const number = row.numbers[key.index];
    const bin = isFew || number === null ? row.cells[key.index] : cuts.findLastIndex((x) => x <= number);
    (bins.get(bin) ?? bins.set(bin, []).get(bin)).push(n);
  });
  return [...bins.values()];
}

// Each key's share of the variance of the ranks, less the share that chance would give it. The
// strongest key's effect is taken out before the next is measured, since an adaptive search makes
// all keys move together.
function importances(group, shown) {
  const rows = pointsOf(shown).sort((a, b) => a.standing - b.standing);
  const ties = new Map(); // tied rows share their mean rank
  rows.forEach((row, n) => ties.set(row.standing, [ties.get(row.standing)?.[0] ?? n, n]));
  const left = rows.map((row) => ties.get(row.standing)).map(([a, b]) => (a + b + 1 - rows.length) / 2);
  const squares = () => left.reduce((sum, x) => sum + x * x, 0), total = squares();
  const mean = (bin) => bin.reduce((sum, n) => sum + left[n], 0) / bin.length;
  let keys = keysOf(group).filter((key) => !key.isRepeat)
    .map((key) => ({ name: key.name, bins: binned(rows, key), share: 0 }))
    .filter((key) => key.bins.length > 1 && key.bins.length < rows.length);
  const found = [];
  for (let freedom = rows.length - 1; total && keys.length; keys = keys.slice(1)) {
    for (const key of keys) {
      const between = key.bins.reduce((sum, bin) => sum + bin.length * mean(bin) ** 2, 0);
      const used = key.bins.length - 1, chance = used * (squares() - between) / (freedom - used);
      key.share = freedom > used ? Math.max(0, (between - chance) / total) : 0;
    }
    const [first] = keys.sort((a, b) => b.share - a.share);
    found.push([first.name, first.share]);
    freedom -= first.bins.length - 1;
    for (const [bin, effect] of first.bins.map((bin) => [bin, mean(bin)])) {
      for (const n of bin) left[n] -= effect;
    }
  }
  return found.sort((a, b) => b[1] - a[1]);
}

function importanceInWords(group) {
  const shares = importances(group, group.rows), count = pointsOf(group.rows).length;
  const keys = keysOf(group).filter((key) => !key.isRepeat);
  if (!count || !keys.length) return null;
  if (keys.length === 1) return `Only ${keys[0].name} varies.`;
  if (!shares.length) return "Too few points have a score to tell.";
  const [first, ...others] = shares.filter(([, share]) => share >= 0.05)
    .map(([name, share]) => [name, `${Math.round(100 * share)}%`]);
  const doubt = count < 3 * shares.length + 5 ? ` With only ${count} scores, that is a weak guess.` : "";
  if (!first) return `None stands out from chance.${doubt}`;
  const rest = others.map(([name, share]) => `, ${name} another ${share}`).join("");
  return `${first[0]} explains ${first[1]} of the differences in rank${rest}.${doubt}`;
}

function barPlot(shares, title) {
  const names = shares.map(([name]) => name);
  return [[{ type: "bar", orientation: "h", marker: { color: COLOURS[1] }, hoverinfo: "text",
    x: shares.map(([, share]) => share), y: names.map((_, n) => n),
    hovertext: shares.map(([name, share]) => `${plain(name)}: ${(100 * share).toFixed(1)}%`) }],
  { xaxis: axis(title, { tickformat: ".0%", rangemode: "tozero" }), dragmode: false,
    yaxis: axis("", { ...named(names), range: [names.length - 0.5, -0.5], showgrid: false }) }];
}

// Places a column's values along an axis: `at` gives a row's position from 0 to 1, or null.
function ruler(group, column, scale = column.scale) {
  const filled = group.rows.filter((row) => row.cells[column.index] !== "");
  if (scale.type === "category") {
    const names = [...new Set(filled.map((row) => row.cells[column.index]))].sort(byText);
    const place = (name) => (names.indexOf(name) + 0.5) / names.length;
    return { names, at: (row) => (row.cells[column.index] === "" ? null : place(row.cells[column.index])),
      ticks: names.length > 12 ? [] : names.map((name) => [place(name), name]) };
  }
  const warp = scale.type === "log" ? Math.log : (x) => x;
  const place = (x) => (scale.low === scale.high ? 0.5
    : (warp(x) - warp(scale.low)) / (warp(scale.high) - warp(scale.low)));
  const texts = new Map(filled.map((row) => [row.numbers[column.index], row.cells[column.index]]));
  const ends = [scale.low, scale.high].map((x) => [x, String(Number(x.toPrecision(4)))]);
  const marks = texts.size <= 6 ? [...texts] : ends;
  return { marks: texts.size <= 6 && marks, ticks: marks.map(([x, text]) => [place(x), text]),
    at: (row) => (row.numbers[column.index] === null ? null : place(row.numbers[column.index])) };
}

function keyPlot(group, shown, key) {
  const rows = shown.filter((row) => row.cells[key.index] !== ""), { names, marks } = ruler(group, key);
  const { type, low, high } = key.scale, [a, b] = type === "log" ? [low, high].map(Math.log10) : [low, high];
  const room = (b - a) / 16 || 1, isRound = type === "log" && b - a >= 1;
  const ticks = marks ? { tickvals: marks.map(([x]) => x), ticktext: marks.map(([, text]) => text) }
    : isRound ? { dtick: b - a > 2 ? Math.ceil((b - a) / 5) : "D2", tickformat: a < -4 ? "~e" : "~g" } : {};
  const x = (row) => (names ? names.indexOf(row.cells[key.index]) : row.numbers[key.index]);
  const [traces, within] = markers(group, rows, x, [key]);
  return [traces, { dragmode: "select",
    xaxis: axis(key.name, names ? named(names) : { type, range: [a - room, b + room], ...ticks }),
    yaxis: scoreAxis(group.metric, rows.map((row) => row.numbers[1])) }, within];
}

// Drawn from plain lines, since plotly's own kind needs WebGL and cannot name a line on hover.
function parallelPlot(group, shown) {
  const rows = shown.filter((row) => row.standing), keys = keysOf(group);
  const last = Math.max(2, ...group.rows.map((row) => row.standing));
  const rank = { at: (row) => 1 - (row.standing - 1) / (last - 1), ticks: [[0, "worst"], [1, "best"]] };
  const rulers = [...keys.map((key) => ruler(group, key)), rank];
  const trace = (own, line) => {
    const along = (each) => own.flatMap((row) => [...rulers.map((_, n) => each(row, n)), null]);
    return { mode: "lines", line, hoverinfo: "text", x: along((_, n) => n),
      y: along((row, n) => rulers[n].at(row)), text: along((row, n) => label(group, row, keys.slice(n, n + 1))) };
  };
  const shade = (row) => [0.05, 0.15, 0.35, 0.6, 1].findIndex((x) => (row.standing - 1) / last <= x);
  const traces = SHADES.map((color, n) => trace(rows.filter((row) => shade(row) === n), { color, width: 1 }));
  traces.reverse().push(trace(rows.filter((row) => row.rank === 1), { color: COLOURS[0], width: 2.5 }));
  const annotations = rulers.flatMap(({ ticks }, x) => ticks.map(([y, text]) => ({ x, y, showarrow: false,
    text: plain(text.length > 14 ? `…${text.slice(-13)}` : text), bgcolor: "#ffffffcc", font: { size: 10 } })));
  const names = [...keys.map((key) => key.name), "rank"];
  const within = (range) => rows.filter((row) => rulers.every(({ at }, n) => n < range.x[0]
    || n > range.x[1] || (at(row) !== null && at(row) >= range.y[0] && at(row) <= range.y[1])));
  return [traces, { annotations, dragmode: "select", yaxis: { visible: false, range: [-0.05, 1.05] },
    xaxis: axis("", { ...named(names), ticktext: names.map(wrapped),
      gridcolor: "#57606a", tickangle: 0, tickfont: { size: 11 } }) }, within];
}

// The best few get a colour and a name, and all others share one grey trace.
function curvePlot(group, shown, name, isRun) {
  const rows = shown.filter((row) => Object.hasOwn(row.curves, name))
    .sort((a, b) => (a.standing ?? Infinity) - (b.standing ?? Infinity));
  const trace = (own, more) => {
    const along = (each) => own.flatMap((row) => [...each(row.curves[name], row), null]);
    return { x: along((curve) => curve.x), y: along((curve) => curve.y), mode: "lines",
      text: along((curve, row) => curve.x.map(() => plain(row.cells[0]))),
      hovertemplate: "<b>%{text}</b><br>%{y:.4~g} at %{x}<extra></extra>", ...more };
  };
  const best = rows.slice(0, COLOURS.length).map((row, n) => trace([row], { name: plain(row.cells[0]),
    mode: row.curves[name].x.length < 30 ? "lines+markers" : "lines", legendrank: n,
    marker: { size: 4 }, line: { color: COLOURS[isRun ? 1 : n], width: 2 } }));
  const rest = rows.slice(COLOURS.length), isDot = (row) => row.curves[name].x.length === 1;
  const grey = { showlegend: false, line: { color: GREY, width: 1 }, marker: { color: GREY, size: 4 } };
  const traces = [trace(rest.filter(isDot), { ...grey, mode: "markers" }),
    trace(rest.filter((row) => !isDot(row)), grey), ...best.reverse()];
  const unit = [...new Set(rows.map((row) => row.curves[name].axis))].join(" or ");
  const isShort = rows.every((row) => row.curves[name].x.at(-1) <= 8);
  return [traces, { showlegend: !isRun, xaxis: axis(unit, isShort ? { dtick: 1 } : {}),
    yaxis: scoreAxis(isRun ? "" : name, traces.flatMap((each) => each.y)) }];
}

function memoryPlot(group, shown) {
  const rows = shown.filter((row) => row.memory);
  return [[{ mode: "markers", marker: { color: COLOURS[1], size: 5 }, hoverinfo: "text",
    x: rows.map((row) => row.id + 1), y: rows.map((row) => row.memory), customdata: rows.map((row) => row.id),
    text: rows.map((row) => `${label(group, row, [])}<br>${Math.round(row.memory)} MiB`) }],
  { dragmode: "select", xaxis: axis("trials, in order", group.rows.length < 9 ? { dtick: 1 } : {}),
    yaxis: axis("MiB", { range: [0, 1.1 * Math.max(1, ...rows.map((row) => row.memory))] }) }];
}

function matrixPlot({ classes, counts }) {
  const shares = counts.map((row) => row.map((n) => n / (row.reduce((a, b) => a + b) || 1)));
  const hovertext = counts.map((row, a) => row.map((n, b) => plain(`${n} of ${classes[a]} taken for ${classes[b]}`)));
  return [[{ type: "heatmap", z: shares, hovertext, hoverinfo: "text", showscale: false, zmin: 0, zmax: 1,
    text: counts.map((row) => row.map((n) => String(n || ""))), texttemplate: classes.length <= 20 ? "%{text}" : "",
    colorscale: [[0, "#ffffff"], [0.05, "#dbe9f6"], [1, "#2171b5"]] }],
  { xaxis: axis("predicted", { ...named(classes), showgrid: false }),
    yaxis: axis("true", { ...named(classes), range: [classes.length - 0.5, -0.5], showgrid: false }) }];
}

function seriesPlot({ x, lines, axis: name }) {
  const colours = { truth: "#1c2128", baseline: GREY, prediction: COLOURS[0] };
  const traces = ["baseline", "truth", "prediction"].map((line) => ({ name: line, x: x.map(plain),
    y: lines[line], mode: name === "row" ? "markers" : "lines", line: { color: colours[line], width: 1.3 } }));
  return [traces, { showlegend: true, hovermode: "x unified", yaxis: axis(""),
    xaxis: axis(name.replace("_", " "), { autotypenumbers: "convert types" }) }];
}

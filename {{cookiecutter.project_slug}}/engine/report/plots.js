// The report's plots. Each function returns plotly's traces and layout for the rows that are shown.

// `shades` go from the best to the worst.
const LIGHT = { paper: "#ffffff", text: "#1c2128", grid: "#e8ebee", grey: "#c3c8ce", muted: "#6e7781",
  colours: ["#d9480f", "#1971c2", "#2f9e44", "#9c36b5", "#b08800"],
  shades: ["#08306b", "#2171b5", "#6baed6", "#b5d4e9", "#dde3e9"] };
const DARK = { paper: "#14181d", text: "#e1e6eb", grid: "#272d35", grey: "#4a535e", muted: "#9aa4af",
  colours: ["#ff8a4c", "#58a6ff", "#56d364", "#d2a8ff", "#e3b341"],
  shades: ["#cfe6ff", "#58a6ff", "#3572b5", "#2a4a6e", "#2b343f"] };
let ink = LIGHT; // the theme of the plot that is being made
const UNITS = { epoch: "epochs", step: "steps", seconds: "time" };
const NOTABLE = 0.05; // A key with a smaller share of the differences in rank is not named.
const MANY = 400; // a browser slows down with more markers than this in each plot

// plotly reads tags and entities in any text, so users' text goes through here.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;")
  .replaceAll(">", "&gt;").replaceAll("%{", "%&#123;");
const axis = (title, more) => ({ title: { text: plain(title), standoff: 6 }, automargin: true,
  zeroline: false, gridcolor: ink.grid, exponentformat: "e", ...more });
const named = (names, shown = wrapped) => ({ tickvals: names.map((_, n) => n), range: [-0.5, names.length - 0.5],
  ticktext: names.map((name) => shown(name)) });
const downwards = (names, shown) => axis("", { ...named(names, shown), range: [names.length - 0.5, -0.5], ticklabelstandoff: 4 });
// Where a name cannot be wrapped it loses its middle, and the pointer shows all of it.
const shortened = (name, most) => (name.length > most ? `${name.slice(0, most / 2)}…${name.slice(1 - most / 2)}` : name);
const linesOf = (name, width) => shortened(name, 6 * width)
  .match(new RegExp(`.{1,${width}}$|.{1,${width - 1}}[ ./_-]|.{1,${width}}`, "gsu")) ?? [""];
const wrapped = (name, width = 26) => linesOf(name, width).map(plain).join("<br>");
const heightFor = (names) => 80 + names.length * (8 + 13 * Math.max(1, ...names.map((name) => linesOf(name, 26).length)));
const isIn = (value, [low, high]) => value !== null && value >= low && value <= high;
const timeUnit = (seconds) => (seconds > 1e4 ? ["hours", 3600] : seconds > 200 ? ["minutes", 60] : ["seconds", 1]);
const byText = new Intl.Collator("en", { numeric: true }).compare;
const isCutShort = (row) => row.status === "pruned" || row.status === "paused";
const scoreOf = (row) => row.numbers[1];
const placeOf = (row) => row.rank ?? 1e6 + (row.standing ?? 1e6); // Pruned rows follow the ranked ones.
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
function markers(group, all, x, y, keys) {
  const isTop = (row) => row.standing && row.standing <= MANY / 8;
  const rows = all.filter((row, n) => (n * 0.618034) % 1 < MANY / all.length || isTop(row));
  const kinds = [
    ["pruned, at its last score", isCutShort, { color: ink.muted, symbol: "circle-open", size: 6 }],
    ["completed", (row) => row.rank && !row.wins, { color: `${ink.colours[1]}a6`, size: 7 }],
    ["best", (row) => row.wins, { color: ink.colours[0], symbol: "star", size: 12 }],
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
  const span = sorted.at(-1) / sorted[0], hasOutlier = sorted.at(-1) > 10 * sorted[sorted.length >> 1];
  const isLog = sorted[0] > 0 && (span > 100 || hasOutlier);
  if (sorted[0] && sorted[0] === sorted.at(-1)) { // plotly would show a constant rate of 0.001 from -1 to 1.
    return axis(name, { range: [0, 2 * sorted[0]].sort((a, b) => a - b) });
  }
  const ticks = span > 100 ? { dtick: span > 1e7 ? null : 1 } : { dtick: "D2", tickformat: "~g" };
  return axis(name, isLog ? { type: "log", ...ticks } : {});
}

function progressPlot(group, rows) {
  const index = group.columns.findIndex((column) => column.name === "seconds");
  const total = group.searched.reduce((sum, row) => sum + (row.numbers[index] ?? 0), 0);
  const [unit, size] = timeUnit(total);
  const ends = new Map(), points = new Map(), line = { x: [], y: [] };
  let spent = 0, best = Infinity;
  for (const row of group.searched) ends.set(row, (spent += (row.numbers[index] ?? 0) / size));
  for (const row of rows.filter((row) => row.rank && row.standing)) {
    const point = row.point ?? `row ${row.id}`;
    points.set(point, [...(points.get(point) ?? []), row]);
  }
  for (const own of points.values()) { // with several seeds, a point counts by its mean
    if (own[0].standing >= best) continue;
    best = own[0].standing;
    line.x.push(ends.get(own.at(-1)));
    line.y.push(own.reduce((sum, row) => sum + row.numbers[1], 0) / own.length);
  }
  const steps = { name: "best so far", mode: "lines", line: { shape: "hv", color: ink.colours[0] },
    x: [...line.x, spent], y: [...line.y, line.y.at(-1)], hoverinfo: "skip" };
  const [traces, within] = markers(group, rows, (row) => ends.get(row), scoreOf);
  return [[steps, ...traces],
    { showlegend: true, xaxis: axis(`${unit} of training, summed`),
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
// all keys move together. With `shuffles` of what is left, each key also gets its p-value.
function importances(group, shown, shuffles = 0) {
  const rows = pointsOf(shown).sort((a, b) => a.standing - b.standing);
  const ties = new Map(); // tied rows share their mean rank
  rows.forEach((row, n) => ties.set(row.standing, [ties.get(row.standing)?.[0] ?? n, n]));
  const left = rows.map((row) => ties.get(row.standing)).map(([a, b]) => (a + b + 1 - rows.length) / 2);
  const squares = () => left.reduce((sum, x) => sum + x * x, 0), total = squares();
  const mean = (bin, values = left) => bin.reduce((sum, n) => sum + values[n], 0) / bin.length;
  let keys = keysOf(group).filter((key) => !key.isRepeat)
    .map((key) => ({ name: key.name, bins: binned(rows, key), share: 0 }))
    .filter((key) => key.bins.length > 1 && key.bins.length < rows.length);
  const found = [];
  for (let freedom = rows.length - 1; total && keys.length; keys = keys.slice(1)) {
    const remaining = squares();
    const shareOf = ({ bins }, values) => {
      const between = bins.reduce((sum, bin) => sum + bin.length * mean(bin, values) ** 2, 0);
      const used = bins.length - 1, chance = used * (remaining - between) / (freedom - used);
      return freedom > used ? Math.max(0, (between - chance) / total) : 0;
    };
    for (const key of keys) key.share = shareOf(key, left);
    const [first] = keys.sort((a, b) => b.share - a.share);
    const asLarge = [...shuffled(left, first.share >= NOTABLE ? shuffles : 0)]
      .filter((values) => keys.some((key) => shareOf(key, values) >= first.share - 1e-9));
    found.push([first.name, first.share, asLarge.length / shuffles]);
    freedom -= first.bins.length - 1;
    for (const [bin, effect] of first.bins.map((bin) => [bin, mean(bin)])) {
      for (const n of bin) left[n] -= effect;
    }
  }
  return found.sort((a, b) => b[1] - a[1]);
}

// Yields so many orders of the values, the same ones each time (Fisher-Yates, with Lehmer's generator).
function* shuffled(values, times) {
  for (let state = 1; times--;) {
    const order = [...values];
    for (let n = order.length - 1; n > 0; n--) {
      const other = (state = state * 48271 % 2147483647) % (n + 1);
      [order[n], order[other]] = [order[other], order[n]];
    }
    yield order;
  }
}

function importanceInWords(group) {
  const shares = importances(group, group.rows, 200), count = pointsOf(group.rows).length;
  const keys = keysOf(group).filter((key) => !key.isRepeat);
  if (!count || !keys.length) return null;
  if (keys.length === 1) return `Only ${keys[0].name} varies.`;
  if (!shares.length) return "Too few points have a score to tell.";
  const percent = (share) => `${Math.round(100 * share)}%`;
  const [[name, share, p], ...others] = shares.filter(([, share], n) => !n || share >= NOTABLE);
  if (share < NOTABLE) return "None stands out from chance.";
  if (p > 0.05) return `Cannot tell. ${name} leads with ${percent(share)} of the differences in rank, but with ${count} scores, chance can do that.`;
  const rest = others.filter(([, , p]) => p <= 0.05).map(([name, share]) => `, ${name} another ${percent(share)}`);
  return `${name} explains ${percent(share)} of the differences in rank${rest.join("")}.`;
}

function barPlot(shares, title) {
  const names = shares.map(([name]) => name);
  return [[{ type: "bar", orientation: "h", hoverinfo: "text",
    marker: { color: shares.map(([, share]) => ink.colours[share < 0 ? 0 : 1]) },
    x: shares.map(([, share]) => share), y: names.map((_, n) => n),
    hovertext: shares.map(([name, share]) => `${plain(name)}: ${(100 * share).toFixed(1)}%`) }],
  { xaxis: axis(title, { tickformat: ".1~%", rangemode: "tozero" }), dragmode: false,
    yaxis: { ...downwards(names), showgrid: false } }];
}

// Places a column's values along an axis: `at` gives a row's position from 0 to 1, or null.
function ruler(group, column, scale = column.scale) {
  const filled = group.searched.filter((row) => row.cells[column.index] !== "");
  if (scale.type === "category") {
    const names = [...new Set(filled.map((row) => row.cells[column.index]))].sort(byText);
    const winning = filled.filter((row) => row.wins).slice(0, 1).map((row) => row.cells[column.index]);
    const place = (name) => (names.indexOf(name) + 0.5) / names.length;
    return { names, at: (row) => (row.cells[column.index] === "" ? null : place(row.cells[column.index])),
      ticks: (names.length > 12 ? winning : names).map((name) => [place(name), name]) };
  }
  const warp = scale.type === "log" ? Math.log : (x) => x;
  const place = (x) => (scale.low === scale.high ? 0.5
    : (warp(x) - warp(scale.low)) / (warp(scale.high) - warp(scale.low)));
  const texts = new Map(filled.map((row) => [row.numbers[column.index], row.cells[column.index]]));
  const ends = [scale.low, scale.high].map((x) => [x, String(Number(x.toPrecision(4)))]);
  // A few values are their own ticks, unless they are so near that those would overlap.
  const values = [...texts].sort(([a], [b]) => a - b);
  const areApart = values.every(([x], n) => !n || place(x) - place(values[n - 1][0]) > 0.15);
  return { marks: areApart && values, ticks: (areApart ? values : ends).map(([x, text]) => [place(x), text]),
    at: (row) => (row.numbers[column.index] === null ? null : place(row.numbers[column.index])) };
}

// Returns a key's values if they are names that do not fit side by side, and so go down the y axis.
function sidewaysNames(group, key) {
  const { names } = ruler(group, key);
  return names?.some((name) => names.length * (name.length + 1) > 32) ? names : null;
}

function keyPlot(group, shown, key) {
  const rows = shown.filter((row) => row.cells[key.index] !== ""), { names, marks } = ruler(group, key);
  const { type, low, high } = key.scale, [a, b] = type === "log" ? [low, high].map(Math.log10) : [low, high];
  const room = (b - a) / 16 || 1, isRound = type === "log" && b - a >= 1;
  const ticks = marks ? { tickvals: marks.map(([x]) => x), ticktext: marks.map(([, text]) => text) }
    : isRound ? { dtick: b - a > 2 ? Math.ceil((b - a) / 5) : "D2", tickformat: a < -4 ? "~e" : "~g" }
      : type === "log" ? { tickformat: ".3~g", nticks: 5 } : {};
  const value = (row) => (names ? names.indexOf(row.cells[key.index]) : row.numbers[key.index]);
  const scores = scoreAxis(group.metric, rows.map(scoreOf));
  if (sidewaysNames(group, key)) {
    const [traces, within] = markers(group, rows, scoreOf, value, [key]);
    return [traces, { xaxis: scores, yaxis: downwards(names) }, within];
  }
  const [traces, within] = markers(group, rows, value, scoreOf, [key]);
  return [traces, { xaxis: axis(key.name, names ? named(names) : { type, range: [a - room, b + room], ...ticks }), yaxis: scores }, within];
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
  const traces = ink.shades.map((color, n) => trace(rows.filter((row) => shade(row) === n), { color, width: 1 }));
  traces.reverse().push(trace(rows.filter((row) => row.wins), { color: ink.colours[0], width: 2.5 }));
  const width = Math.max(12, Math.floor(100 / rulers.length)); // in letters, of an axis's labels
  const annotations = rulers.flatMap(({ ticks }, x) => ticks.map(([y, text]) => {
    const short = shortened(text, (width - 4) * Math.floor(18 / ticks.length) + 4);
    return { x, y, showarrow: false, text: wrapped(short, width), hovertext: short === text ? undefined : plain(text),
      bgcolor: `${ink.paper}cc`, font: { size: 10 } };
  }));
  const names = [...keys.map((key) => key.name), "rank"];
  // A line must be within the box on each axis that the box covers, or between two axes, cross it.
  const within = ({ x, y }) => rows.filter((row) => {
    const covered = rulers.filter((_, n) => isIn(n, x));
    if (covered.length) return covered.every(({ at }) => isIn(at(row), y));
    const n = Math.floor(x[0]), [from, to] = [n, n + 1].map((each) => rulers[each]?.at(row) ?? NaN);
    const heights = x.map((each) => from + (each - n) * (to - from));
    return Math.min(...heights) <= y[1] && Math.max(...heights) >= y[0];
  });
  return [traces, { annotations, yaxis: { visible: false, range: [-0.05, 1.05] },
    xaxis: axis("", { ...named(names, (name) => wrapped(name, width + 1)), gridcolor: ink.muted, tickangle: 0, tickfont: { size: 11 } }) }, within];
}

// The best few get a colour and a name, and all others share one grey trace.
function curvePlot(group, shown, name, unit, isRun) {
  const rows = shown.filter((row) => Object.hasOwn(row.curves, name) && row.curves[name][unit])
    .sort((a, b) => placeOf(a) - placeOf(b));
  const last = Math.max(0, ...rows.map((row) => row.curves[name][unit].at(-1)));
  const [title, size] = unit === "seconds" ? timeUnit(last) : [unit, 1];
  const trace = (own, more) => {
    const along = (each) => own.flatMap((row) => [...each(row.curves[name], row), null]);
    return { x: along((curve) => curve[unit].map((x) => x / size)), y: along((curve) => curve.y), mode: "lines",
      text: along((curve, row) => curve.y.map(() => plain(row.cells[0]))),
      hovertemplate: `<b>%{text}</b><br>%{y:.4~g} at ${title} %{x}<extra></extra>`, ...more };
  };
  const best = rows.slice(0, ink.colours.length).map((row, n) => trace([row], { name: wrapped(row.cells[0], 50),
    mode: row.curves[name].y.length < 30 ? "lines+markers" : "lines", legendrank: n,
    marker: { size: 4 }, line: { color: ink.colours[isRun ? 1 : n], width: 2 } }));
  const rest = rows.slice(ink.colours.length), isDot = (row) => row.curves[name].y.length === 1;
  const grey = { showlegend: false, line: { color: ink.grey, width: 1 }, marker: { color: ink.grey, size: 4 } };
  const traces = [trace(rest.filter(isDot), { ...grey, mode: "markers" }),
    trace(rest.filter((row) => !isDot(row)), grey), ...best.reverse()];
  const yaxis = scoreAxis(name, traces.flatMap((each) => each.y));
  const annotations = name === group.metric && rows.length ? bestMark(rows[0].curves[name], scoreOf(rows[0]), group.sign, unit, size, yaxis) : [];
  const xaxis = unit === "seconds" ? axis(`${title} of training`) : axis(title, last <= 8 ? { dtick: 1 } : {});
  return [traces, { showlegend: !isRun, annotations, xaxis, yaxis }];
}

// Labels a curve's best point. The label goes beyond it, where the curve never comes.
function bestMark(curve, score, sign, unit, size, yaxis) {
  const at = curve.y.indexOf(sign * Math.min(...curve.y.filter((y) => y !== null).map((y) => sign * y)));
  if (at < 0) return [];
  const y = curve.y[at], counted = curve.epoch && unit !== "step" ? "epoch" : "step";
  const isLate = curve[unit][at] > (curve[unit][0] + curve[unit].at(-1)) / 2;
  const isScore = score === null || Math.abs(y - score) <= 1e-4 * Math.abs(y); // A task may end with another.
  return [{ x: curve[unit][at] / size, y: yaxis.type === "log" ? Math.log10(y) : y,
    text: `best${isScore ? "" : " logged"}: ${Number(y.toPrecision(4))} at ${counted} ${curve[counted][at]}`, bgcolor: `${ink.paper}e6`,
    ax: isLate ? -12 : 12, ay: 16 * sign, xanchor: isLate ? "right" : "left", arrowcolor: ink.text, arrowwidth: 1, arrowhead: 6 }];
}

function memoryPlot(group, shown, { index }) {
  const places = new Map(group.rows.map((row, n) => [row, n + 1])), y = (row) => row.numbers[index];
  const rows = shown.filter(y);
  return [[{ mode: "markers", marker: { color: ink.colours[1], size: 5 }, hoverinfo: "text",
    x: rows.map((row) => places.get(row)), y: rows.map(y),
    text: rows.map((row) => `${label(group, row, [])}<br>${Math.round(y(row))} MiB`) }],
  { xaxis: axis("trials, in order", group.rows.length < 9 ? { dtick: 1 } : {}),
    yaxis: axis("MiB", { range: [0, 1.1 * Math.max(1, ...rows.map(y))] }) },
  (box) => rows.filter((row) => isIn(places.get(row), box.x) && isIn(y(row), box.y))];
}

function matrixPlot({ classes, counts }) {
  const short = (name) => plain(shortened(name, 24));
  const shares = counts.map((row) => row.map((n) => n / (row.reduce((a, b) => a + b) || 1)));
  const hovertext = counts.map((row, a) => row.map((n, b) => plain(`${n} of ${classes[a]} taken for ${classes[b]}`)));
  return [[{ type: "heatmap", z: shares, hovertext, hoverinfo: "text", showscale: false, zmin: 0, zmax: 1,
    text: counts.map((row) => row.map((n) => String(n || ""))), texttemplate: classes.length <= 20 ? "%{text}" : "",
    colorscale: [[0, ink.paper], [0.05, ink.shades[4]], [1, ink.shades[1]]] }],
  { xaxis: axis("predicted", { ...named(classes, short), showgrid: false, autotickangles: [0, 90] }),
    yaxis: { ...downwards(classes, short), title: { text: "true" }, showgrid: false } }];
}

function seriesPlot({ x, lines, axis: name }) {
  const colours = { truth: ink.text, baseline: ink.grey, prediction: ink.colours[0] };
  const traces = ["baseline", "truth", "prediction"].map((line) => ({ name: line, x: x.map(plain),
    y: lines[line], mode: name === "row" ? "markers" : "lines", line: { color: colours[line], width: 1.3 } }));
  return [traces, { showlegend: true, hovermode: "x unified", yaxis: axis(""),
    xaxis: axis(name.replace("_", " "), { autotypenumbers: "convert types" }) }];
}

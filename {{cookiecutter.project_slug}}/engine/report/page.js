// The report's page: its controls and its sections. Text enters only through `element`.

const $ = (id) => document.getElementById(id);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const REFRESH_SECONDS = 10;
let report = JSON.parse($("data").textContent);
const state = { group: null, rows: [], selection: null, unit: null, showsAll: false, isPrinting: false, box: null,
  sort: { name: report.options.sort, sign: report.options.is_descending ? -1 : 1 } };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A name with the word test, as in test/loss or Acc_test.
const isTest = (text) => /(?<![a-z])test(?![a-z])/i.test(text);
const isHidden = ({ name, scale }) => !$("test").checked && !scale && isTest(name) && name !== state.group.metric;
const hasGroups = () => report.groups.length > 1 || Boolean(report.isSweep && report.groupKey);

// Logs and warnings may quote a test score too.
const withoutTestScores = (text) => text.split("\n").map((line) => (isHidden({ name: line }) && /\d\.\d/.test(line)
  && !line.includes('File "') ? "(This line has a test score. The switch shows it.)" : line)).join("\n");

// Narrows the page to the rows of a box that was dragged in the figure of this name.
function select(rows, name) {
  if (!rows.length) return $("problem").replaceChildren("That box holds no points.");
  state.selection = new Set(rows.map((row) => row.id));
  draw(name);
}

// The sections

function section(title, note, figures, size = "") {
  if (!figures.length) return [];
  return [element("h2", {}, title), ...(note ? [element("p", { className: "note" }, note)] : []),
    element("div", { className: `figures ${size}` }, ...figures)];
}

function searchSections(group, shown) {
  const rows = shown.filter((row) => !row.confirms);
  const keys = keysOf(group), shares = importances(group, rows);
  if (!rows.some((row) => row.standing)) return [];
  const place = (key) => [...shares.map(([name]) => name), key.name].indexOf(key.name);
  const overview = [];
  if (report.isSweep) overview.push(figure("The best so far", () => progressPlot(group, rows), { height: 340 }));
  if (shares.length) {
    overview.push(figure("Which keys matter", () => barPlot(shares, "share of the differences in rank that it explains"),
      { height: Math.max(340, heightFor(shares.map(([name]) => name))) }));
  }
  if (keys.length > 1) {
    overview.push(figure("All keys at once", () => parallelPlot(group, rows),
      { height: 380, minWidth: 84 * (keys.length + 1), wide: true }));
  }
  const effects = [...keys].sort((a, b) => place(a) - place(b))
    .map((key) => figure(key.name, () => keyPlot(group, rows, key),
      { height: Math.max(230, heightFor(sidewaysNames(group, key) ?? [])) }));
  const note = "Drag a box over points, or over lines, to select them."
    + (rows.length > MANY ? " The points are the best trials and a sample of the others, but a box selects from all." : "");
  return [...section("The search", note, overview, "large"),
    ...section(`${group.metric} against each key`, "", effects, "small")];
}

function curveSection(group, rows) {
  const names = [...new Set(rows.flatMap((row) => Object.keys(row.curves)))]
    .filter((name) => !isHidden({ name }) && (report.isRun || !name.startsWith("time/")));
  const place = (name) => [name === group.metric, name === "train/loss", name.startsWith("val/"), true].indexOf(true);
  const firsts = group.rows.flatMap((row) => Object.values(row.curves).slice(0, 1));
  const lacking = (unit) => firsts.filter((curve) => !curve[unit]).length;
  const units = ["epoch", "step", "seconds"].filter((unit) => lacking(unit) < firsts.length);
  const unit = units.includes(state.unit) ? state.unit : units.find((each) => !lacking(each));
  const onchange = ({ target }) => {
    state.unit = target.value;
    draw();
    $("unit").focus({ preventScroll: true });
  };
  const options = units.map((value) => element("option", { value, selected: value === unit }, UNITS[value]));
  const note = element("label", {}, "Against ", element("select", { id: "unit", onchange }, ...options),
    lacking(unit) ? ` Left out, for having no ${UNITS[unit]}: ${lacking(unit)} of ${firsts.length} runs.` : "",
    group.columns.some(({ name }) => name === "count") ? " A mean has the curves of the run that it is named after." : "");
  const figures = names.sort((a, b) => place(a) - place(b))
    .map((name) => figure(name, () => curvePlot(group, rows, name, unit, report.isRun), { height: report.isRun ? 230 : 340 }));
  return section("Learning curves", note, figures, report.isRun ? "small" : "large");
}

function exhibit(each) {
  const caption = element("figcaption", {}, each.title);
  if (each.test && !$("test").checked) {
    return element("figure", {}, caption, element("button", { onclick: () => $("test").click() }, "Show test results"));
  }
  switch (each.kind) {
    case "matrix":
      return figure(each.title, () => matrixPlot(each), { height: Math.max(340, 180 + 16 * each.classes.length) });
    case "bars":
    case "gains":
      return figure(each.title, () => barPlot(each.shares, ""), { height: heightFor(each.shares.map(([name]) => name)) });
    case "series":
      return figure(each.title, () => seriesPlot(each), { height: 340 });
    case "images":
      return element("figure", { className: "wide" }, caption, element("div", { className: "images" },
        ...each.images.map(({ step, png }) => element("div", { className: "note" },
          element("img", { src: `data:image/png;base64,${png}`, alt: each.title }), `step ${step}`))));
    default:
      return element("figure", {}, caption, element("pre", {}, each.text));
  }
}

function failureSection(group, rows) {
  const shown = new Set(rows);
  const opened = new Set([...document.querySelectorAll("details[open]")].map((log) => log.dataset.error));
  const parts = group.failures.flatMap((failure) => {
    const names = failure.rows.map((n) => group.rows[n]).filter((row) => shown.has(row)).map((row) => row.cells[0]);
    if (!names.length) return [];
    const who = names.slice(0, 8).join(", ") + (names.length > 8 ? ` and ${names.length - 8} more` : "");
    const log = element("details", { open: report.isRun || opened.has(failure.error) }, element("summary", {},
      `The end of the log of ${group.rows[failure.rows[0]].cells[0]}`), element("pre", {}, withoutTestScores(failure.log)));
    log.dataset.error = failure.error;
    return [element("p", { className: "error" }, failure.error),
      element("p", {}, failure.shared ? `${who}, with ${failure.shared}` : who), ...(failure.log ? [log] : [])];
  });
  return parts.length ? [element("h2", {}, "What failed, and why"), ...parts] : [];
}

// The whole page

function drawFindings() {
  const { findings } = state.group;
  $("findings").hidden = !findings.length;
  $("findings").replaceChildren(...findings.flatMap(([question, answer]) => [element("dt", {}, question),
    element("dd", {}, question.includes("warn") ? withoutTestScores(answer) : answer)]));
}

function drawSummary() {
  const { where, is_live: isLive } = report.options;
  const time = new Date(1000 * report.written).toLocaleString();
  $("summary").textContent = report.summary + (where.length ? ` Only those with ${where.join(" and ")} are included.` : "")
    + (isLive ? ` This is the state at ${time}, and the page updates itself.` : "");
}

// Lists the groups, which come with the smallest gain over the baseline first.
function drawGroups() {
  const gains = [...new Set(report.groups.flatMap((group) => Object.keys(group.gains ?? {})))].filter((name) => !isHidden({ name }));
  const score = report.isSweep ? report.groups.find((group) => group.metric)?.metric : null;
  const text = (tag, content) => element(tag, { className: "text" }, content);
  const gain = (share) => (share === undefined ? element("td", {}) : element("td",
    { className: share > 0 ? "" : "worse" }, `${share > 0 ? "+" : ""}${(100 * share).toFixed(1)}%`));
  const rows = report.groups.map((group) => element("tr",
    { className: group.name === state.group.name ? "chosen" : "", onclick: () => choose(group.name) },
    text("td", group.name), ...gains.map((name) => gain(group.gains?.[name])),
    ...(group.best ?? [group.findings[0]?.[1].split("\n")[0] ?? "", ""]).map((each) => text("td", element("div", { className: "wraps" }, each)))));
  const head = [text("th", report.groupKey), ...gains.map((name) => element("th", {}, `gain over baseline, ${name}`)),
    text("th", "best"), text("th", score ?? "score")];
  const { scrollLeft, scrollTop } = $("groups");
  $("groups").replaceChildren(element("table", {}, element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...rows)));
  $("groups").scrollTo(scrollLeft, scrollTop);
  $("group").replaceChildren(...report.groups.map(({ name }) => element("option", { value: name, selected: name === state.group.name }, name)));
  $("group-label").firstChild.textContent = report.groupKey;
}

function drawSections() {
  const { group, rows } = state;
  const memory = group.columns.find((column) => column.name === "peak_memory_mb");
  const exhibits = (areGains) => group.exhibits.filter((each) => (each.kind === "gains") === areGains).map(exhibit);
  for (const old of $("sections").querySelectorAll(".js-plotly-plot")) Plotly.purge(old);
  watcher.disconnect();
  $("sections").replaceChildren(
    ...section("Each group against its baseline", "", exhibits(true), "large"),
    ...(report.isRun ? [] : searchSections(group, rows)),
    ...curveSection(group, rows),
    ...section(report.isRun ? "What the task left" : `What ${group.best?.[0]} left`, "", exhibits(false), "large"),
    ...section("Resources", "", report.isSweep && memory && rows.length
      ? [figure("Peak memory", () => memoryPlot(group, rows, memory), { height: 200 })] : [], "large"),
    ...failureSection(group, rows),
    ...report.texts.flatMap(([title, text]) => [element("h2", {}, title), element("pre", {}, text)]),
  );
}

// Draws everything anew. The figure of this name, or else the first in view, stays where it is.
function draw(name) {
  const figures = () => [...document.querySelectorAll("figure[data-name]")], top = (of) => of.getBoundingClientRect().top;
  const isInView = (each) => top($("sections")) < 0 && each.getBoundingClientRect().bottom > 0;
  const anchor = figures().find((each) => (name ? each.dataset.name === name : isInView(each)));
  const [before, y] = [anchor && top(anchor), scrollY];

  const { group } = state, [rows, problems] = filtered(group, $("filter").value);
  state.rows = rows.filter((row) => state.selection?.has(row.id) ?? true);
  $("clear").hidden = !state.selection;
  $("count").textContent = state.rows.length < group.rows.length ? `${state.rows.length} of ${group.rows.length} shown` : "";
  $("problem").textContent = problems.join(" ");
  $("groups").hidden = $("group-label").hidden = !hasGroups();
  $("filter").hidden = report.isRun;
  $("table-actions").hidden = !group.rows.length;
  drawSummary();
  if (hasGroups()) drawGroups();
  drawFindings();
  drawTable();
  drawSections();

  const again = anchor && figures().find((each) => each.dataset.name === anchor.dataset.name);
  scrollTo(scrollX, again ? scrollY + top(again) - before : y);
}

// Shows the group of this name, or else the first that has a winner.
function show(name) {
  const found = report.groups.find((each) => each.name === name) ?? report.groups.find((each) => each.best);
  const group = state.group = { rows: [], columns: [], exhibits: [], failures: [], findings: [], ...(found ?? report.groups[0]) };
  group.searched = group.rows.filter((row) => !row.confirms);
  // The plots of the search mark the point that wins, also where its fresh seeds have made it win.
  const confirmed = new Set(group.rows.filter((row) => row.rank === 1).map((row) => row.confirms));
  const points = group.rows.filter((row) => row.rank === 1 || confirmed.has(row.cells[0])).map((row) => row.point);
  for (const row of group.rows) row.wins = row.rank !== null && points.includes(row.point);
  group.columns.forEach((column, index) => Object.assign(column,
    { index, isText: group.rows.every((row) => row.numbers[index] === null) }));
  const keys = report.isRun ? null : importanceInWords(group);
  if (keys) group.findings = group.findings.toSpliced(1, 0, ["Which keys matter?", keys]);
  draw();
}

function choose(name) {
  state.selection = null;
  show(name);
}

function printing(isPrinting) {
  state.isPrinting = isPrinting;
  document.documentElement.classList.toggle("printing", isPrinting);
  draw();
  if (isPrinting) document.querySelectorAll(".plot").forEach((area) => area.draw());
}

// A page from disk may not fetch anything. So a hidden frame opens the file again, and the copy
// of this script in it hands over its data.
function refresh() {
  document.querySelector("iframe")?.remove();
  if (!report.options.is_live) return;
  const address = Object.assign(new URL(location), { search: `${location.search || "?"}&at=${Date.now()}` });
  if (!document.hidden) document.body.append(element("iframe", { name: "refresh", hidden: true, src: address }));
  setTimeout(refresh, 1000 * REFRESH_SECONDS);
}

function update({ source, data }) {
  if (!source || source !== document.querySelector("iframe")?.contentWindow) return;
  if (data.written === report.written || state.box || state.isPrinting) return;
  report = data;
  show(state.group.name);
}

function start() {
  const asked = [report.options.sort ?? "", ...report.options.columns, ...report.options.where];
  $("test").checked = asked.some(isTest);
  $("test").onchange = prefersDark.onchange = () => state.isPrinting || draw();
  $("group").onchange = () => choose($("group").value);
  $("filter").oninput = () => {
    clearTimeout(state.typing);
    state.typing = setTimeout(() => draw(), 150);
  };
  $("clear").onclick = () => choose(state.group.name);
  $("more").onclick = () => {
    state.showsAll = true;
    drawTable();
  };
  $("csv").onclick = () => saveTable("csv", asCsv);
  $("latex").onclick = () => saveTable("tex", asLatex);
  addEventListener("beforeprint", () => printing(true));
  addEventListener("afterprint", () => printing(false));
  addEventListener("message", update);
  show();
  setTimeout(refresh, 1000 * REFRESH_SECONDS);
}

if (window.name === "refresh" && parent !== window) {
  parent.postMessage(report, location.protocol === "file:" ? "*" : location.origin);
  window.stop(); // The frame has no use for plotly, which follows.
} else {
  start();
}

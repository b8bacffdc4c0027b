// The report's page: its controls, its table and its sections. Text enters only through `element`.

const $ = (id) => document.getElementById(id);
const report = JSON.parse($("data").textContent);
const state = { group: null, selection: null, sort: null, limit: 50 };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Filtering

// A name with the word test, as in test/loss or Acc_test.
const isTest = (text) => /(?<![a-z])test(?![a-z])/i.test(text);
const isHidden = (name) => !$("test").checked && isTest(name) && name !== state.group.metric;
const shownColumns = () => state.group.columns.filter((column) => column.scale || !isHidden(column.name));

// Logs and warnings may quote a test score too.
const withoutTestScores = (text) => text.split("\n").map((line) => (isHidden(line) && /\d\.\d/.test(line)
  && !line.includes('File "') ? "(This line has a test score. The switch shows it.)" : line)).join("\n");

// Turns `optim.lr<0.01`, `name=big*` or a text to find into a test of a row.
function condition(term, columns) {
  const [, name, relation, wanted] = term.match(/^(\S+?)\s*(<=|>=|!=|<|>|==?)\s*(.*)$/) ?? [];
  const column = columns.find((each) => each.name === name);
  if (!column) {
    state.hint ||= name ? `There is no column ${name}. ` : "";
    return (row) => columns.some(({ index }) => row.cells[index].toLowerCase().includes(term.toLowerCase()));
  }
  const limit = wanted === "" ? NaN : Number(wanted), squeezed = (text) => text.replaceAll(" ", "");
  const pattern = new RegExp(`^${squeezed(wanted).replace(/[\\^$.+?()[\]{}|]/g, "\\$&").replace(/\*+/g, ".*")}$`);
  return (row) => {
    const x = row.numbers[column.index] ?? NaN, cell = row.cells[column.index];
    const isEqual = x === limit || (name === "tags" ? cell.split(", ") : [cell]).some((each) => pattern.test(squeezed(each)));
    return { "<": x < limit, "<=": x <= limit, ">": x > limit, ">=": x >= limit, "!=": !isEqual }[relation] ?? isEqual;
  };
}

function shownRows() {
  const terms = $("filter").value.trim().split(/(?<![<>=\s])\s+(?=[^\s<>=!]+\s*(?:[<>=]|!=))/).filter(Boolean);
  state.hint = "";
  const tests = terms.map((term) => condition(term, shownColumns()));
  return state.group.rows.filter((row) => (state.selection?.has(row.id) ?? true)
    && tests.every((test) => test(row)));
}

function select(ids) {
  state.selection = ids && new Set(ids);
  draw();
}

// The table

function compare(a, b) {
  if (!state.sort) return (a.standing ?? 1e9) - (b.standing ?? 1e9);
  const { index, sign } = state.sort, [x, y] = [a.numbers[index], b.numbers[index]];
  const isBlank = (row) => row.cells[index] === "" || row.cells[index] === "nan";
  return isBlank(a) - isBlank(b) || sign * (x !== null && y !== null ? x - y : byText(a.cells[index], b.cells[index]));
}

function drawTable(rows) {
  const columns = shownColumns(), style = (column) => (column.isText ? "text" : "");
  const head = columns.map((column) => {
    const sign = state.sort?.index === column.index ? state.sort.sign : 0;
    const onclick = () => {
      state.sort = { index: column.index, sign: -sign || 1 };
      drawTable(rows);
      $("table").querySelector("[aria-sort] button").focus({ preventScroll: true });
    };
    const ariaSort = { 1: "ascending", "-1": "descending" }[sign] ?? null;
    return element("th", { className: style(column), ariaSort, onclick }, element("button", {}, column.name));
  });
  const body = [...rows].sort(compare).slice(0, state.limit).map((row) => element("tr",
    { className: report.isRun ? "" : row.rank === 1 ? "best" : row.rank ? "" : "unfinished" },
    ...columns.map((column) => element("td", { className: style(column) }, row.cells[column.index]))));
  $("table").replaceChildren(element("table", {},
    element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body)));
  $("table").style.setProperty("--name-width", `${head[0]?.getBoundingClientRect().width}px`);
  Object.assign($("more"), { hidden: rows.length <= state.limit, textContent: `Show all ${rows.length} rows` });
}

// Figures. Each is drawn when it comes near the screen, which keeps a large report quick.

// plotly takes a second to start, so it comes last in the file, and the table does not wait for it.
const hasPlotly = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

const watcher = new IntersectionObserver((changes) => {
  for (const { target } of changes.filter((change) => change.isIntersecting)) {
    watcher.unobserve(target);
    hasPlotly.then(() => target.isConnected && target.draw());
  }
}, { rootMargin: "300px" });

function figure(title, plot, { height = 290, minWidth = 0, wide = false } = {}) {
  const area = element("div", { className: "plot" });
  Object.assign(area.style, { height: `${height}px`, minWidth: `${minWidth}px` });
  area.draw = async () => {
    const [traces, layout, within] = plot();
    await Plotly.newPlot(area, traces, { margin: { l: 10, r: 12, t: 12, b: 10 }, showlegend: false,
      hovermode: "closest", autotypenumbers: "strict", font: { family: "system-ui, sans-serif", size: 12 },
      hoverlabel: { bgcolor: "#fff", align: "left" }, legend: { orientation: "h", y: 1.01, yanchor: "bottom" },
      ...layout }, { displayModeBar: false, responsive: true, showTips: false });
    area.on?.("plotly_selected", (event) => {
      if (!event?.range) return;
      const ids = within ? within(event.range).map((row) => row.id) : event.points.map((point) => point.customdata);
      if (ids.length) setTimeout(() => select(ids)); // once plotly has finished with this plot
    });
  };
  watcher.observe(area);
  return element("figure", { className: wide ? "wide" : "" }, ...(title ? [element("figcaption", {}, title)] : []), area);
}

function section(title, note, figures, size = "") {
  if (!figures.length) return [];
  return [element("h2", {}, title), ...(note ? [element("p", { className: "note" }, note)] : []),
    element("div", { className: `figures ${size}` }, ...figures)];
}

function searchSections(group, rows) {
  const keys = keysOf(group), shares = importances(group, rows);
  if (!rows.some((row) => row.standing)) return [];
  const place = (key) => [...shares.map(([name]) => name), key.name].indexOf(key.name);
  const overview = [];
  if (report.isSweep) overview.push(figure("The best so far", () => progressPlot(group, rows), { height: 340 }));
  if (shares.length) {
    overview.push(figure("Which keys matter", () => barPlot(shares, "share of the differences in rank that it explains"),
      { height: Math.max(340, 22 * shares.length) }));
  }
  if (keys.length > 1) {
    overview.push(figure("All keys at once", () => parallelPlot(group, rows),
      { height: 380, minWidth: 84 * (keys.length + 1), wide: true }));
  }
  const effects = [...keys].sort((a, b) => place(a) - place(b))
    .map((key) => figure("", () => keyPlot(group, rows, key), { height: 230 }));
  const note = "Drag a box over points, or over an axis of the lines, to select them."
    + (rows.length > MANY ? " The points are the best trials and a sample of the others, but a box selects from all." : "");
  return [...section("The search", note, overview, "large"),
    ...section(`${group.metric} against each key`, "", effects, "small")];
}

function curveSection(group, rows) {
  const names = [...new Set(rows.flatMap((row) => Object.keys(row.curves)))]
    .filter((name) => !isHidden(name) && (report.isRun || !name.startsWith("time/")));
  const place = (name) => [name === group.metric, name === "train/loss", name.startsWith("val/"), true].indexOf(true);
  return section("Learning curves", "", names.sort((a, b) => place(a) - place(b)).map((name) => figure(
    report.isRun ? name : "", () => curvePlot(group, rows, name, report.isRun), { height: report.isRun ? 230 : 320 },
  )), report.isRun ? "small" : "large");
}

function exhibit(each) {
  const caption = element("figcaption", {}, each.title);
  if (each.test && !$("test").checked) {
    return element("figure", {}, caption, element("button", { onclick: () => $("test").click() }, "Show test results"));
  }
  switch (each.kind) {
    case "matrix":
      return figure(each.title, () => matrixPlot(each), { height: Math.max(340, 120 + 16 * each.classes.length) });
    case "bars":
      return figure(each.title, () => barPlot(each.shares, ""), { height: Math.max(290, 50 + 20 * each.shares.length) });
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
  const shown = new Set(rows.map((row) => row.id));
  const parts = group.failures.flatMap((failure) => {
    const names = failure.rows.filter((id) => shown.has(id)).map((id) => group.rows[id].cells[0]);
    if (!names.length) return [];
    const who = names.slice(0, 8).join(", ") + (names.length > 8 ? ` and ${names.length - 8} more` : "");
    const log = element("details", { open: report.isRun }, element("summary", {},
      `The end of the log of ${group.rows[failure.rows[0]].cells[0]}`), element("pre", {}, withoutTestScores(failure.log)));
    return [element("p", { className: "error" }, failure.error),
      element("p", {}, failure.shared ? `${who}, with ${failure.shared}` : who), ...(failure.log ? [log] : [])];
  });
  return parts.length ? [element("h2", {}, "What failed, and why"), ...parts] : [];
}

// The whole page

function drawFindings() {
  $("findings").hidden = !state.group.findings.length;
  $("findings").replaceChildren(...state.group.findings.flatMap(([question, answer]) => [element("dt", {}, question),
    element("dd", {}, question.includes("warn") ? withoutTestScores(answer) : answer)]));
}

function draw() {
  const { group } = state, rows = shownRows();
  const memory = report.isSweep && rows.some((row) => row.memory) ? [figure("", () => memoryPlot(group, rows), { height: 200 })] : [];
  $("clear").hidden = !state.selection;
  $("count").textContent = rows.length < group.rows.length ? `${state.hint}${rows.length} of ${group.rows.length} shown` : "";
  drawFindings();
  drawTable(rows);
  const sections = $("sections");
  sections.style.minHeight = `${sections.offsetHeight}px`; // or the page would jump
  for (const old of sections.querySelectorAll(".js-plotly-plot")) Plotly.purge(old);
  sections.replaceChildren(
    ...(report.isRun ? [] : searchSections(group, rows)),
    ...curveSection(group, rows),
    ...section(report.isRun ? "What the task left" : `What ${group.best?.[0]} left`, "", group.exhibits.map(exhibit), "large"),
    ...section("Peak memory", "", memory, "large"),
    ...failureSection(group, rows),
    ...report.texts.flatMap(([title, text]) => [element("h2", {}, title), element("pre", {}, text)]),
  );
  sections.style.minHeight = "";
}

function show(number) {
  const group = { rows: [], columns: [], exhibits: [], failures: [], ...report.groups[number] };
  group.rows.forEach((row, id) => { row.id = id; });
  group.columns.forEach((column, index) => Object.assign(column,
    { index, isText: group.rows.every((row) => row.numbers[index] === null) }));
  Object.assign(state, { group, selection: null, sort: null });
  $("group").selectedIndex = number;
  [...$("groups").querySelectorAll("tbody tr")].forEach((row, n) => row.classList.toggle("best", n === number));
  const keys = report.isRun ? null : importanceInWords(group);
  if (keys) group.findings = group.findings.toSpliced(1, 0, ["Which keys matter?", keys]);
  draw();
}

function listGroups() {
  const cells = (tag, texts) => texts.map((text) => element(tag, { className: "text" }, text));
  const rows = report.groups.map((group, n) => element("tr", { onclick: () => show(n) },
    ...cells("td", [group.name, ...(group.best ?? [group.findings[0][1].split("\n")[0], ""])])));
  const score = report.isSweep ? report.groups.find((group) => group.metric)?.metric : null;
  $("groups").append(element("table", {}, element("thead", {},
    element("tr", {}, ...cells("th", [report.groupKey, "best", score ?? "score"]))), element("tbody", {}, ...rows)));
  $("group").append(...report.groups.map((group) => element("option", {}, group.name)));
  $("group-label").firstChild.textContent = report.groupKey;
}

const hasGroups = report.groups.length > 1 || (report.isSweep && report.groupKey);
if (hasGroups) listGroups();
$("groups").hidden = $("group-label").hidden = !hasGroups;
$("filter").hidden = report.isRun;
$("summary").textContent = report.summary;
$("group").onchange = () => show($("group").selectedIndex);
$("filter").oninput = () => {
  clearTimeout(state.typing);
  state.typing = setTimeout(draw, 150);
};
$("test").onchange = draw;
$("clear").onclick = () => select(null);
$("more").onclick = () => {
  state.limit = Infinity;
  drawTable(shownRows());
};
show(Math.max(0, report.groups.findIndex((group) => group.best)));

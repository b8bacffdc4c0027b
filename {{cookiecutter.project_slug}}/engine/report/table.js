// The table of runs: on the screen, on paper, and as a CSV or LaTeX file.

// Those that `compare.py --columns` asked for, or else all.
function listedColumns() {
  const { columns } = state.group, chosen = report.options.columns;
  const listed = chosen.length ? chosen.map((name) => columns.find((column) => column.name === name)) : columns;
  return listed.filter((column) => column && !isHidden(column));
}

// Sorts by the chosen column, with its empty cells last, or else by rank.
function inOrder(rows) {
  const { name, sign } = state.sort, index = state.group.columns.findIndex((column) => column.name === name);
  if (index < 0) return rows.toSorted((a, b) => sign * (placeOf(a) - placeOf(b)));
  const isBlank = (row) => row.cells[index] === "" || row.cells[index] === "nan";
  const number = (row) => row.numbers[index] ?? { inf: Infinity, "-inf": -Infinity }[row.cells[index]];
  const isText = (row) => typeof number(row) !== "number";
  return rows.toSorted((a, b) => isBlank(a) - isBlank(b) || sign * (isText(a) - isText(b)
    || (isText(a) ? byText(a.cells[index], b.cells[index]) : number(a) - number(b))));
}

function tableOf(columns, rows) {
  const style = (column) => (column.isText ? "text" : column.name === state.group.metric ? "score" : "");
  const head = columns.map((column) => {
    const sign = state.sort.name === column.name ? state.sort.sign : 0;
    const onclick = () => {
      state.sort = { name: column.name, sign: -sign || 1 };
      drawTable();
      $("table").querySelector("[aria-sort] button").focus({ preventScroll: true });
    };
    const ariaSort = { 1: "ascending", "-1": "descending" }[sign] ?? null;
    const name = state.isPrinting ? column.name : element("button", {}, column.name);
    return element("th", { className: style(column), ariaSort, onclick }, name);
  });
  const cell = (text) => (text.length > 24 ? element("div", { className: "long" }, text) : text);
  const body = rows.map((row) => element("tr",
    { className: report.isRun ? "" : row.rank === 1 ? "best" : row.rank ? "" : "unfinished" },
    ...columns.map((column) => element("td", { className: style(column) }, cell(row.cells[column.index])))));
  return element("table", {}, element("thead", {}, element("tr", {}, ...head)), element("tbody", {}, ...body));
}

function drawTable() {
  const limit = state.showsAll ? Infinity : state.isPrinting ? 20 : 50;
  const columns = listedColumns(), rows = inOrder(state.rows).slice(0, limit);
  const { scrollLeft, scrollTop } = $("table");
  $("table").replaceChildren(tableOf(columns, rows));
  const widths = [...$("table").querySelectorAll("th")].map((cell) => cell.getBoundingClientRect().width);
  $("table").style.setProperty("--name-width", `${widths[0]}px`);
  $("table").scrollTo(scrollLeft, scrollTop);
  Object.assign($("more"), { hidden: rows.length === state.rows.length,
    textContent: state.isPrinting ? `The first ${rows.length} of ${state.rows.length} rows` : `Show all ${state.rows.length} rows` });
  if (!state.isPrinting) return;
  // Paper cannot scroll, so the columns that do not fit go into further tables, each with the names.
  const parts = [[]];
  let used = widths[0];
  for (let n = 1; n < columns.length; n++) {
    if (used + widths[n] > document.body.clientWidth && parts.at(-1).length) {
      parts.push([]);
      used = widths[0];
    }
    parts.at(-1).push(columns[n]);
    used += widths[n];
  }
  $("table").replaceChildren(...parts.map((part) => tableOf([...columns.slice(0, 1), ...part], rows)));
}

// The two files are like those that formats.py writes.

const NOT_FOR_A_PAPER = ["folder", "tags", "error", "peak_memory_mb"];

function asCsv(columns, rows) {
  const quoted = (text) => (/[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  // An apostrophe keeps a spreadsheet from running a text as a formula.
  const guarded = (text) => quoted(/^\s*[=+\-@]/.test(text) && !Number.isFinite(Number(text)) ? `'${text}` : text);
  const fields = columns.flatMap(({ name, index }) => [
    [name, (row) => (name === "age" ? null : row.numbers[index]) ?? guarded(row.cells[index])],
    ...(rows.some((row) => index in row.spreads) ? [[`${name} std`, (row) => row.spreads[index] ?? ""]] : []),
  ]);
  const lines = [fields.map(([name]) => guarded(name)), ...rows.map((row) => fields.map(([, of]) => of(row)))];
  return lines.map((line) => `${line.join(",")}\n`).join("");
}

function asLatex(columns, rows) {
  const isNumber = (row, { name, index }) => name !== "age" && row.numbers[index] !== null;
  const text = (cell) => [...cell.replace(/\p{C}/gu, " ")].map((sign) => report.tex[sign] ?? sign).join("")
    .replace(/([-,])\{\}(?!\1)/g, "$1");
  const number = (cell) => `$${cell.replace(/e\+?(-?)0*(\d+)/g, " \\times 10^{$1$2}").replace("±", "\\pm")}$`;
  const line = (cells) => `${cells.join(" & ")} \\\\`;
  const sides = columns.map((column) => (rows.some((row) => isNumber(row, column)) ? "r" : "l"));
  const body = rows.map((row) => columns.map((column) => (isNumber(row, column) ? number : text)(row.cells[column.index])));
  return ["% Needs \\usepackage{booktabs}.", `\\begin{tabular}{${sides.join("")}}`, "\\toprule",
    line(columns.map((column) => text(column.name))), "\\midrule", ...body.map(line),
    "\\bottomrule", "\\end{tabular}", ""].join("\n");
}

function saveTable(suffix, format) {
  const isForAPaper = format === asLatex && !report.options.columns.length;
  const columns = listedColumns().filter(({ name }) => !(isForAPaper && NOT_FOR_A_PAPER.includes(name)));
  const text = format(columns, inOrder(state.rows));
  download("table", suffix, URL.createObjectURL(new Blob([text])));
}

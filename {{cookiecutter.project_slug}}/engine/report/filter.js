// The filter: a text to find, and after it conditions such as `optim.lr < 0.01` or `name = big*`.

const RELATIONS = { "=": "=", "==": "=", "!=": "!=", "≠": "!=", "<": "<", ">": ">",
  "<=": "<=", "=<": "<=", "≤": "<=", ">=": ">=", "=>": ">=", "≥": ">=" };
const ORDERINGS = { "<": (x, y) => x < y, "<=": (x, y) => x <= y, ">": (x, y) => x > y, ">=": (x, y) => x >= y };
const withoutJoiner = (text) => text.trim().replace(/\s*(,|;|&&?|(^|\s)and)$/i, "");
const unquoted = (text) => text.replace(/^(["'`])(.*)\1$/, "$2");
const squeezed = (text) => text.replaceAll(" ", "").toLowerCase();

// Splits a text into a column's name at its end, and what comes before. A name may have spaces,
// and its last part is enough, as in `lr`, if no other column ends so.
function endingColumn(text, columns) {
  const starts = [0, ...[...text.matchAll(/[\s,;&]+(?=\S)/g)].map((gap) => gap.index + gap[0].length)];
  const splits = starts.map((at) => ({ before: text.slice(0, at), name: unquoted(text.slice(at).trim()) }));
  const ways = [(full, name) => full === name, (full, name) => full.toLowerCase() === name.toLowerCase(),
    (full, name) => [..."./"].some((mark) => full.toLowerCase().endsWith(mark + name.toLowerCase()))];
  for (const fits of ways) {
    for (const split of splits) {
      const found = columns.filter((column) => fits(column.name, split.name));
      const shown = found.filter((column) => !isHidden(column));
      if (found.length) return { ...split, found: shown.length ? shown : found };
    }
  }
  return { ...splits.at(-1), found: [] };
}

// Returns a test of a row, or a sentence that says why the condition cannot be applied.
function condition({ name, found, relation, wanted }, group) {
  const [column] = found, limit = wanted === "" ? NaN : Number(wanted);
  if (!name || !Number.isNaN(Number(name))) return `Write the column first, as in ${group.metric} < 1.`;
  if (!column) return `There is no column ${name}.`;
  if (found.length > 1) return `${name} may mean ${found.map((each) => each.name).join(" or ")}.`;
  if (isHidden(column)) return `Switch on the test scores to filter by ${column.name}.`;
  if (wanted === "") return `${name} ${relation} needs a value.`;
  const isSeveral = /,|\||(^|\s)or(\s|$)/i.test(wanted) && !wanted.includes("*");
  if (isSeveral && !group.rows.some((row) => squeezed(row.cells[column.index]) === squeezed(wanted))) {
    return `${name} takes one value. All conditions must hold, so there is no "or".`;
  }
  if (relation in ORDERINGS) {
    if (Number.isNaN(limit)) return `${wanted} is not a number.`;
    if (column.isText) return `${column.name} holds no numbers.`;
    return (row) => ORDERINGS[relation](row.numbers[column.index] ?? NaN, limit);
  }
  const pattern = new RegExp(`^${squeezed(wanted).replace(/[\\^$.+?()[\]{}|]/g, "\\$&").replace(/\*+/g, ".*")}$`);
  return (row) => {
    const cell = row.cells[column.index], texts = column.name === "tags" ? cell.split(", ") : [cell];
    const isEqual = row.numbers[column.index] === limit || texts.some((text) => pattern.test(squeezed(text)));
    return isEqual === (relation === "=");
  };
}

// Returns the rows that pass, and what is wrong with the filter. A faulty condition is left out.
function filtered(group, text) {
  const columns = group.columns.filter((column) => !isHidden(column));
  const holding = (wanted) => (row) => columns.some(({ index }) => row.cells[index].toLowerCase().includes(wanted.toLowerCase()));
  const pieces = text.trim().split(/(<=|>=|=<|=>|!=|==|[=<>≤≥≠])/), terms = [];
  let words = pieces.pop();
  while (pieces.length) { // From the right, since a value ends where the next column's name begins.
    const relation = RELATIONS[pieces.pop()], { before, ...column } = endingColumn(pieces.pop(), group.columns);
    terms.unshift({ ...column, relation, wanted: unquoted(withoutJoiner(words)) });
    words = before;
  }
  words = unquoted(withoutJoiner(words));
  const tests = terms.map((term) => condition(term, group));
  const problems = tests.filter((test) => typeof test === "string");
  if (problems.length && group.rows.some(holding(text.trim()))) { // It is a text that has such a sign in it.
    return [group.rows.filter(holding(text.trim())), []];
  }
  const texts = group.rows.some(holding(words)) ? [words] : words.split(/\s+/);
  const checks = [...texts.map((each) => [holding(each), `the text "${each}"`]),
    ...terms.map(({ name, relation, wanted }, n) => [tests[n], `${name} ${relation} ${wanted}`])]
    .filter(([test]) => typeof test !== "string");
  const rows = group.rows.filter((row) => checks.every(([test]) => test(row)));
  if (group.rows.length && !rows.length) {
    const unmet = checks.find(([test]) => !group.rows.some(test));
    problems.push(unmet ? `No row has ${unmet[1]}.` : "No row meets all of these at once.");
  }
  return [rows, problems];
}

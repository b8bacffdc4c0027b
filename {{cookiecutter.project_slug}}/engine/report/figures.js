// A figure: drawing its plot, saving it, and dragging a box in it.

// plotly takes a second to start, so it comes last in the file, and the table does not wait for it.
const hasPlotly = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

// Each plot is drawn when it comes near the screen, which keeps a large report quick.
const watcher = new IntersectionObserver((changes) => {
  for (const { target } of changes.filter((change) => change.isIntersecting)) {
    watcher.unobserve(target);
    hasPlotly.then(() => target.isConnected && !target.data && target.draw());
  }
}, { rootMargin: "300px" });

// Calls a function of plots.js in a theme, and completes its layout.
function themed(plot, theme) {
  ink = theme;
  const [data, own, within] = plot();
  const layout = { margin: { l: 10, r: 16, t: 16, b: 10 }, showlegend: false, hovermode: "closest",
    autotypenumbers: "strict", paper_bgcolor: ink.paper, plot_bgcolor: ink.paper,
    font: { family: "Helvetica, Arial, sans-serif", size: 12, color: ink.text },
    hoverlabel: { bgcolor: ink.paper, font: { color: ink.text }, align: "left" },
    legend: { orientation: "h", y: 1.01, yanchor: "bottom" }, ...(within && { dragmode: false }), ...own };
  return { data, layout, within };
}

function figure(title, plot, { height = 290, minWidth = 0, wide = false } = {}) {
  const area = element("div", { className: "plot" });
  Object.assign(area.style, { height: `${height}px`, minWidth: `${minWidth}px` });
  area.draw = () => {
    const { data, layout, within } = themed(plot, prefersDark.matches && !state.isPrinting ? DARK : LIGHT);
    Plotly.newPlot(area, data, layout, { displayModeBar: false, responsive: !state.isPrinting, showTips: false });
    if (state.isPrinting) area.style.zoom = Math.min(1, area.parentNode.clientWidth / area.clientWidth);
    if (within) selectsByBox(area, (box) => select(within(box), title));
  };
  watcher.observe(area);
  const save = async (format) => { // A file is for a paper or a slide, so it is light in any theme.
    await hasPlotly;
    const { data, layout } = themed(plot, LIGHT), scale = format === "png" ? 3 : 1;
    download(title, format, await Plotly.toImage({ data, layout }, { format, scale, height, width: area.clientWidth }));
  };
  const buttons = ["svg", "png"].map((format) => element("button",
    { className: "save", title: `Save this plot as ${format.toUpperCase()}`, onclick: () => save(format) }, format.toUpperCase()));
  const made = element("figure", { className: wide ? "wide" : "" },
    element("figcaption", {}, element("span", {}, title), ...buttons), element("div", { className: "frame" }, area));
  made.dataset.name = title;
  return made;
}

// plotly's own selection starts only between the axes, and takes a narrow box for a whole band.
function selectsByBox(area, onBox) {
  area.classList.add("selects");
  area.onpointerdown = (start) => {
    if (start.button || start.pointerType === "touch" || start.target.closest(".legend")) return;
    start.preventDefault();
    const box = state.box = element("div", { id: "box" });
    const sides = (end) => [[start.pageX, end.pageX], [start.pageY, end.pageY]].map((pair) => pair.sort((a, b) => a - b));
    document.body.append(box);
    area.setPointerCapture(start.pointerId);
    area.onpointermove = (end) => {
      const [[left, right], [top, bottom]] = sides(end);
      box.style.cssText = `left: ${left}px; top: ${top}px; width: ${right - left}px; height: ${bottom - top}px`;
    };
    area.onpointerup = area.onpointercancel = (end) => {
      box.remove();
      state.box = area.onpointermove = area.onpointerup = area.onpointercancel = null;
      const [xs, ys] = sides(end), inner = area.querySelector(".nsewdrag").getBoundingClientRect();
      if (end.type !== "pointerup" || xs[1] - xs[0] + ys[1] - ys[0] < 5) return; // That was a click.
      const values = ({ range: [a, b], type }, shares) => shares.map((share) => a + share * (b - a))
        .map((value) => (type === "log" ? 10 ** value : value)).sort((x, y) => x - y);
      onBox({ x: values(area.layout.xaxis, xs.map((x) => (x - scrollX - inner.left) / inner.width)),
        y: values(area.layout.yaxis, ys.map((y) => (inner.bottom + scrollY - y) / inner.height)) });
    };
  };
}

function download(name, suffix, href) {
  const parts = [report.title, hasGroups() ? state.group.name : "", name].filter(Boolean);
  element("a", { href, download: `${parts.join("-").replace(/[^\p{L}\p{N}_-]+/gu, "-").slice(0, 120)}.${suffix}` }).click();
}

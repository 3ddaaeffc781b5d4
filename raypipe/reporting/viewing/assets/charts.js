// Charts, through Plotly.

const PALETTE = ["#2563c9", "#e06010", "#1d9a6c", "#9a4fc9", "#c9a017", "#d1407d", "#14a3b8", "#6b7280"];

// Plotly reads tags in a name.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function tracesOf(series, place, isStacked) {
  const color = PALETTE[place % PALETTE.length];
  const common = { x: series.x, y: series.y, name: plain(series.name), legendgroup: String(place) };
  if (isStacked) return [{ ...common, type: "bar", marker: { color } }];
  const line = { ...common, mode: series.x.length > 40 ? "lines" : "lines+markers", line: { color, width: 2 } };
  if (!series.low) return [line];
  const band = {
    ...common,
    x: [...series.x, ...[...series.x].reverse()],
    y: [...series.high, ...[...series.low].reverse()],
    mode: "lines",
    fill: "toself",
    fillcolor: `${color}26`,
    line: { width: series.x.length > 1 ? 0 : 2, color },
    hoverinfo: "skip",
    showlegend: false,
  };
  const text = series.low.map((low, n) => `${fixed(low)} to ${fixed(series.high[n])}`);
  return [band, { ...line, text }];
}

function shade([first, last]) {
  const span = { x0: first - 0.5, x1: last + 0.5, yref: "paper", y0: 0, y1: 1 };
  return { ...span, type: "rect", layer: "below", fillcolor: "#fdeedd", line: { width: 0 } };
}

function drawChart(chart, plot, shaded) {
  const last = Math.max(...chart.series.map((series) => series.x.at(-1)));
  const layout = {
    margin: { l: 44, r: 10, t: 8, b: 38 },
    font: { family: "system-ui, sans-serif", size: 11 },
    xaxis: { title: { text: chart.axis }, zeroline: false, dtick: chart.axis === "step" && last < 8 ? 1 : undefined },
    yaxis: { hoverformat: ".3~f", automargin: true, zeroline: false, rangemode: "tozero" },
    shapes: shaded.map(shade),
    barmode: "stack",
    hovermode: "x unified",
    showlegend: chart.series.length > 1 || Boolean(chart.series[0].low),
    legend: { orientation: "h", y: 1.02, yanchor: "bottom", traceorder: "normal" },
  };
  const traces = chart.series.flatMap((series, place) => tracesOf(series, place, chart.is_stacked));
  Plotly.newPlot(plot, traces, layout, { displayModeBar: false, responsive: true });
}

function charts(block) {
  const cards = block.charts.map((chart) => {
    const plot = el("div", { class: "plot" });
    if (chart.series.length > 2) plot.classList.add("tall"); // The legend takes its room from the plot.
    setTimeout(() => drawChart(chart, plot, block.shaded)); // By then it is in the page, and has a width.
    return el("div", { class: "card" }, el("h3", {}, chart.title), plot);
  });
  return [el("h2", {}, block.title, faint(block.note)), el("div", { class: "charts" }, cards)];
}

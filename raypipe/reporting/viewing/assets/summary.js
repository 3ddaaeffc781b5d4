// Headline numbers, tables, sentences and warnings.

const OPEN_WARNINGS = 2;

function figures({ title, figures }) {
  const cards = figures.map(([name, value, remark]) =>
    el("div", { class: "card" }, faint(name), el("strong", {}, value), faint(remark)),
  );
  return [title && el("h2", {}, title), el("div", { class: "figures" }, cards)];
}

function table({ title, rows }) {
  const lines = rows.map((row, n) => el("tr", {}, row.map((cell) => el(n ? "td" : "th", {}, cell))));
  return [title && el("h2", {}, title), el("div", { class: "card scrolls" }, el("table", { class: "plain" }, lines))];
}

function notes({ leads, lines }) {
  return el("div", { class: "card notes" }, lines.map((line, n) => el("p", n < leads ? { class: "lead" } : {}, line)));
}

function foldedWarnings(texts) {
  const lines = texts.map((text) => el("p", { class: "warning" }, text));
  const rest = lines.splice(OPEN_WARNINGS);
  const label = `${count(rest.length)} more ${rest.length > 1 ? "warnings" : "warning"}`;
  return [lines, rest.length > 0 && el("details", { class: "warnings" }, el("summary", {}, label), rest)];
}

// The same questions, as two or more sets of weights answered them.

const ROWS_AT_ONCE = 100;

function answerCell({ text, searches, metric, score, is_right, verdict }, sought, isPreformatted) {
  const said = text === null ? faint("no answer") : el(isPreformatted ? "pre" : "strong", {}, marked(text, sought));
  return el(
    "td",
    {},
    searches.map((query) => el("div", { class: "faint" }, "search: ", marked(query, sought))),
    said,
    el("div", {}, chip(rewardColour(Number(is_right ?? score))), faint(` ${verdict && `${verdict}, `}${metric} ${fixed(score)}`)),
  );
}

function answers({ columns, rows, total, filters: totals, is_preformatted, note }) {
  const options = Object.entries(totals).map(([name, n]) => el("option", { value: name }, `${name} (${count(n)})`));
  const kind = el("select", { "aria-label": "questions" }, options);
  const hasDatasets = rows.some((row) => row.dataset !== rows[0].dataset);
  const text = el("input", { type: "search", placeholder: "Search questions and answers", "aria-label": "question" });
  const [counted, table] = [el("div", { class: "count faint" }), el("table", { class: "answers" })];
  const more = el("button", { class: "more", onclick: () => update(table.rows.length - 1 + ROWS_AT_ONCE) }, "Show more");
  const textOf = (row) => [row.question, hasDatasets ? row.dataset : "", row.golds, ...row.answers.flatMap((each) => [each.text, ...each.searches])];

  function update(most) {
    const sought = text.value;
    const passing = rows.filter((row) => row.filters.includes(kind.selectedIndex));
    const found = passing.filter((row) => textOf(row).join("\n").toLowerCase().includes(sought.toLowerCase()));
    const sample = `This is a sample: the page holds ${count(passing.length)} of the ${count(totals[kind.value] ?? 0)} such questions.`;
    refill(counted, `${count(found.length)} of ${count(total)} questions. ${note} `, passing.length < totals[kind.value] && sample);
    const shown = found.slice(0, most).map((row) => {
      const golds = row.golds && el(is_preformatted ? "pre" : "div", { class: "faint" }, row.golds);
      const dataset = hasDatasets && el("div", { class: "faint" }, marked(row.dataset, sought));
      return el("tr", {}, el("td", {}, dataset, marked(row.question, sought), golds), row.answers.map((each) => answerCell(each, sought, is_preformatted)));
    });
    refill(table, el("tr", {}, ["question", ...columns].map((name) => el("th", {}, name))), shown);
    more.hidden = found.length <= most;
  }

  update(ROWS_AT_ONCE);
  const filters = el("div", { class: "filters", oninput: () => update(ROWS_AT_ONCE) }, text, kind);
  return [filters, counted, el("div", { class: "card" }, table), more];
}

// All that is known of one node.

function factsOf(node) {
  const [{ info }, asked] = [node, node.path[0].info];
  const under = `mean of ${node.leaves.length} below`;
  const rows = [["node", [el("strong", {}, node.id), node.parent === null ? ", the prompt" : `, turn ${turnOf(node)}`]]];
  if (node.kept) {
    const parts = Object.entries(node.parts ?? {}).map(([name, value]) => `${name}\u00a0${fixed(value)}`);
    const verdict = node.verdict ? `, ${VERDICTS[node.verdict]} ${node.verdict}` : "";
    rows.push(["reward", fixed(node.reward) + verdict], ["its parts", parts.join(", ")], ["advantage", signed(node.advantage)]);
  } else if (node.leaves.length) {
    rows.push(["reward", `${fixed(rewardOf(node))} (${under})`], ["advantage", `${signed(advantageOf(node))} (${under})`]);
  } else {
    rows.push(["reward", "none: this branch was not trained"]);
  }
  if (node.parent !== null) {
    const weights = `with version ${node.versions.join(", then ")} of the weights`;
    rows.push(["wrote", `${node.tokens} tokens ${weights}, ended by ${node.ended}${isMalformed(node) ? ", malformed" : ""}`]);
  }
  if (isChat(node) && Number.isFinite(info.reward)) rows.push(["this turn paid", fixed(info.reward)]);
  if (info.truncated) rows.push(["observation", "cut to fit"]);
  if (isDrawn(asked)) {
    const belief = `α ${fixed(asked.alpha)}, β ${fixed(asked.beta)}, drew θ ${fixed(asked.theta)}`;
    rows.push(["Thompson", `${belief}, at depth ${asked.depth}`]);
  }
  const start = node.path.findLast((each) => each.fork);
  if (start) rows.push(["its fork", start.parent === null || start.above.children.length < 2 ? start.fork : `At ${start.above.id}. ${start.fork}`]);
  for (const child of node.children) rows.push([`fork to ${child.id}`, child.fork]);
  const cells = rows.filter(([, value]) => value).map((row) => el("tr", {}, row.map((cell) => el("td", {}, cell))));
  return el("table", { class: "facts" }, cells);
}

function testsOf(title, trial) {
  if (!isGraded(trial)) return null;
  const chips = [...trial.results].map((result) => chip(result === "F" ? "#e5685c" : rewardColour(1)));
  return [el("h3", {}, `${title} ${passed(trial)} tests `, chips), el("pre", {}, trial.feedback)];
}

function diffOf(lines) {
  const kinds = { "+": "added", "-": "removed" };
  const shown = lines.map((line) => el("div", { class: kinds[line[0]] ?? "" }, line));
  return [el("h3", {}, "Change from its parent"), el("pre", {}, lines.length ? shown : "None.")];
}

function describeNode(node, sought, asTokens) {
  const key = [el("span", { class: "wrote" }, "written"), el("span", { class: "given" }, "given")];
  const about = [factsOf(node), node.diff && diffOf(node.diff), testsOf("It passes", node.info), testsOf("The program to repair passes", node.info.parent)];
  return [
    el("div", {}, about),
    el("div", { class: "legend" }, el("h3", {}, "The episode"), key, isChat(node) && labelled(asTokens, " as tokens")),
    isChat(node) && !asTokens.checked ? turnsOf(node, sought) : tokensOf(node, sought),
  ];
}

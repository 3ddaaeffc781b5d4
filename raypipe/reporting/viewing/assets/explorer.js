// The tree explorer: filters, a list of groups, one group's trees, and one node.

function legendOf(low, high) {
  const items = [
    [chip(rewardColour(0)), `reward ${fixed(low)} to`, chip(rewardColour(1)), fixed(high)],
    [chip(advantageColour(-2)), "advantage below 0", chip(advantageColour(2)), "above"],
    [chip("var(--grey)"), "filtered out or not trained"],
    ...Object.entries(VERDICTS).map(([name, sign]) => `${sign} ${name}`),
    `${REWRITTEN} context rewritten`,
    "dashed red: malformed",
    "round: folded turns",
  ];
  return el("div", { class: "legend faint" }, items.map((item) => el("span", {}, item)));
}

function explorer({ groups, total }) {
  groups.forEach(link);
  const rewards = groups.flatMap((group) => group.leaves.map((leaf) => leaf.reward));
  const [low, high] = [rewards.reduce((a, b) => Math.min(a, b), 0), rewards.reduce((a, b) => Math.max(a, b), 1)];
  const colourOf = (reward) => rewardColour((reward - low) / (high - low));
  const [filters, trees] = [pathFilters(groups), viewport(colourOf, choose)];
  const [counted, absent] = [el("div", { class: "count faint" }), el("p", { class: "warning absent", hidden: "" })];
  const [question, about] = [el("h3"), faint()];
  const asTokens = el("input", { type: "checkbox", onchange: () => (describe(), asTokens.focus()) });
  const list = el("div", { class: "card groups", onkeydown: onListKey });
  const heading = el("div", { class: "heading" }, about, trees.tools);
  const drawing = el("div", { class: "card drawing" }, question, heading, trees.frame, legendOf(low, high));
  const detail = el("div", { class: "card detail" });
  let [listed, chosen] = [[], null];

  function describe() {
    refill(detail, describeNode(chosen, filters.sought(), asTokens));
    const text = detail.querySelector(".text");
    requestAnimationFrame(() => (text.scrollTop = (text.querySelector("mark") ?? text.querySelector(".here"))?.offsetTop - 120));
  }

  // `record` puts the place in the address, as a new entry of the history or in place of the last.
  function choose(node, record) {
    if (chosen) fill(chosen.group.button, { "aria-current": false, tabindex: -1 }, []);
    chosen = node;
    drawing.hidden = detail.hidden = !node;
    if (!node) return;
    const { group } = node;
    fill(group.button, { "aria-current": true, tabindex: 0 }, []);
    requestAnimationFrame(() => group.button.scrollIntoView({ block: "nearest" }));
    const answers = group.roots[0].info.answers ?? [];
    refill(question, group.question);
    refill(about, answers.length > 0 && `Accepted: ${answers.join("; ")} · `, `problem ${group.problem} · group ${group.id}`);
    trees.show(node, (each) => !each.leaves.some(filters.matches));
    describe();
    if (record) absent.hidden = true;
    record?.({ run: group.run, step: group.step, group: group.id, node: node.name });
  }

  function onListKey(event) {
    const at = listed.indexOf(chosen?.group);
    const to = { ArrowUp: at - 1, ArrowDown: at + 1, PageUp: at - 10, PageDown: at + 10, Home: 0, End: Infinity }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    const group = listed[Math.max(0, Math.min(listed.length - 1, to))];
    choose(filters.firstIn(group), address.replace);
    group.button.focus();
  }

  function relist() {
    listed = groups.filter(filters.firstIn);
    const sample = `This is a sample: ${count(groups.length)} of ${count(total)} groups, and the filters see only those.`;
    refill(counted, `${count(listed.length)} of ${count(groups.length)} groups have a path that matches. `, groups.length < total && sample);
    refill(list, listed.map((group) => group.button));
  }

  function onFilter() {
    relist();
    const group = listed.includes(chosen?.group) ? chosen.group : listed[0];
    choose(group && filters.firstIn(group), address.replace);
  }

  function follow() {
    const place = address.read();
    const group = groups.find((each) => each.run === (place.run ?? "") && String(each.id) === place.group);
    if (!listed.includes(group ?? groups[0])) filters.element.reset();
    relist();
    const node = group?.nodes.find((each) => each.name === place.node);
    absent.hidden = !place.group || Boolean(place.node ? node : group);
    const remedy = !group && place.step ? ` To include step ${place.step}, run \`raypipe view\` with --step ${place.step}.` : "";
    refill(absent, `The address names ${[place.group, place.node].filter(Boolean).join(".")}, which this page does not hold.${remedy}`);
    choose(node ?? filters.firstIn(group ?? groups[0]));
  }

  for (const group of groups) {
    group.button = el(
      "button",
      { tabindex: -1, onclick: () => choose(filters.firstIn(group), address.push) },
      el("div", { class: "question" }, group.question.slice(0, 200)),
      faint([group.run, `step ${group.step}`, `group ${group.id}`].filter(Boolean).join(", ")),
      group.leaves.slice(0, 24).map((leaf) => chip(colourOf(leaf.reward))),
    );
  }
  filters.element.addEventListener("input", onFilter);
  addEventListener("hashchange", follow);
  follow();
  return [filters.element, counted, absent, el("div", { class: "explorer" }, list, drawing, detail)];
}

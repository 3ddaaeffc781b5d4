// The explorer's filters. `matches` tests a trained path, by its last node.

function pathFilters(groups) {
  const number = (name) => el("input", { type: "number", step: "any", "aria-label": name });
  const select = (name, options) => el("select", { "aria-label": name }, options.map((option) => el("option", {}, option)));
  const [firstStep, lastStep] = [number("first step"), number("last step")];
  const [lowest, highest] = [number("lowest reward"), number("highest reward")];
  const [abstained, malformed] = [el("input", { type: "checkbox" }), el("input", { type: "checkbox" })];
  const text = el("input", { type: "search", placeholder: "Search the text, or an id", "aria-label": "text" });
  const runs = [...new Set(groups.map((group) => group.run))];
  const run = select("run", ["every run", ...runs]);
  const outcomes = {
    "all paths": () => true,
    ...(groups.some((group) => group.leaves.some((leaf) => leaf.verdict)) && {
      "wrong answers": (leaf) => leaf.verdict === "wrong",
      "right answers": (leaf) => leaf.verdict === "right",
    }),
    "advantage below 0": (leaf) => leaf.advantage < 0,
    "advantage above 0": (leaf) => leaf.advantage > 0,
  };
  const outcome = select("outcome", Object.keys(outcomes));

  const within = (value, low, high) => !(value < low.valueAsNumber) && !(value > high.valueAsNumber);
  const named = (group) => group.nodes.find((node) => node.id === text.value.trim());
  const holds = (node, sought) => (node.text ??= (node.wrote + node.given).toLowerCase()).includes(sought);
  const isFound = ({ group, path }) =>
    [String(group.id), group.problem_id, ...path.map((node) => node.id)].includes(text.value.trim()) ||
    path.some((node) => holds(node, text.value.toLowerCase()));
  const matches = (leaf) =>
    outcomes[outcome.value](leaf) &&
    within(leaf.reward, lowest, highest) &&
    (!abstained.checked || leaf.parts?.idk > 0) &&
    (!malformed.checked || leaf.parts?.well_formed === 0 || leaf.path.some(isMalformed)) &&
    (!text.value || isFound(leaf));
  const isAdmitted = (group) => within(group.step, firstStep, lastStep) && (!run.selectedIndex || group.run === runs[run.selectedIndex - 1]);

  return {
    element: el(
      "form",
      { class: "filters", autocomplete: "off", onsubmit: (event) => event.preventDefault() },
      text,
      runs.length > 1 && run,
      outcome,
      el("span", {}, "step ", firstStep, " to ", lastStep),
      el("span", {}, "reward ", lowest, " to ", highest),
      labelled(abstained, " abstained"),
      labelled(malformed, " malformed"),
    ),
    sought: () => text.value,
    matches,
    // Return the node to show first in a group, or nothing if the group is filtered out.
    firstIn: (group) => isAdmitted(group) && (named(group) ?? group.leaves.find(matches)),
  };
}

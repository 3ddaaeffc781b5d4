// Draws a group's boxes and the lines between them, in cells of any size. Text is cut to fit, never shrunk.

const END_WIDTH = 104; // Nothing lies to the right of a path's end, so its box may be wider than its cell.
const VERDICTS = { right: "✓", wrong: "✗", abstained: "∅" };
const REWRITTEN = "✂";
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: "12px system-ui, sans-serif" });

const rewardOf = (node) => (node.kept ? node.reward : mean(node.leaves.map((leaf) => leaf.reward)));
const advantageOf = (node) => (node.kept ? node.advantage : mean(node.leaves.map((leaf) => leaf.advantage)));
// A plug-in's notes may have any name.
const isGraded = (info) => typeof info?.results === "string" && /^[.F]+$/.test(info.results);
const isDrawn = (info) => [info.alpha, info.beta, info.theta].every(Number.isFinite);
const isMalformed = (node) => node.info.well_formed === false;
const passed = ({ results }) => `${results.replaceAll("F", "").length} of ${results.length}`;

function labelOf(node) {
  const { info } = node;
  if (node.parent === null) {
    if (isDrawn(info)) return [`${info.parent ? "repair" : "write"}, θ ${fixed(info.theta)}`, `α ${fixed(info.alpha)}  β ${fixed(info.beta)}`];
    return ["prompt", node.group.question];
  }
  if (isGraded(info)) return ["program", `passes ${passed(info)}`];
  if (info.answer != null) return ["answer", info.answer];
  if (node.calls?.length) return [node.calls.length > 1 ? `${node.calls.length} calls` : "call", node.calls.join(", ")];
  if (info.query != null) return ["search", info.query];
  const said = (isChat(node) && textOf(info.messages?.[0]?.content)) || node.wrote;
  return [node.ended?.endsWith("_limit") ? node.ended.replace("_", " ") : (info.action ?? `turn ${turnOf(node)}`), said];
}

// Return a box's heading, its text, and the one line that stands for both in a low box.
function linesOf({ nodes }) {
  const [node] = nodes;
  const sign = `${VERDICTS[node.verdict] ?? ""}${nodes.some((each) => each.rewrite) ? REWRITTEN : ""} `.trimStart();
  if (nodes.length > 1) return [`${sign}${nodes.length} turns`, `${turnOf(node)} to ${turnOf(nodes.at(-1))}`, `${sign}${nodes.length} turns`];
  const [kind, text] = labelOf(node);
  return [sign + kind, text, node.kept ? `${sign}${fixed(node.reward)} ${text}` : sign + (node.parent === null ? kind : text)];
}

function shortened(text, width) {
  const letters = [...String(text).trim().slice(0, width / 3).replace(/\s+/g, " ")];
  let shown = letters.join("");
  while (shown && ruler.measureText(shown).width > width) shown = letters.pop() && letters.length ? `${letters.join("")}…` : "";
  return shown;
}

function frameOf(box, cell) {
  const [width, height] = [cell.width - Math.min(24, cell.width / 4), cell.height - Math.min(8, cell.height / 8)];
  const [x, y] = [box.column * cell.width, (box.row + 0.5) * cell.height];
  return { x, y, width: box.children.length ? width : Math.max(width, END_WIDTH), height };
}

function drawEdge(from, to, { cell, isGrey, line }) {
  const [start, end, [node]] = [frameOf(from, cell), frameOf(to, cell), to.nodes];
  const [x, advantage] = [start.x + start.width, node.parent === null ? 0 : advantageOf(node) || 0];
  const d = `M${x} ${start.y}C${(x + end.x) / 2} ${start.y} ${(x + end.x) / 2} ${end.y} ${end.x} ${end.y}`;
  const width = 1.5 + Math.min(3.5, 1.5 * Math.abs(advantage), cell.height / 12);
  return [
    line.has(node) && svg("path", { d, class: "edge on-path", "stroke-width": width + 4 }),
    svg("path", {
      d,
      class: classes({ edge: true, grey: isGrey(node), refines: node.parent === null }),
      stroke: advantageColour(advantage),
      "stroke-width": width,
    }),
  ];
}

function drawText(box, { width, height }) {
  const [[heading, text, alone], [node]] = [linesOf(box), box.nodes];
  const [left, isFold] = [Math.min(7, width / 16), box.nodes.length > 1];
  const room = width - 2 * left;
  if (height < 9) return null;
  if (isFold && ruler.measureText(heading).width > room) return svg("text", { x: width / 2, y: height / 2, class: "middle" }, alone.replace(" turns", ""));
  if (height < 30) return svg("text", { x: left, y: height / 2 }, shortened(alone, room));
  const score = node.kept && (width < 125 ? fixed(node.reward) : `${fixed(node.reward)} ${signed(node.advantage)}`);
  return [
    svg("text", { x: left, y: height * 0.28, class: "kind" }, shortened(heading, 1.14 * (room - (score ? 6.4 * score.length : 0)))),
    svg("text", { x: width - left, y: height * 0.28, class: "kind score" }, score),
    svg("text", { x: left, y: height * 0.7 }, shortened(text, room)),
  ];
}

function drawBox(box, { cell, isGrey, line, chosen, colourOf, press }) {
  const [frame, [node], isFold] = [frameOf(box, cell), box.nodes, box.nodes.length > 1];
  const states = { node: !isFold, fold: isFold, chosen: node === chosen, "on-path": line.has(node), grey: isGrey(node) };
  return svg(
    "g",
    {
      class: classes({ ...states, malformed: box.nodes.some(isMalformed) }),
      transform: `translate(${frame.x} ${frame.y - frame.height / 2})`,
      onclick: () => press(box),
    },
    svg("title", {}, `${node.id}, ${linesOf(box).slice(0, 2).join(": ").slice(0, 200)}`),
    svg("rect", { width: frame.width, height: frame.height, rx: frame.height / (isFold ? 2 : 6), fill: colourOf(rewardOf(node)) }),
    drawText(box, frame),
  );
}

const drawBoxes = (boxes, look) => [
  boxes.map((box) => box.children.map((child) => drawEdge(box, child, look))),
  boxes.map((box) => drawBox(box, look)),
];

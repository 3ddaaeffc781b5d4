// A group's nodes, linked as they are drawn, and placed on a grid of columns and rows.

const LONG = 5; // A group with more turns than this starts with its straight runs folded.

// A tree that refines a program hangs from the node that wrote it, so `above` may be in another tree.
function link(group) {
  Object.assign(group, { roots: [], leaves: [], nodes: [] });
  group.trees.forEach((tree, treeId) => {
    const [from, number] = (tree.origin ?? "").split(".");
    tree.nodes.forEach((node, nodeId) => {
      const parent = tree.nodes[node.parent];
      Object.assign(node, { group, name: `${treeId}.${nodeId}`, children: [], leaves: [] });
      node.id = `${group.id}.${node.name}`;
      node.path = [...(parent?.path ?? []), node];
      node.above = parent ?? group.trees[from]?.nodes[number];
      (node.above?.children ?? group.roots).push(node);
      group.nodes.push(node);
      if (node.kept) for (const each of [group, ...node.path]) each.leaves.push(node);
    });
  });
  group.question = String(group.roots[0].info.question || `Problem ${group.problem}`);
  setFolded(group.nodes, group.nodes.some((node) => turnOf(node) > LONG));
}

const turnOf = (node) => node.path.length - 1;
const lineOf = (node) => (node ? [...lineOf(node.above), node] : []);
const isStraight = (node) => node.parent !== null && !node.kept && node.children.length === 1;
const setFolded = (nodes, isFolded) => nodes.forEach((node) => (node.isFolded = isFolded && isStraight(node)));

// Return the boxes to draw. Each has one node, or a folded run of them. The chosen node is never in a fold.
function layOut(group, chosen) {
  const [boxes, folds] = [[], (node) => node.isFolded && node !== chosen];
  let rows = 0;
  function visit(node, column) {
    const nodes = [node];
    while (folds(node) && folds(nodes.at(-1).children[0])) nodes.push(nodes.at(-1).children[0]);
    const children = nodes.at(-1).children.map((child) => visit(child, column + 1));
    const row = children.length ? (children[0].row + children.at(-1).row) / 2 : rows++;
    boxes.push({ nodes, children, column, row });
    return boxes.at(-1);
  }
  for (const root of group.roots) visit(root, 0);
  return { boxes, rows, columns: 1 + boxes.reduce((most, box) => Math.max(most, box.column), 0) };
}

// Return the nearest node above or below one: at the same depth if there is one, and else a path's end.
function beside(node, step) {
  const depth = lineOf(node).length;
  const level = (each, at) => (at === depth || !each.children.length ? [each] : each.children.flatMap((child) => level(child, at + 1)));
  const nodes = node.group.roots.flatMap((root) => level(root, 1));
  return nodes[nodes.indexOf(node) + step];
}

// A window on a group's drawing. It starts with the whole group in view, and can be zoomed and dragged.

const FULL_CELL = { width: 220, height: 46 };
const WIDEST_CELL = 300;
const MARGIN = 4;

function viewport(colourOf, choose) {
  const canvas = svg("svg", { onpointerdown: drag });
  const frame = el("div", { class: "viewport", tabindex: 0, role: "group", "aria-label": "the group's trees", onkeydown: onKey }, canvas);
  const button = (name, onclick, title = name) => el("button", { onclick, title }, name);
  const folding = button("Fold", () => fold(!shown.chosen.group.nodes.some((node) => node.isFolded)), "Fold or unfold the straight runs");
  const tools = [button("−", () => zoomBy(1 / 1.5), "Zoom out"), button("+", () => zoomBy(1.5), "Zoom in"), button("Fit", () => zoomBy(0), "Show the whole group"), folding];
  let [shown, zoom, cell, wasDragged] = [null, 1, null, false];

  function draw() {
    if (!shown || !frame.offsetWidth) return;
    const { boxes, rows, columns } = layOut(shown.chosen.group, shown.chosen);
    const [width, height] = [frame.offsetWidth - 2 * MARGIN - 1, frame.offsetHeight - 2 * MARGIN - 1];
    const fit = {
      width: Math.min(FULL_CELL.width, width / columns, (width - END_WIDTH) / Math.max(1, columns - 1)),
      height: Math.min(FULL_CELL.height, height / rows),
    };
    zoom = Math.max(1, Math.min(zoom, Math.max(WIDEST_CELL / fit.width, FULL_CELL.height / fit.height)));
    cell = { width: Math.min(WIDEST_CELL, zoom * fit.width), height: Math.min(FULL_CELL.height, zoom * fit.height) };
    const last = frameOf({ column: columns - 1, children: [] }, cell);
    fill(canvas, { width: last.x + last.width + 2 * MARGIN, height: rows * cell.height + 2 * MARGIN }, []);
    const look = { ...shown, cell, colourOf, press, line: new Set(lineOf(shown.chosen)) };
    refill(canvas, svg("g", { transform: `translate(${MARGIN} ${MARGIN})` }, drawBoxes(boxes, look)));
    folding.textContent = shown.chosen.group.nodes.some((node) => node.isFolded) ? "Unfold" : "Fold";
  }

  function reveal() {
    draw();
    const [box, view] = [canvas.querySelector(".chosen")?.getBoundingClientRect(), frame.getBoundingClientRect()];
    if (!box) return;
    if (box.left < view.left || box.right > view.left + frame.clientWidth) frame.scrollLeft += box.left - view.left - (view.width - box.width) / 2;
    if (box.top < view.top || box.bottom > view.top + frame.clientHeight) frame.scrollTop += box.top - view.top - view.height / 2;
  }

  // The point under the pointer stays where it is, or else the chosen node does.
  function zoomBy(factor, pointer) {
    const [view, box] = [frame, canvas.querySelector(".chosen")].map((each) => each.getBoundingClientRect());
    const [x, y] = pointer ? [pointer.clientX - view.left, pointer.clientY - view.top] : [box.left - view.left, box.top - view.top];
    const [column, row] = [(frame.scrollLeft + x) / cell.width, (frame.scrollTop + y) / cell.height];
    zoom *= factor;
    draw();
    frame.scrollTo(column * cell.width - x, row * cell.height - y);
    if (!pointer) reveal();
  }

  function drag(down) {
    const [left, top, ended] = [frame.scrollLeft, frame.scrollTop, new AbortController()];
    wasDragged = false;
    function move({ clientX, clientY }) {
      wasDragged ||= Math.hypot(clientX - down.clientX, clientY - down.clientY) > 4;
      frame.scrollTo(left + down.clientX - clientX, top + down.clientY - clientY);
    }
    addEventListener("pointermove", move, { signal: ended.signal });
    for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => ended.abort(), { signal: ended.signal });
  }

  function fold(isFolded) {
    setFolded(shown.chosen.group.nodes, isFolded);
    reveal();
  }

  function press({ nodes }) {
    if (wasDragged) return;
    if (nodes.length > 1) setFolded(nodes, false);
    choose(nodes[0], address.push);
  }

  function onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const { chosen } = shown;
    const moves = { ArrowLeft: chosen.above, ArrowRight: chosen.children[0], ArrowUp: beside(chosen, -1), ArrowDown: beside(chosen, 1) };
    const factors = { "+": 1.5, "=": 1.5, "-": 1 / 1.5, 0: 0 };
    if (event.key in factors) zoomBy(factors[event.key]);
    if (event.key in moves) event.preventDefault();
    if (moves[event.key]) choose(moves[event.key], address.replace);
  }

  function show(chosen, isGrey) {
    if (chosen.group !== shown?.chosen.group) zoom = 1;
    shown = { chosen, isGrey };
    reveal();
  }

  const onWheel = (event) => event.deltaY && (event.preventDefault(), zoomBy(1.002 ** -event.deltaY, event));
  frame.addEventListener("wheel", onWheel, { passive: false });
  new ResizeObserver(reveal).observe(frame, { box: "border-box" });
  return { frame, tools, show };
}

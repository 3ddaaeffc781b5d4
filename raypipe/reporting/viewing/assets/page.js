// The heading and the tabs. A tab is drawn when it is first opened.

function start(page) {
  const kinds = { figures, table, notes, charts, explorer, answers };
  const tabs = Object.entries(page.tabs).map(([name, blocks]) => {
    const tab = { name, blocks: blocks.filter(Boolean), panel: el("section", { role: "tabpanel" }) };
    tab.button = el("button", { role: "tab", onclick: () => (address.push({ tab: name }), open(tab)) }, name);
    return tab;
  });

  function open(chosen) {
    for (const tab of tabs) {
      tab.panel.hidden = tab !== chosen;
      tab.button.setAttribute("aria-selected", tab === chosen);
    }
    if (chosen.panel.hasChildNodes()) return;
    refill(chosen.panel, chosen.blocks.length ? chosen.blocks.map((block) => kinds[block.kind](block)) : faint("Nothing to show."));
  }

  document.title = `${page.title} · raypipe`;
  const warnings = foldedWarnings(page.warnings);
  const buttons = el("nav", { role: "tablist" }, tabs.map((tab) => tab.button));
  document.body.append(
    el("header", {}, el("h1", {}, page.title), faint(page.about.join(" · ")), warnings, buttons),
    el("main", {}, tabs.map((tab) => tab.panel)),
  );
  const follow = () => open(tabs.find((tab) => tab.name === address.read().tab) ?? tabs[0]);
  addEventListener("hashchange", follow);
  follow();
}

start(JSON.parse(document.getElementById("content").textContent));

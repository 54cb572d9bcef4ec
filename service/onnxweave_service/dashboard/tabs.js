// Tabs, with the keys of the ARIA pattern. A panel is drawn when it is first opened, and then kept.

import { element, fill } from "./dom.js";
import { number } from "./format.js";
import { button, quiet } from "./widgets.js";

// Each of `entries` is `{ key, title, count, draw }`. A press asks `choose(key)`, and the owner of
// that choice calls `open(key)`. An unknown key opens the first.
export function createTabs(label, entries, choose) {
  const panels = entries.map(({ key }) =>
    element("div", { id: `panel-${key}`, role: "tabpanel", "aria-labelledby": `tab-${key}` }),
  );
  const tabs = entries.map(({ key, title, count }) =>
    button([title, count !== undefined && [" ", quiet(number(count))]], () => choose(key), {
      id: `tab-${key}`,
      role: "tab",
      "aria-controls": `panel-${key}`,
    }),
  );

  function open(key) {
    const wanted = entries.find((entry) => entry.key === key) ?? entries[0];
    entries.forEach((entry, index) => {
      const chosen = entry === wanted;
      tabs[index].ariaSelected = chosen;
      tabs[index].tabIndex = chosen ? 0 : -1;
      panels[index].hidden = !chosen;
      if (chosen && !panels[index].hasChildNodes()) fill(panels[index], entry.draw());
    });
  }

  function onkeydown(event) {
    const at = tabs.indexOf(event.target);
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: -1 }[event.key];
    if (to === undefined || event.altKey) return;
    event.preventDefault();
    const tab = tabs.at(to % tabs.length);
    tab.focus();
    tab.click();
  }

  const list = element("div", { role: "tablist", "aria-label": label, onkeydown }, tabs);
  return { node: element("section", { class: "card tabs" }, list, panels), open };
}

// The graph with its search box and keys, beside the details of what is selected in it.

import { element, fill, onKeys } from "../dom.js";
import { counted, number } from "../format.js";
import { button } from "../widgets.js";
import { gatherBoxes } from "./boxes.js";
import { describeBox, describeFate } from "./inspector.js";
import { layOut } from "./layout.js";
import { createViewport } from "./viewport.js";

const ZOOM_STEP = 1.3;

export function createExplorer(report, catalogue, place) {
  const gathered = gatherBoxes(report);
  const scene = { ...gathered, ...layOut(gathered) };
  const byName = new Map(scene.nodes.map((node) => [node.name, node]));
  const boxes = scene.boxes.toSorted((a, b) => a.row - b.row || a.x - b.x);
  const groups = boxes.filter((box) => box.group);
  const select = (node) => place.set({ node });
  const viewport = createViewport(scene, (node) => select(node.name));
  const fate = element("div", { class: "fate" });
  const contents = element("div", { class: "contents" });
  const status = element("span", { class: "quiet", role: "status" });
  let shown = null; // The box in `contents`, whose PTX keeps its place while the selection is in it.

  // Until something is selected, the group with the most kernels has the most to show.
  const members = (box) => box.group?.members.length ?? 0;
  const opening = boxes.reduce((best, box) => (members(box) > members(best) ? box : best));

  function follow(selected) {
    const entry = catalogue.get(selected) ?? catalogue.get(opening.nodes[0].name);
    const node = byName.get(entry.into[0]) ?? null;
    const isGone = entry.fate !== "kept";
    viewport.select(node);
    status.textContent = entry.group ?? `${entry.operator}, ${isGone ? entry.fate : "not fused"}`;
    fill(fate, isGone && describeFate(entry, select));
    if ((node?.box ?? null) === shown) return;
    shown = node?.box ?? null;
    fill(contents, shown && describeBox(shown, report, catalogue, select));
  }

  // To the next box of `among` after the selection, or the one before it, round the ends.
  function step(among, direction) {
    if (!among.length) return;
    const wanted = new Set(among);
    let at = boxes.indexOf(shown ?? opening);
    do at = (at + direction + boxes.length) % boxes.length;
    while (!wanted.has(boxes[at]));
    select(boxes[at].nodes[0].name);
  }

  function find(text, direction) {
    if (!text.trim()) return follow(place.get("node"));
    const matches = catalogue.search(text);
    if (!matches.length) return (status.textContent = "No match");
    const from = matches.indexOf(place.get("node"));
    const at = direction && from >= 0 ? (from + direction + matches.length) % matches.length : 0;
    select(matches[at]);
    status.textContent = `Match ${number(at + 1)} of ${number(matches.length)}`;
  }

  const keys = {
    j: () => step(boxes, 1),
    k: () => step(boxes, -1),
    n: () => step(groups, 1),
    p: () => step(groups, -1),
    "+": () => viewport.zoom(ZOOM_STEP),
    "=": () => viewport.zoom(ZOOM_STEP),
    "-": () => viewport.zoom(1 / ZOOM_STEP),
  };
  viewport.node.addEventListener("keydown", onKeys(keys));

  const search = element("input", {
    type: "search",
    placeholder: "Find a node",
    "aria-label": "Find a node",
    spellcheck: "false",
    oninput: () => find(search.value, 0),
    onkeydown: ({ key, shiftKey }) => key === "Enter" && find(search.value, shiftKey ? -1 : 1),
  });
  const tool = (sign, label, key) =>
    button(sign, keys[key], { class: "small", "aria-label": label, title: `${label} (${key})` });
  const tools = element(
    "div",
    { class: "toolbar" },
    search,
    status,
    groups.length > 1 && [tool("↑", "Previous group", "p"), tool("↓", "Next group", "n")],
    tool("−", "Zoom out", "-"),
    tool("+", "Zoom in", "+"),
  );
  const legend = element(
    "p",
    { class: "legend quiet" },
    `${counted(scene.nodes.length, "node")}. A frame is one fused group; a colour, one kernel in it.`,
    " Keys: j k step, n p groups, + − zoom.",
    scene.edges.some((edge) => !edge.lane) && " A dotted stub is a long or upward edge.",
  );

  place.watch("node", follow);

  const graph = element("div", { class: "graph-pane" }, tools, viewport.node, legend);
  const details = element(
    "section",
    { class: "inspector", "aria-label": "Selection" },
    fate,
    contents,
  );
  return {
    node: element("div", { class: "explorer" }, graph, details),
    focus: () => viewport.node.firstChild.focus(),
  };
}

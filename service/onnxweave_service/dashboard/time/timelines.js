// The launches before and after. Selecting one selects its node in the graph, and the selection
// lights every launch that does the same work, on both sides.

import { element, fill, onKeys } from "../dom.js";
import { counted, microseconds, number, tally } from "../format.js";
import { advice, button, card, name, quiet } from "../widgets.js";
import { atSize, chosenCase, gatherCases } from "./cases.js";
import { createLanes, totalOf } from "./lanes.js";

const SIDES = { before: "Before", after: "After" };
const BOUNDS = { launch: "launch overhead", latency: "memory latency" };
const ZOOM_STEP = 2;

export function drawTimelines(report, catalogue, place, link) {
  const groups = new Map(report.groups.map((group) => [group.name, group]));
  const { cases } = gatherCases(report);
  const chart = element("div", { tabindex: 0, role: "group", "aria-label": "Launches" });
  const readout = element("p", { class: "readout", "aria-live": "polite" });
  const basis = quiet();
  let sides, lanes;
  let current = null; // Of the launches that are lit, the one that the keys move from.

  function gather(timeline, side) {
    return timeline[side].map((launch, index) => ({
      ...launch,
      side,
      index,
      isOurs: launch.operator === "Fused",
      node: launch.nodes.findLast(catalogue.get) ?? null,
      workers: launch.nodes.flatMap(catalogue.workers),
    }));
  }

  function open() {
    const chosen = chosenCase(cases, place);
    const timeline = report.timelines[chosen.index];
    sides = { before: gather(timeline, "before"), after: gather(timeline, "after") };
    const lane = ([side, launches]) => {
      const count = launches.filter((launch) => !launch.on_cpu).length;
      const total = `${microseconds(totalOf(launches))} in ${counted(count, "launch", "launches")}`;
      const onCpu = launches.length - count;
      const rest = onCpu > 0 && ` and ${counted(onCpu, "node")} on the CPU`;
      return { title: [SIDES[side], " ", quiet(total, rest)], launches };
    };
    lanes = createLanes(Object.entries(sides).map(lane), chosen.floor_us, {
      onPoint: (launch) => describe(launch ?? current),
      onPress: select,
    });
    fill(chart, lanes.node);
    fill(basis, name(`estimated on ${timeline.target}${atSize(chosen)}`));
    current = null;
    follow();
  }

  function follow() {
    const selected = place.get("node");
    const wanted = new Set(catalogue.launched(selected));
    const isLit = (launch) =>
      launch.nodes.includes(selected) || launch.workers.some((node) => wanted.has(node));
    if (current?.node !== selected)
      current = sides.after.find(isLit) ?? sides.before.find(isLit) ?? null;
    lanes.mark(isLit, current);
    describe(current);
  }

  function select(launch) {
    if (!launch) return;
    current = launch;
    place.set({ tab: "graph", node: launch.node });
  }

  function step(direction) {
    const launches = sides[current?.side ?? "after"];
    select(current ? launches.at((current.index + direction) % launches.length) : launches[0]);
  }

  // To the launch on that side that does the same work, or else to its first.
  function cross(side) {
    const shares = ({ workers }) => workers.some((node) => current?.workers.includes(node));
    select(sides[side].find(shares) ?? sides[side][0]);
  }

  function describe(launch) {
    if (!launch) return fill(readout, quiet("Select a launch to see its nodes and its PTX."));
    const { side, index, operator, bound, node } = launch;
    const group = groups.get(launch.group);
    const what = launch.isOurs && group ? tally(group.operators) : `ORT's ${operator}`;
    fill(
      readout,
      element("strong", {}, microseconds(launch.microseconds)),
      quiet(` ${SIDES[side]}, ${number(index + 1)} of ${number(sides[side].length)}, `),
      quiet(`bound by ${BOUNDS[bound] ?? bound}`),
      element("br", {}),
      node !== null && [link(group?.name ?? node, node), " "],
      name(what),
      launch.on_cpu && quiet(" runs on the CPU: only its copies are timed"),
    );
  }

  const keys = {
    ArrowLeft: () => step(-1),
    ArrowRight: () => step(1),
    ArrowUp: () => cross("before"),
    ArrowDown: () => cross("after"),
    "+": () => lanes.zoom(ZOOM_STEP),
    "=": () => lanes.zoom(ZOOM_STEP),
    "-": () => lanes.zoom(1 / ZOOM_STEP),
  };
  chart.addEventListener("keydown", onKeys(keys));

  place.watch("size", open);
  place.watch("node", follow);

  const tool = (sign, label, key) =>
    button(sign, keys[key], { class: "small", "aria-label": label, title: label });
  const key = (kind, text) => element("span", {}, element("i", { class: kind }), text);
  const node = card(
    "Where the time goes",
    null,
    chart,
    element(
      "p",
      { class: "keys" },
      key("theirs", "ORT's kernel"),
      key("ours", "Ours"),
      key("lit", "The selection"),
      key("limit", "Hardware's floor"),
    ),
    readout,
    listRemaining(report.latency.remaining, cases[0]),
  );
  const tools = element(
    "span",
    { class: "toolbar" },
    tool("←", "Previous launch", "ArrowLeft"),
    tool("→", "Next launch", "ArrowRight"),
    tool("−", "Shrink the timelines", "-"),
    tool("+", "Stretch the timelines", "+"),
  );
  node.firstChild.append(basis, tools);
  return node;
}

function listRemaining(remaining, first) {
  const item = ({ what, launches, microseconds: time, bound, advice: hint }) =>
    element(
      "li",
      {},
      element("strong", {}, microseconds(time)),
      element(
        "span",
        {},
        name(`${what}, in ${counted(launches, "launch", "launches")}`),
        quiet(` bound by ${BOUNDS[bound] ?? bound}`, hint && [". ", advice(hint)]),
      ),
    );
  return (
    remaining.length > 0 && [
      element("h3", { class: "quiet" }, name(`Most of what remains${atSize(first)}`)),
      element("ul", { class: "remaining" }, remaining.map(item)),
    ]
  );
}

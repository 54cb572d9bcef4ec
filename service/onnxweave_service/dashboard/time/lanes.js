// Two rows of launches on one axis of time, which can be stretched and scrolled.

import { element, fill, shape } from "../dom.js";
import { microseconds, percent, sum } from "../format.js";
import { linear, tickLabel } from "./scale.js";

const TICKS_IN_VIEW = 4;
const MOST_STRETCH = 256;

// A lane is `{ title, launches }`. `onPoint` gets a launch, or null, and `onPress` a launch.
export function createLanes(lanes, floor, { onPoint, onPress }) {
  const most = Math.max(...lanes.map(({ launches }) => totalOf(launches))) || 1;
  const bars = new Map();
  const ruler = element("div", { class: "ruler quiet", "aria-hidden": true });
  const limit = element("i", {
    class: "limit",
    title: `The hardware's floor: ${microseconds(floor)}`,
    style: { left: percent(Math.min(1, floor / most)) },
  });
  const sheet = element("div", { class: "sheet" }, lanes.map(drawLane), limit, ruler);
  const node = element("div", { class: "lanes", onpointerleave: () => onPoint(null) }, sheet);
  let stretch = 1;

  function drawLane({ title, launches }) {
    let start = 0;
    for (const launch of launches) {
      const bar = shape("rect", {
        class: launch.isOurs ? "ours" : "theirs",
        x: start,
        width: launch.microseconds,
        height: 1,
        onpointerenter: () => onPoint(launch),
        onclick: () => onPress(launch),
      });
      bars.set(launch, bar);
      start += launch.microseconds;
    }
    const drawing = shape(
      "svg",
      { viewBox: `0 0 ${most} 1`, preserveAspectRatio: "none", "aria-hidden": true },
      launches.map((launch) => bars.get(launch)),
    );
    return element("div", { class: "lane" }, element("p", {}, title), drawing);
  }

  function drawRuler() {
    const { ticks, at } = linear(most, TICKS_IN_VIEW * stretch);
    const tick = (value) =>
      element("span", { style: { left: percent(at(value)) } }, tickLabel(value));
    // A label at the very end would be cut off.
    fill(ruler, ticks.filter((value) => at(value) < 1 - 0.12 / stretch).map(tick));
  }

  function zoom(factor) {
    const middle = (node.scrollLeft + node.clientWidth / 2) / node.scrollWidth;
    stretch = Math.min(MOST_STRETCH, Math.max(1, stretch * factor));
    sheet.style.width = percent(stretch);
    node.scrollLeft = middle * node.scrollWidth - node.clientWidth / 2;
    drawRuler();
  }

  function mark(isLit, current) {
    for (const [launch, bar] of bars) {
      bar.classList.toggle("lit", isLit(launch));
      bar.classList.toggle("current", launch === current);
    }
    if (!current) return;
    const [view, bar] = [node, bars.get(current)].map((each) => each.getBoundingClientRect());
    if (bar.right < view.left || bar.left > view.right)
      node.scrollLeft += bar.left - view.left - view.width / 2;
  }

  drawRuler();
  return { node, zoom, mark };
}

export const totalOf = (launches) => sum(launches.map((launch) => launch.microseconds));

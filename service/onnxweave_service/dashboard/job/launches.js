// Launches before and after, as a waterfall through what saved them.

import { element } from "../dom.js";
import { number, percent } from "../format.js";
import { advice, card } from "../widgets.js";

const SAVINGS = {
  rewrites: "Graph rewrites",
  producer_consumer: "Producer into consumer",
  horizontal: "Independent kernels",
};

export function drawLaunches({ before, after, basis, saved = {} }, hint) {
  const bars = [{ label: "Before", kind: "before", from: 0, to: before, figure: number(before) }];
  let left = before;
  for (const [cause, count] of Object.entries(saved)) {
    const figure = count ? `${count > 0 ? "−" : "+"}${number(Math.abs(count))}` : "0";
    bars.push({
      label: SAVINGS[cause] ?? cause,
      kind: "saved",
      from: left - count,
      to: left,
      figure,
    });
    left -= count;
  }
  bars.push({ label: "After", kind: "after", from: 0, to: after, figure: number(after) });

  const most = Math.max(1, ...bars.flatMap(({ from, to }) => [from, to]));
  const row = ({ label, kind, from, to, figure }) => {
    const style = {
      "margin-left": percent(Math.min(from, to) / most),
      width: percent(Math.abs(to - from) / most),
    };
    return element(
      "tr",
      { class: kind },
      element("th", { scope: "row" }, label),
      element("td", { class: "track" }, element("div", { class: "bar", style })),
      element("td", { class: "figure" }, figure),
    );
  };
  return card(
    "Launches per inference",
    `${basis}: a count, not a speed-up`,
    element("table", { class: "waterfall" }, element("tbody", {}, bars.map(row))),
    hint && element("p", { class: "note quiet" }, advice(hint)),
  );
}

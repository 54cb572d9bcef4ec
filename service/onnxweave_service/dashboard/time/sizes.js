// Time against size: a column for each typical size. Pressing one shows its timelines.

import { isNamed } from "../dims.js";
import { element, shape } from "../dom.js";
import { microseconds, number, percent } from "../format.js";
import { button, card, name, quiet } from "../widgets.js";
import { atSize, chosenCase, gatherCases } from "./cases.js";
import { linear, logarithmic, tickLabel } from "./scale.js";

const SERIES = { before: "Before", after: "After", floor: "Hardware's floor" };
const LINEAR_SPREAD = 12; // Past this ratio between sizes, the smallest would lie on the axis.
const HEADROOM = 1.1;

export function drawSizes(job, report, place) {
  const { cases, dims, steady } = gatherCases(report);
  const points = cases.toSorted(
    (a, b) => a.sizes.map((size, axis) => size - b.sizes[axis]).find(Boolean) ?? 0,
  );
  const { scale, isLogarithmic } = chooseScale(points);

  const columns = points.map((point) =>
    drawColumn(point, scale, () => place.set({ size: point.index + 1 })),
  );
  const plot = element("div", { class: "points" }, drawLines(points, scale), columns);
  const scroller = element("div", { class: "scroll" }, plot);
  const chosen = () => columns[points.indexOf(chosenCase(cases, place))];
  place.watch("size", () => columns.forEach((each) => (each.ariaPressed = each === chosen())));
  // The size in a link may lie past the edge, and only a plot that is on the page can scroll to it.
  new ResizeObserver(() => {
    const { offsetLeft: left, offsetWidth: width } = chosen();
    scroller.scrollLeft = left + (width - scroller.clientWidth) / 2;
  }).observe(scroller);

  const tick = (value) =>
    element("span", { style: { bottom: percent(scale.at(value)) } }, tickLabel(value));
  const key = ([kind, title]) => element("span", {}, element("i", { class: `dot ${kind}` }), title);
  const isMeasured = points.some(({ basis }) => basis === "measured");
  return card(
    "Time against size",
    (isMeasured ? "a filled point is measured, a hollow one estimated" : "estimated") +
      (isLogarithmic ? ", on a logarithmic scale" : ""),
    element(
      "div",
      { class: "sizes" },
      element("div", { class: "levels quiet", "aria-hidden": true }, scale.ticks.map(tick)),
      scroller,
    ),
    dims.length > 0 && element("p", { class: "along quiet" }, name(dims.join(" / "))),
    element("p", { class: "keys" }, Object.entries(SERIES).map(key)),
    describeRest(job, report, cases, steady),
  );
}

function chooseScale(points) {
  const totals = points.map((point) => Math.max(point.before_us, point.after_us));
  const most = Math.max(...totals);
  const least = Math.min(...points.map((point) => Math.min(point.before_us, point.after_us)));
  const isLogarithmic = least > 0 && most > LINEAR_SPREAD * Math.min(...totals);
  const floors = points.map((point) => point.floor_us).filter(Boolean);
  const scale = isLogarithmic
    ? logarithmic(Math.min(least, ...floors), most)
    : linear(most * HEADROOM, 4);
  return { scale, isLogarithmic };
}

function drawColumn(point, scale, choose) {
  const time = (kind) => microseconds(point[`${kind}_us`]);
  const dot = (kind) =>
    element("i", {
      class: `dot ${kind} ${point.basis}`,
      style: { bottom: percent(scale.at(point[`${kind}_us`])) },
    });
  const times = `${time("before")} becomes ${time("after")}, floor ${time("floor")}`;
  const label = `${times}, ${point.basis} on ${point.target}${atSize(point)}`;
  const content = [
    element("span", { class: "dots" }, Object.keys(SERIES).toReversed().map(dot)),
    element("strong", {}, point.sizes.map(number).join(" / ")),
    quiet(time("before")),
    element("span", { class: "after" }, time("after")),
  ];
  return button(content, choose, { "aria-label": label, title: label });
}

// A line joins estimates, and only if each size is at least the last in every dimension.
function drawLines(points, scale) {
  const grows = (point, at) => !at || point.sizes.every((n, i) => n >= points[at - 1].sizes[i]);
  const line = (kind) => {
    const corner = (point, at) =>
      point.basis === "estimated" ? `${at + 0.5},${1 - scale.at(point[`${kind}_us`])}` : "";
    return shape("polyline", { class: kind, points: points.map(corner).join(" ") });
  };
  const rules = scale.ticks.map((value) => `M0 ${1 - scale.at(value)}H${points.length}`);
  return shape(
    "svg",
    { viewBox: `0 0 ${points.length} 1`, preserveAspectRatio: "none", "aria-hidden": true },
    shape("path", { d: rules.join("") }),
    points.every(grows) && Object.keys(SERIES).map(line),
  );
}

function describeRest(job, { latency, inputs = [] }, cases, steady) {
  const others = latency.other_targets;
  const other = ({ target, before_us: before, after_us: after }) =>
    `${target} ${microseconds(before)} → ${microseconds(after)}`;
  const again = element("a", { href: `#/again/${job.id}` }, "Run again");
  const canVary = !cases[1] && inputs.some(({ dims }) => dims.some(isNamed)) && job.can_rerun;
  return element(
    "p",
    { class: "note quiet" },
    steady && ["At ", name(steady), ". "],
    canVary && [again, " with several sizes for a curve. "],
    others.length > 0 && name(`Estimated${atSize(cases[0])}: ${others.map(other).join(", ")}.`),
  );
}

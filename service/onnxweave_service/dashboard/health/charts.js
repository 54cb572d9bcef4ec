// Jobs and their run times over time, as columns.

import { element } from "../dom.js";
import { clock, counted, duration, moment, number, percent, sum } from "../format.js";
import { card, quiet } from "../widgets.js";

const OUTCOMES = ["succeeded", "failed", "cancelled"];
const DAY_SECONDS = 86_400;

export function drawHistory({ bucket_seconds: seconds, buckets }) {
  const time = seconds * buckets.length >= DAY_SECONDS ? moment : clock;
  const span = seconds % 3600 ? `${seconds / 60} min` : `${seconds / 3600} h`;
  const total = (key) => sum(buckets.map((bucket) => bucket[key]));

  const rates = chart(buckets, time, number, (bucket) => ({
    parts: OUTCOMES.map((outcome) => [outcome, bucket[outcome]]),
    text: ["submitted", ...OUTCOMES].map((key) => `${bucket[key]} ${key}`).join(", "),
  }));
  const times = chart(buckets, time, duration, ({ mean_seconds: mean, max_seconds: most }) => ({
    parts:
      mean === null
        ? []
        : [
            ["mean", mean],
            ["longest", most - mean],
          ],
    text: mean === null ? "none ran" : `mean ${duration(mean)}, longest ${duration(most)}`,
  }));

  const timed = buckets.filter((bucket) => bucket.mean_seconds !== null);
  const mean =
    sum(timed.map((bucket) => bucket.mean_seconds * bucket.timed)) /
    sum(timed.map((bucket) => bucket.timed));
  const longest = Math.max(...timed.map((bucket) => bucket.max_seconds));
  const outcomes = OUTCOMES.map((outcome) => key(outcome, `${number(total(outcome))} ${outcome}`));
  const lengths = timed.length
    ? [key("mean", `mean ${duration(mean)}`), key("longest", `longest ${duration(longest)}`)]
    : quiet("No job ran and succeeded in this period.");
  const legend = (...entries) => element("p", { class: "keys" }, entries);
  return [
    card(
      "Jobs finished",
      `per ${span}`,
      rates,
      legend(outcomes, quiet(`${counted(total("submitted"), "job")} submitted`)),
    ),
    card("Run time", "measured, of the jobs that succeeded", times, legend(lengths)),
  ];
}

const key = (kind, text) => element("span", { class: "key" }, element("i", { class: kind }), text);

// `describe(bucket)` gives a column's stacked `parts`, as `[class, value]`, and its `text`.
function chart(buckets, time, format, describe) {
  const columns = buckets.map((bucket) => ({ start: bucket.start, ...describe(bucket) }));
  const top = roundUp(
    Math.max(...columns.map(({ parts }) => sum(parts.map(([, value]) => value)))),
  );
  const column = ({ start, parts, text }) => {
    const part = ([kind, value]) =>
      element("i", { class: kind, style: { height: percent(value / top) } });
    const label = `${time(start)}: ${text}`;
    return element("div", { role: "img", title: label }, parts.map(part));
  };
  const axis = (kind, labels) =>
    element(
      "div",
      { class: `${kind} quiet`, "aria-hidden": true },
      labels.map((label) => element("span", {}, label)),
    );
  return element(
    "div",
    { class: "chart" },
    axis("scale", [format(top), format(top / 2), "0"]),
    element("div", { class: "plot" }, columns.map(column)),
    axis("times", [time(columns[0].start), time(columns[columns.length >> 1].start), "now"]),
  );
}

// To a round number whose half is whole.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 2)));
  return [1, 2, 4, 6, 8, 10].map((step) => step * power).find((top) => top >= Math.max(value, 2));
}

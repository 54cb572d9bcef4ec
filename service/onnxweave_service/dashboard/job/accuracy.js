// The checks of the fused model against the original.

import { element } from "../dom.js";
import { counted, number, scientific, sentence, shapes } from "../format.js";
import { badge, card, empty, name, quiet, table } from "../widgets.js";

const WHOLE = new Map([
  ["model", "Whole model, fused kernels"],
  ["fallback", "Whole model, stock ORT"],
]);

const title = ({ subject, tf32 }, ofGroup) =>
  (WHOLE.get(subject) ?? ofGroup) + (tf32 ? ", with TF32" : "");

export function largestError(checks) {
  const errors = checks.map((check) => check.relative_error);
  return errors.includes(null) ? null : errors.reduce((most, error) => Math.max(most, error), 0);
}

const distinct = (values) => [...new Set(values)].join(", ");

// Green needs a check, and nothing left unchecked.
export function accuracyBadge({ checks, unchecked = [] }) {
  if (checks.some((check) => !check.passed)) return badge("failed");
  if (checks.length && !unchecked.length) return badge("passed");
  const text = checks.length ? "partly checked" : "not checked";
  return element("span", { class: "badge unchecked" }, text);
}

const listUnchecked = (unchecked) => [
  element("p", { class: "note warn" }, "Unchecked:"),
  element(
    "ul",
    { class: "note", "aria-label": "Unchecked" },
    unchecked.map((text) => element("li", {}, name(sentence(text)))),
  ),
];

// A stored report may have no `unchecked`.
export function summariseAccuracy(verification, precision) {
  const { device, checks, notes, unchecked = [] } = verification;
  const kinds = Map.groupBy(checks, (check) => title(check, "Each group alone"));
  const cells = ([kind, own]) => [
    own.every((check) => check.passed) ? kind : [kind, " ", badge("failed")],
    distinct(own.map((check) => check.device)),
    number(own.length),
    scientific(largestError(own)),
    distinct(own.map((check) => scientific(check.tolerance))),
  ];
  const columns = [
    "",
    "Ran on",
    ["Checks", "figure"],
    ["Rel. error", "figure"],
    ["Limit", "figure"],
  ];
  const summary = card(
    "Accuracy",
    `${counted(checks.length, "check")} against the original${precision?.converted ? " in fp16" : ""}`,
    precision && element("p", { class: "note" }, name(precision.statement)),
    checks.length > 0 && table(columns, [...kinds], cells),
    unchecked.length > 0 && listUnchecked(unchecked),
    checks.length > 0 && device === "emulator" && note("The kernels ran in the emulator, not on a GPU."),
    notes.map((text) => element("p", { class: "note warn" }, sentence(text))),
  );
  summary.firstChild.append(accuracyBadge(verification));
  return summary;
}

const note = (text) => element("p", { class: "note quiet" }, text);

// Failures first, then the whole model, then the groups.
export function listChecks({ checks }) {
  if (!checks.length) return empty("No check ran.");
  const rank = (check) => 2 * check.passed + !WHOLE.has(check.subject);
  const cells = (check) => [
    name(title(check, check.subject)),
    check.device,
    quiet(name(shapes(check.shapes).join(" "))),
    scientific(check.relative_error),
    scientific(check.tolerance),
    check.noise_floor ? scientific(check.noise_floor) : "–",
    [badge(check.passed ? "passed" : "failed"), check.problem && ` ${check.problem}`],
  ];
  const figures = ["Relative error", "Tolerance", "Noise floor"].map((title) => [title, "figure"]);
  const columns = ["Subject", "Ran on", ["Inputs", "wide"], ...figures, "Outcome"];
  return table(
    columns,
    checks.toSorted((a, b) => rank(a) - rank(b)),
    cells,
  );
}

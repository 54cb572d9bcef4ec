// What a reader came for: the time before and after, how it is known, and whether the result holds.

import { element } from "../dom.js";
import { microseconds, shapes } from "../format.js";
import { atSize, firstFew, gatherCases } from "../time/cases.js";
import { badge, name, quiet } from "../widgets.js";
import { accuracyBadge } from "./accuracy.js";

const MOST_VALUES = 8;

// A stored report may have no times.
export function drawVerdict(job, report) {
  const { latency, summary, verification, chosen = [] } = report;
  return element(
    "section",
    { class: "card verdict", "aria-label": "Verdict" },
    latency?.cases && drawTimes(gatherCases(report)),
    element(
      "div",
      {},
      latency && element("p", { class: "lead" }, latency.verdict),
      element("p", {}, name(summary), " Accuracy: ", accuracyBadge(verification)),
      job.options.static && drawFrozen(shapes(report.shapes)),
      chosen.length > 0 && drawChoices(chosen),
    ),
  );
}

// A lone size may be the optimizer's choice, and then nothing above has named it.
function drawTimes({ cases: [first], steady }) {
  const [before, after] = [first.before_us, first.after_us].map(microseconds);
  return element(
    "div",
    { class: "headline" },
    element("p", {}, before, " → ", element("strong", {}, after)),
    badge(first.basis),
    quiet(" ", name(`one run on ${first.target}${atSize({ label: first.label || steady })}`)),
  );
}

const drawFrozen = (settings) =>
  settings.length > 0 && element("p", {}, "Frozen: it takes only ", name(firstFew(settings)), ".");

function drawChoices(chosen) {
  const setting = ({ name: input, value }) => {
    const items = [value].flat();
    return `${input}=${items.slice(0, MOST_VALUES)}${items.length > MOST_VALUES ? ",…" : ""}`;
  };
  const parts = chosen.flatMap((choice) => [" ", name(setting(choice)), ` (${choice.reason})`]);
  return element("p", { class: "quiet" }, "Chosen to fit the model:", parts);
}

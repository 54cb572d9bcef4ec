// A finished job's report. A part that it lacks is left out.

import { element, fill } from "../dom.js";
import { microseconds } from "../format.js";
import { createCatalogue } from "../graph/catalogue.js";
import { createExplorer } from "../graph/explorer.js";
import { createTabs } from "../tabs.js";
import { drawSizes } from "../time/sizes.js";
import { drawTimelines } from "../time/timelines.js";
import { button, name } from "../widgets.js";
import { listChecks, summariseAccuracy } from "./accuracy.js";
import { drawLaunches } from "./launches.js";
import { createPlace } from "./place.js";
import { drawSnippets } from "./snippets.js";
import { listGroups, listKept, listOriginal, listRewrites, listSkipped } from "./tables.js";
import { drawTimings } from "./timings.js";
import { drawVerdict } from "./verdict.js";

// A folder has a report for each of its graphs.
export function drawReport(job, first) {
  const reports = [first, ...(first.folder?.reports ?? [])];
  const place = createPlace();
  const current = () => reports.find(({ model }) => model === place.get("graph")) ?? first;
  const shown = element("div", { class: "stack" }, drawGraph(job, current(), first.folder, place));
  if (reports.length === 1) return shown;

  function onchange({ target }) {
    place.forgetWatchers();
    place.set({ graph: target.value, size: null, node: null });
    fill(shown, drawGraph(job, current(), first.folder, place));
  }
  const option = (report) => {
    const { before_us: before, after_us: after, basis } = report.latency;
    const label = `${report.model}: ${microseconds(before)} → ${microseconds(after)}, ${basis}`;
    return element("option", { value: report.model, selected: report === current() }, label);
  };
  const choice = element("select", { onchange }, reports.map(option));
  return [element("label", { class: "graphs" }, "The report of ", choice), shown];
}

function drawGraph(job, report, folder, place) {
  const { groups, original, skipped, rewrites, verification, precision } = report;
  const catalogue = createCatalogue(report);
  const explorer = report.graph?.nodes.length ? createExplorer(report, catalogue, place) : null;
  const link = (label, node) => {
    const reveal = () => {
      place.set({ tab: "graph", node });
      explorer.focus();
    };
    const isKnown = explorer && catalogue.get(node);
    return isKnown ? button(name(label), reveal, { class: "link" }) : name(label);
  };
  const tab = (title, count, draw) => ({ key: title.toLowerCase(), title, count, draw });
  const entries = [
    explorer && tab("Graph", undefined, () => explorer.node),
    tab("Groups", groups.length, () => listGroups(groups, link)),
    original && tab("Nodes", original.length, () => listOriginal(original, catalogue, link)),
    tab("Skipped", skipped.length, () => listSkipped(skipped, link)),
    rewrites?.length && tab("Rewrites", rewrites.length, () => listRewrites(rewrites)),
    precision && tab("Precision", precision.kept.length, () => listKept(precision.kept, link)),
    tab("Checks", verification.checks.length, () => listChecks(verification)),
    tab("Run", undefined, () => drawSnippets(job.result, report, folder)),
  ];
  const tabs = createTabs("Report", entries.filter(Boolean), (key) => place.set({ tab: key }));
  place.watch("tab", tabs.open);
  const versions = Object.entries(report.versions).map((pair) => pair.join(" "));
  return [
    drawVerdict(job, report),
    report.latency?.cases &&
      element(
        "div",
        { class: "time" },
        report.timelines && drawTimelines(report, catalogue, place, link),
        drawSizes(job, report, place),
      ),
    tabs.node,
    element(
      "div",
      { class: "pair" },
      summariseAccuracy(verification, precision),
      drawLaunches(report.launches, report.matmul?.advice),
    ),
    drawTimings(report),
    element(
      "p",
      { class: "quiet" },
      `Built for ${report.arch.join(", ")} with ${versions.join(", ")}.`,
    ),
  ];
}

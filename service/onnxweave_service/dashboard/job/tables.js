// The report's lists: groups, the original's nodes, skipped nodes, rewrites, and what stays fp32.

import { element } from "../dom.js";
import { counted, microseconds, number, sentence, tally } from "../format.js";
import { badge, empty, filtered, name, quiet, table } from "../widgets.js";
import { strategyBadge } from "./group.js";

const TARGETS_SHOWN = 4;

// In each, `link(label, node)` is the label, leading to what became of that node.

// A stored report may have no times.
const saved = ({ saved_us: time }) => (time === undefined ? "–" : microseconds(time));

export function listGroups(groups, link) {
  if (!groups.length) return empty("No nodes were fused.");
  const registers = (group) => Object.values(group.resources).map((used) => used.registers);
  const cells = (group) => [
    link(group.name, group.nodes[0]),
    strategyBadge(group),
    name(tally(group.operators)),
    number(group.members.length),
    number(group.launches_saved),
    saved(group),
    registers(group).join(" / "),
    quiet(group.reason),
  ];
  const targets = Object.keys(groups[0].resources).join(" / ");
  const figures = ["Kernels", "Est. launches saved", "Est. time saved", `Registers ${targets}`];
  const columns = [
    ["Group", "whole"],
    "Strategy",
    ["Operators", "wide"],
    ...figures.map((title) => [title, "figure"]),
    ["Why", "wide"],
  ];
  const text = (group) =>
    [group.name, group.strategy, ...group.operators, ...group.nodes].join("\n");
  return filtered("Filter groups", groups, text, (shown) => table(columns, shown, cells));
}

export function listOriginal(original, catalogue, link) {
  const groupOf = (node) => catalogue.get(node)?.group;
  const fate = (node) => (node.fate === "kept" && groupOf(node.name) ? "fused" : node.fate);
  const target = (node) => [link(groupOf(node) ?? node, node), " "];
  const cells = (node) => [
    link(node.name, node.name),
    name(node.operator),
    badge(fate(node)),
    fate(node) !== "kept" && catalogue.workers(node.name).slice(0, TARGETS_SHOWN).map(target),
    quiet(name(node.reason || (catalogue.get(node.name)?.reason ?? ""))),
  ];
  const columns = [["Node", "wide"], "Operator", "Fate", ["Now in", "wide"], ["Why", "wide"]];
  const text = (node) => [node.name, node.operator, fate(node), node.reason].join("\n");
  return filtered("Filter the original's nodes", original, text, (shown) =>
    table(columns, shown, cells),
  );
}

// By reason, the commonest first.
export function listSkipped(skipped, link) {
  if (!skipped.length) return empty("No node was skipped.");
  const drawReason = ([reason, nodes], _, all) => {
    const operators = tally(nodes.map((each) => each.operator));
    const summary = element(
      "summary",
      {},
      element("span", { class: "count" }, counted(nodes.length, "node")),
      element("span", {}, sentence(reason), " ", quiet(name(operators))),
    );
    const cells = ({ node, operator }) => [link(node, node), name(operator)];
    const ontoggle = () => {
      if (details.children.length === 1) details.append(table(["Node", "Operator"], nodes, cells));
    };
    const details = element(
      "details",
      { class: "reason", open: all.length === 1, ontoggle },
      summary,
    );
    return details;
  };
  const draw = (shown) =>
    [...Map.groupBy(shown, (each) => each.reason)]
      .sort(([, a], [, b]) => b.length - a.length)
      .map(drawReason);
  const text = ({ node, operator, reason }) => `${node}\n${operator}\n${reason}`;
  return filtered("Filter skipped nodes", skipped, text, draw);
}

export function listRewrites(rewrites) {
  const cells = (rewrite) => [
    name(rewrite.name),
    badge(rewrite.kept ? "kept" : "dropped"),
    number(rewrite.launches_saved),
    saved(rewrite),
    sentence(rewrite.detail),
  ];
  const columns = [
    ["Rewrite", "whole"],
    "Outcome",
    ["Est. launches saved", "figure"],
    ["Est. time saved", "figure"],
    ["Detail", "wide"],
  ];
  return table(columns, rewrites, cells);
}

// What the samples showed comes before what a rule keeps.
export function listKept(kept, link) {
  if (!kept.length) return empty("No node stays fp32.");
  const sorted = kept.toSorted((a, b) => (a.cause === "rule") - (b.cause === "rule"));
  const cells = ({ node, operator, cause, reason }) => [
    link(node, node),
    name(operator),
    cause,
    name(reason),
  ];
  const columns = [["Stays fp32", "wide"], "Operator", "Cause", ["Why", "wide"]];
  const text = (each) => Object.values(each).join("\n");
  return filtered("Filter fp32 nodes", sorted, text, (shown) => table(columns, shown, cells));
}

// What the selection is: a fused group, a node that ORT runs, or one that the rewrites took away.

import { element } from "../dom.js";
import { number, sentence } from "../format.js";
import { describeGroup } from "../job/group.js";
import { badge, button, empty, facts, name, quiet } from "../widgets.js";

const LINKS_SHOWN = 24;

const LEADS_TO = { merged: "Its work is done by", removed: "Its result was used by" };

// In each, `select(name)` moves the selection.

export function describeFate(entry, select) {
  const targets = entry.into.map((node) => ({ label: node, node }));
  return [
    element("h3", {}, name(entry.name), " ", badge(entry.fate)),
    facts([
      ["Operator", name(entry.operator)],
      ["Why", name(sentence(entry.reason))],
      ...(targets.length ? [[LEADS_TO[entry.fate], links(targets, select)]] : []),
    ]),
  ];
}

export function describeBox(box, report, catalogue, select) {
  const entries = box.nodes.map((node) => catalogue.get(node.name));
  const sources = [...new Set(entries.flatMap((entry) => entry.sources))].map((node) => ({
    label: catalogue.get(node).operator,
    node,
  }));
  // The boxes on either side are the way to follow a long edge.
  const beside = (boxes) =>
    [...boxes].map(({ group, nodes: [first] }) => ({
      label: group?.name ?? first.operator,
      node: first.name,
    }));
  const more = [
    ["Reads", box.inputs.size ? links(beside(box.inputs), select) : "inputs and constants only"],
    ["Feeds", box.outputs.size ? links(beside(box.outputs), select) : "outputs only"],
    ...(sources.length ? [["Merged from", links(sources, select)]] : []),
  ];
  if (box.group) return describeGroup(box.group, report, more);
  const [entry] = entries;
  return [
    element("h3", {}, name(entry.name), " ", element("span", { class: "badge" }, "not fused")),
    facts([
      ["Operator", name(entry.operator)],
      ["Why", entry.reason || "No reason is recorded."],
      ...more,
    ]),
    empty("Select a frame in the graph to see its kernel."),
  ];
}

function links(targets, select) {
  const link = ({ label, node }) =>
    button(name(label), () => select(node), { class: "link", title: node });
  const left = targets.length - LINKS_SHOWN;
  return element(
    "span",
    { class: "chips" },
    targets.slice(0, LINKS_SHOWN).map(link),
    left > 0 && quiet(`and ${number(left)} more`),
  );
}

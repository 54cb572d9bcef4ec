// Every name in a report, and what it stands for: the nodes of the graph as it runs, and those of
// the original that a rewrite merged or removed.

// An entry has `name`, `operator`, `fate` and `reason`, and `into`: the graph's nodes that it leads
// to. One that is in the graph also has its `group`, and the `sources` that were merged into it.
export function createCatalogue({ graph, groups, skipped, original }) {
  const reasons = new Map(skipped.map(({ node, reason }) => [node, reason]));
  const entries = new Map();
  for (const node of graph?.nodes ?? []) {
    const reason = reasons.get(node.name) ?? "";
    entries.set(node.name, { ...node, fate: "kept", reason, into: [node.name], sources: [] });
  }
  // A stored report may have no `original`. It lists what was removed among the skipped nodes.
  const given =
    original ??
    skipped.map(({ node, ...rest }) => ({ name: node, ...rest, fate: "removed", into: [] }));
  for (const node of given) {
    if (!entries.has(node.name)) entries.set(node.name, node);
    if (node.fate !== "merged") continue;
    for (const name of node.into) entries.get(name)?.sources?.push(node.name);
  }
  const groupsByName = new Map(groups.map((group) => [group.name, group]));

  // The graph's nodes that do a name's work.
  function workers(name) {
    const entry = entries.get(name);
    return !entry || entry.fate === "removed" ? [] : entry.into;
  }

  // The same, with the rest of their groups.
  const launched = (name) =>
    workers(name).flatMap((node) => groupsByName.get(entries.get(node)?.group)?.nodes ?? [node]);

  // The names that match, the most exact first. A group is found once, as its first node.
  function search(text) {
    const wanted = text.trim().toLowerCase();
    const same = (word) => word.toLowerCase() === wanted;
    const within = (word) => word.toLowerCase().includes(wanted);
    const nodes = (test) => [...entries.values()].filter(test).map(({ name }) => name);
    const firsts = (test) => groups.filter(test).map((group) => group.nodes[0]);
    const found = [
      nodes(({ name }) => name === text),
      nodes(({ name }) => name === text.trim()),
      nodes(({ name }) => same(name)),
      firsts((group) => same(group.name) || same(shortName(group))),
      nodes(({ operator }) => same(operator)),
      nodes(({ name }) => name.toLowerCase().endsWith(wanted)),
      nodes(({ name, operator }) => within(name) || within(operator)),
      firsts((group) => within(group.name)),
    ];
    return [...new Set(found.flat())].filter((name) => entries.has(name));
  }

  return { get: (name) => entries.get(name), workers, launched, search };
}

// A group has one number, that of its name in the fused model.
export const shortName = ({ name }) => name.replace(/^onnxweave_group_/, "#");

// The SVG for the part of a laid-out graph that is in view.

import { shape } from "../dom.js";
import { clip } from "../format.js";
import { memberClass } from "../widgets.js";
import { NODE, TITLE_HEIGHT } from "./boxes.js";
import { shortName } from "./catalogue.js";

const LETTER_WIDTH = 6.6;
const STUB = 12;

export const corner = (node) => ({ x: node.box.x + node.x, y: node.box.y + node.y });

// `area` is `{ left, top, right, bottom }`. `selected` is a node, or null.
export function drawArea({ boxes, edges, rows }, area, selected, onSelect) {
  const overlaps = (left, top, right, bottom) =>
    left < area.right && right > area.left && top < area.bottom && bottom > area.top;
  const inView = (box) => overlaps(box.x, box.y, box.x + box.width, box.y + box.height);
  const visible = boxes.filter(inView);

  const paths = { plain: [], long: [], lit: [] };
  for (const edge of edges) {
    const [from, to] = [edge.from.box, edge.to.box];
    const lit = from !== to && (from === selected?.box || to === selected?.box);
    const passes = edge.lane?.some(({ x, y }) => overlaps(x, y, x, y));
    if (!(inView(from) || inView(to) || passes)) continue;
    paths[!edge.lane ? "long" : lit ? "lit" : "plain"].push(route(edge, rows));
  }
  return [
    visible.filter((box) => box.group).map((box) => drawGroup(box, selected, onSelect)),
    Object.entries(paths).map(([kind, parts]) =>
      shape("path", { class: `edge ${kind}`, d: parts.join("") }),
    ),
    visible.map((box) =>
      box.nodes
        .filter((node) => inView({ ...corner(node), ...NODE }))
        .map((node) => drawNode(node, selected, onSelect)),
    ),
  ];
}

function drawGroup(box, selected, onSelect) {
  const { group, x, y, width, height } = box;
  const title = `${shortName(group)} ${group.strategy}`;
  return shape(
    "g",
    {
      class: box === selected?.box ? "group selected" : "group",
      onclick: () => onSelect(box.nodes[0]),
    },
    shape("title", {}, group.name),
    shape("rect", { x, y, width, height, rx: 7 }),
    shape("text", { x: x + 8, y: y + TITLE_HEIGHT / 2 }, clip(title, fitting(width))),
  );
}

function drawNode(node, selected, onSelect) {
  const { x, y } = corner(node);
  const classes = [
    "node",
    node.box.group && memberClass(node.member),
    node === selected && "selected",
  ];
  const label = clip(node.operator.split(/::|\./).at(-1), fitting(NODE.width));
  return shape(
    "g",
    { class: classes.filter(Boolean).join(" "), onclick: () => onSelect(node) },
    shape("title", {}, `${node.name} (${node.operator})`),
    shape("rect", { x, y, ...NODE, rx: 4 }),
    shape("text", { x: x + NODE.width / 2, y: y + NODE.height / 2 }, label),
  );
}

const fitting = (width) => Math.floor(width / LETTER_WIDTH) + 1;

// An edge between boxes ends on their outlines, in line with its nodes.
function route({ from, to, lane }, rows) {
  const [start, end] = [corner(from), corner(to)];
  if (from.box === to.box) return routeInside(start, end);
  const [x0, x1] = [start.x + NODE.width / 2, end.x + NODE.width / 2];
  const bottom = from.box.y + from.box.height;
  if (!lane) return `M${x0 + 20} ${bottom}l6 ${STUB}M${x1 + 20} ${to.box.y}l6 ${-STUB}`;

  let at = { x: x0, y: rows[from.box.row].bottom };
  let path = `M${x0} ${bottom}V${at.y}`;
  for (const { x, row } of [...lane, { x: x1, row: to.box.row }]) {
    const middle = (at.y + rows[row].top) / 2;
    path += `C${at.x} ${middle} ${x} ${middle} ${x} ${rows[row].top}`;
    at = { x, y: rows[row].bottom };
    if (row !== to.box.row) path += `V${at.y}`;
  }
  return path;
}

// Straight to the next node of a column, and round the side to a later one.
function routeInside(start, end) {
  const { width, height } = NODE;
  if (start.x !== end.x || end.y - start.y < 2 * height) {
    return `M${start.x + width / 2} ${start.y + height}L${end.x + width / 2} ${end.y}`;
  }
  return `M${start.x + width} ${start.y + height / 2}h4V${end.y + height / 2}h-4`;
}

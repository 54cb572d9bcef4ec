// A scrolling, zooming window on a laid-out graph, beside a map of the whole. Only what is in view
// is in the document, so its cost does not grow with the graph.

import { element, fill, shape } from "../dom.js";
import { NODE } from "./boxes.js";
import { corner, drawArea } from "./drawing.js";

const ZOOM = { least: 0.25, most: 1.6 };
const OVERSCAN = 200;

export function createViewport(scene, onSelect) {
  const { width, height } = scene;
  let scale = 1;
  let selected = null;
  let frame = 0;
  let whenSized = null;

  const canvas = shape("svg", {
    viewBox: `0 0 ${width} ${height}`,
    width,
    height,
    "aria-hidden": true,
  });
  const scroller = element(
    "div",
    { class: "graph", tabindex: 0, role: "group", "aria-label": "Graph", onscroll: redrawSoon },
    canvas,
  );
  const map = createMap(scene, centre);

  function inView() {
    const [outer, inner] = [scroller.getBoundingClientRect(), canvas.getBoundingClientRect()];
    const [left, top] = [(outer.left - inner.left) / scale, (outer.top - inner.top) / scale];
    const [right, bottom] = [
      left + scroller.clientWidth / scale,
      top + scroller.clientHeight / scale,
    ];
    return { left, top, right, bottom };
  }

  function redraw() {
    const { left, top, right, bottom } = inView();
    map.mark(left, top, right, bottom);
    const extra = OVERSCAN / scale;
    const area = {
      left: left - extra,
      top: top - extra,
      right: right + extra,
      bottom: bottom + extra,
    };
    fill(canvas, drawArea(scene, area, selected, onSelect));
  }

  function redrawSoon() {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(redraw);
  }

  function centre(x, y) {
    scroller.scrollTo(x * scale - scroller.clientWidth / 2, y * scale - scroller.clientHeight / 2);
    redrawSoon();
  }

  function zoom(factor) {
    const { left, top, right, bottom } = inView();
    scale = Math.min(ZOOM.most, Math.max(ZOOM.least, scale * factor));
    canvas.setAttribute("width", width * scale);
    canvas.setAttribute("height", height * scale);
    canvas.classList.toggle("distant", scale < 0.45);
    centre((left + right) / 2, (top + bottom) / 2);
  }

  // Brings the node's whole box into view if it fits, and otherwise the node.
  function reveal(node) {
    const { left, top, right, bottom } = inView();
    const fits = node.box.width <= right - left && node.box.height <= bottom - top;
    const { x, y, width, height } = fits ? node.box : { ...corner(node), ...NODE };
    const seen = x >= left && x + width <= right && y >= top && y + height <= bottom;
    if (!seen) centre(x + width / 2, y + height / 2);
  }

  function select(node) {
    selected = node;
    whenSized = scroller.clientWidth ? null : node;
    if (node && !whenSized) reveal(node);
    redrawSoon();
  }

  new ResizeObserver(() => {
    if (!scroller.clientWidth) return;
    if (whenSized) reveal(whenSized);
    whenSized = null;
    redraw();
  }).observe(scroller);

  const onwheel = (event) => {
    if (!event.ctrlKey) return; // A pinch on a touchpad sets it too.
    event.preventDefault();
    zoom(Math.exp(-event.deltaY / 400));
  };
  scroller.addEventListener("wheel", onwheel, { passive: false });
  scroller.addEventListener("pointermove", ({ pointerType, buttons, movementX, movementY }) => {
    if (pointerType === "mouse" && buttons === 1) scroller.scrollBy(-movementX, -movementY);
  });

  return { node: element("div", { class: "viewport" }, scroller, map.node), select, zoom };
}

function createMap({ boxes, width, height }, centre) {
  const outline = (chosen) =>
    chosen.map((box) => `M${box.x} ${box.y}h${box.width}v${box.height}h${-box.width}z`).join("");
  const window = shape("rect", { class: "window" });
  const follow = (event) => {
    if (event.buttons !== 1) return;
    node.setPointerCapture(event.pointerId);
    const bounds = node.getBoundingClientRect();
    const x = (width * (event.clientX - bounds.left)) / bounds.width;
    centre(x, (height * (event.clientY - bounds.top)) / bounds.height);
  };
  const node = shape(
    "svg",
    {
      class: "map",
      viewBox: `0 0 ${width} ${height}`,
      preserveAspectRatio: "none",
      "aria-hidden": true,
      onpointerdown: follow,
      onpointermove: follow,
    },
    shape("path", { d: outline(boxes.filter((box) => !box.group)) }),
    shape("path", { class: "fused", d: outline(boxes.filter((box) => box.group)) }),
    window,
  );
  function mark(left, top, right, bottom) {
    const [x, y] = [Math.max(left, 0), Math.max(top, 0)];
    const place = { x, y, width: Math.min(right, width) - x, height: Math.min(bottom, height) - y };
    for (const key in place) window.setAttribute(key, Math.max(place[key], 0));
  }
  return { node, mark };
}

// All content is built with `element` or `shape`, which make text of every string: none is parsed
// as HTML.

const SVG = "http://www.w3.org/2000/svg";

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// An attribute that is a function is a listener, and `style` is an object, as the page's content
// security policy forbids the attribute. One that is false or missing is left out.
function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const key in value) node.style.setProperty(key, value[key]);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  for (const child of present(children)) node.append(child);
  return node;
}

export function element(tag, attributes, ...children) {
  return build(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes, ...children) {
  return build(document.createElementNS(SVG, tag), attributes, children);
}

// A listener that does `actions[key]`. A key with a modifier is left to the browser.
export const onKeys = (actions) => (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || !actions[event.key]) return;
  event.preventDefault();
  actions[event.key]();
};

export const byId = (id) => document.getElementById(id);

// Replaces a container's content. Focus stays on the element of the same id.
export function fill(container, ...children) {
  const focused = container.contains(document.activeElement) ? document.activeElement.id : "";
  container.replaceChildren();
  build(container, {}, children);
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

const shown = new WeakMap();

// Redraws only when `data` has changed, so that polling does not take away a selection.
export function show(container, data, draw) {
  const key = JSON.stringify(data);
  if (shown.get(container) === key) return;
  shown.set(container, key);
  fill(container, draw());
}

// Numbers and names as text.

const UNITS = [
  ["d", 86_400, Infinity],
  ["h", 3600, 24],
  ["min", 60, 60],
  ["s", 1, 60],
];

export const number = (value) => value.toLocaleString("en-US");

export const counted = (count, one, many = `${one}s`) =>
  `${number(count)} ${count === 1 ? one : many}`;

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${Number((size / 1000 ** power).toFixed(1))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 0.995) return `${seconds.toFixed(2)} s`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  const parts = UNITS.map(([unit, size, wrap]) => [Math.floor(whole / size) % wrap, unit]);
  const first = parts.findIndex(([count]) => count);
  return parts
    .slice(first, first + 2)
    .filter(([count]) => count)
    .flat()
    .join(" ");
}

// A time on the GPU, as the report's own sentences write it.
export function microseconds(value) {
  if (Math.abs(value) < 1) return `${Number(value.toPrecision(2))} us`;
  return Math.abs(value) < 100 ? `${value.toFixed(1)} us` : `${(value / 1000).toFixed(3)} ms`;
}

export const percent = (fraction) => `${100 * fraction}%`;

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const secondsBetween = (start, end) => (new Date(end) - new Date(start)) / 1000;

export const clock = (time) =>
  new Date(time).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

export const moment = (time) =>
  `${new Date(time).toLocaleDateString([], { month: "short", day: "numeric" })}, ${clock(time)}`;

// The report has null for an error with no finite value.
export function scientific(value) {
  if (value === null) return "not finite";
  return value === 0 ? "0" : value.toExponential(1);
}

export const shapes = (byInput) =>
  Object.entries(byInput).map(([name, sizes]) => `${name}=${sizes.join("x") || "scalar"}`);

// "2 Add, Tanh", in the order of first appearance.
export function tally(names) {
  const counts = new Map();
  for (const name of names) counts.set(name, (counts.get(name) ?? 0) + 1);
  return [...counts].map(([name, count]) => (count > 1 ? `${count} ${name}` : name)).join(", ");
}

export function clip(text, length) {
  const letters = [...text];
  return letters.length > length ? `${letters.slice(0, length - 1).join("")}…` : text;
}

export const sentence = (text) =>
  text.replace(/^[a-z](?=[a-z]*:? )/, (first) => first.toUpperCase());

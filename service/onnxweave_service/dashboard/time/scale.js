// Axes of time. `at(value)` is the fraction of the way along one.

// From 0 to `most`, with about `count` round ticks.
export function linear(most, count) {
  const top = most || 1;
  const power = 10 ** Math.floor(Math.log10(top / count));
  const step = [1, 2, 5, 10].map((each) => each * power).find((each) => each * count >= top);
  const ticks = Array.from({ length: Math.floor(top / step) + 1 }, (_, index) => index * step);
  return { ticks, at: (value) => value / top };
}

// Between the powers of ten around `least` and `most`.
export function logarithmic(least, most) {
  const [low, high] = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
  const ticks = Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index));
  return { ticks, at: (value) => Math.max(0, (Math.log10(value) - low) / (high - low)) };
}

export function tickLabel(value) {
  const [size, unit] = value < 100 ? [value, "us"] : [value / 1000, "ms"];
  return value ? `${Number(size.toPrecision(6))} ${unit}` : "0";
}

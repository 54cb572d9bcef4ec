// Reads chosen fields of a protobuf file, and steps over the others without loading them.

const WINDOW_BYTES = 1 << 18;
const HEAD_BYTES = 20; // A tag and a number, at their longest.
const MOST_TEXT_BYTES = 1 << 16;
const MOST_NESTING = 100; // Protobuf's own limit.

const VARINT = 0;
const DELIMITED = 2;
const FIXED_BYTES = { 1: 8, 5: 4 };

// `schema[kind][number]` is a field's `[name, kind]`, where "text" and "number" are kinds too. In
// the result, each field that is present is an array. Throws if the file is no such message.
export function decode(blob, schema, rootKind) {
  const decoder = new TextDecoder();
  let [loaded, loadedAt, position] = [new Uint8Array(), 0, 0];

  const lacks = (count) => Math.min(position + count, blob.size) > loadedAt + loaded.length;

  async function load() {
    loaded = new Uint8Array(await blob.slice(position, position + WINDOW_BYTES).arrayBuffer());
    loadedAt = position;
  }

  function varint() {
    let value = 0;
    for (let place = 0; place < 10; place++) {
      const byte = loaded[position++ - loadedAt];
      value += (byte & 0x7f) * 128 ** place;
      if (byte < 0x80) return value;
    }
    throw new RangeError("a number does not end");
  }

  async function text(length) {
    if (length > MOST_TEXT_BYTES) throw new RangeError("a text is too long");
    if (lacks(length)) await load();
    return decoder.decode(loaded.subarray(position - loadedAt, position - loadedAt + length));
  }

  async function message(fields, end, nesting) {
    const found = {};
    while (position < end) {
      if (lacks(HEAD_BYTES)) await load();
      const tag = varint();
      if (tag < 8) throw new RangeError("a field has no number");
      const [name, kind] = fields[tag >>> 3] ?? [];
      if (tag % 8 === VARINT) {
        const value = varint();
        if (kind === "number") (found[name] ??= []).push(value);
        continue;
      }
      const length = tag % 8 === DELIMITED ? varint() : FIXED_BYTES[tag % 8];
      const next = position + length;
      if (!(next <= end) || nesting > MOST_NESTING) throw new RangeError("a field is malformed");
      if (kind === "text") (found[name] ??= []).push(await text(length));
      if (schema[kind]) (found[name] ??= []).push(await message(schema[kind], next, nesting + 1));
      position = next;
    }
    return found;
  }

  return message(schema[rootKind], blob.size, 0);
}

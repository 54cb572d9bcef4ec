// Lists a zip's files, and opens those that are quick to open.

const END = 0x06054b50;
const END_64 = 0x06064b50;
const END_BYTES = 22;
const TAIL_BYTES = 1 << 17; // The end records, and the longest comment.
const IN_EXTRA = 0xffffffff;
const [STORED, DEFLATED] = [0, 8];
const MOST_INFLATED_BYTES = 500e6;

const view = async (blob, start, end) => new DataView(await blob.slice(start, end).arrayBuffer());
const long = (data, at) => Number(data.getBigUint64(at, true));

// Each is `{ name, size, open }`, and `open()` promises a blob. Throws if the zip is damaged.
export async function listZip(blob) {
  const data = await directory(blob);
  const entries = [];
  for (let at = 0; at < data.byteLength;) {
    const [method, nameBytes, extraBytes, commentBytes] = [10, 28, 30, 32].map((offset) =>
      data.getUint16(at + offset, true),
    );
    const name = new TextDecoder().decode(new Uint8Array(data.buffer, at + 46, nameBytes));
    const extra = at + 46 + nameBytes;
    const wide = wideNumbers(new DataView(data.buffer, extra, extraBytes));
    const [size, packed, start] = [24, 20, 42]
      .map((offset) => data.getUint32(at + offset, true))
      .map((number) => (number === IN_EXTRA ? wide.next().value : number));
    const open = () => content(blob, { method, size, packed, start });
    entries.push({ name: name.replaceAll("\\", "/"), size, open });
    at = extra + extraBytes + commentBytes;
  }
  return entries.filter(({ name }) => !name.endsWith("/"));
}

async function directory(blob) {
  const tail = await view(blob, -TAIL_BYTES);
  let at = tail.byteLength - END_BYTES;
  while (tail.getUint32(at, true) !== END) at--;
  const at64 = at - 76; // Zip64's record and its locator come just before.
  const [size, start] =
    at64 >= 0 && tail.getUint32(at64, true) === END_64
      ? [long(tail, at64 + 40), long(tail, at64 + 48)]
      : [tail.getUint32(at + 12, true), tail.getUint32(at + 16, true)];
  return view(blob, start, start + size);
}

// Zip64 keeps the numbers that need over 32 bits in the extra field of kind 1.
function* wideNumbers(extra) {
  let at = 0;
  while (extra.getUint16(at, true) !== 1) at += 4 + extra.getUint16(at + 2, true);
  for (at += 4; ; at += 8) yield long(extra, at);
}

async function content(blob, { method, size, packed, start }) {
  const head = await view(blob, start, start + 30);
  const first = start + 30 + head.getUint16(26, true) + head.getUint16(28, true);
  const stored = blob.slice(first, first + packed);
  if (method === STORED) return stored;
  if (method !== DEFLATED || size > MOST_INFLATED_BYTES) throw new RangeError("it is slow to open");
  return new Response(stored.stream().pipeThrough(new DecompressionStream("deflate-raw"))).blob();
}

// Which graphs in a folder make up its model. A test holds this to the optimizer's own choice.

const CONFIG = "genai_config.json";
const MOST_GRAPHS = 16;

// The words by which exporters name another form of the same graph.
const VARIANT = new RegExp(
  `^(${String.raw`quant(i[sz]ed)? q\d[a-z\d]* q?u?int\d[a-z\d]* [iu]8 \d+bits? w\d+a\d+ bnb4 qdq awq
    gptq b?f(p|loat)?(4|8|16|32) half o[1-4] opt optimi[sz]ed sim simplified slim fused static
    dynamic cpu gpu cuda avx\d* vnni arm64`.replace(/\s+/g, "|")})$`,
);
const FULL_PRECISION = ["fp32", "f32", "float32"];

export const isGraph = ({ name }) => /\.onnx$/i.test(name);

export const folderOf = (name) => name.slice(0, name.lastIndexOf("/") + 1);

// `entries` are `{ name, open }`, named within the folder. `graphs` are those to choose from, and
// `usual` the names of those that are taken unasked. `inner` are folders with a model of their own.
export async function readLayout(entries) {
  const configs = entries.filter(({ name }) => name === folderOf(name) + CONFIG);
  const config = configs.find(({ name }) => name === CONFIG);
  const inner = config ? [] : configs.map(({ name }) => folderOf(name));
  const graphs = entries
    .filter((entry) => isGraph(entry) && !inner.some((folder) => entry.name.startsWith(folder)))
    .sort((one, other) => (one.name < other.name ? -1 : 1));
  const usual = config
    ? await namedIn(config).catch(() => [])
    : plainForms(graphs.map(({ name }) => name));
  return { graphs, usual, inner, isForGenai: Boolean(config) };
}

async function namedIn(config) {
  const { decoder, encoder } = JSON.parse(await (await config.open()).text()).model;
  return [decoder.filename, encoder?.filename]
    .filter(Boolean)
    .map((name) => name.replaceAll("\\", "/").replace(/^\.\//, ""));
}

function plainForms(names) {
  const split = names.map((name) => {
    const words = name.toLowerCase().split(/[-_./ ]+/);
    const which = words.filter((word) => !VARIANT.test(word) && word !== "onnx").join();
    return { name, which, form: words.filter((word) => VARIANT.test(word)) };
  });
  const chosen = [...Map.groupBy(split, ({ which }) => which).values()].flatMap(plain);
  return chosen.length > MOST_GRAPHS ? [] : chosen.map(({ name }) => name);
}

// Those that every other one adds a word to. Otherwise those in full precision.
function plain(alternatives) {
  const isCommon = (word) => alternatives.every(({ form }) => form.includes(word));
  const within = (also) =>
    alternatives.filter(({ form }) => form.every((word) => also.includes(word) || isCommon(word)));
  const found = within([]);
  return found.length ? found : within(FULL_PRECISION);
}

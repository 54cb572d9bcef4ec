// What the chosen entries amount to: which is the model, what is sent, and what inputs it takes.

import { Mistake } from "../api.js";
import { folderOf, isGraph, readLayout } from "../reading/layout.js";
import { readGraph } from "../reading/onnx.js";
import { listZip } from "../reading/zip.js";
import { hiddenPart, isFolder, isLooseModel, isSamples, isStored } from "./choice.js";

const DATA = /[._]data(_\d+)?$/i;
const WEIGHTS = /\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|gguf|tflite|pb|nemo|npy|npz|zip)$/i;
const MACOS_LITTER = /(^|\/)(\._[^/]*|\.DS_Store|Icon\r)$/;
// A served folder needs its tokenizer, of tens of megabytes, and maybe a small PyTorch head.
const HEAVY_BYTES = { weights: 10e6, other: 100e6 };

const NOTHING = { parts: [], inputs: null, graphs: [], fields: [], missing: [] };

// `ticks` holds the user's own decisions on the files in a folder, by name. The result has:
//   parts    the job's files: each is an entry, with its `field`
//   inputs   the model's, or null if they are not known
//   graphs   those to choose from, if there is a choice; each has `isTicked`
//   fields   the options that follow from all this
//   missing  the data files that the model names, and that are not there
//   folder   for one: its `name`, the `others` than graphs and their weights, and what is `hidden`
//   mistake  why it cannot be sent yet
export async function survey(entries, ticks, job) {
  const rest = entries.filter((entry) => !isSamples(entry));
  const found = rest.some(isStored)
    ? { parts: rest, inputs: job.model_inputs }
    : await (isFolder(rest) ? surveyFolder : surveyLoose)(rest, ticks);
  const samples = entries.filter(isSamples).map(inField("inputs"));
  return { ...NOTHING, ...found, parts: [...found.parts, ...samples] };
}

const inField = (field) => (entry) => ({ ...entry, field });

// With no .onnx or .zip, another file is sent as the model, and the service says what it is.
async function surveyLoose(entries, ticks) {
  const shown = entries.filter((entry) => !(folderOf(entry.name) && hiddenPart(entry)));
  const model = shown.find(isLooseModel) ?? shown.find(({ name }) => !DATA.test(name));
  const data = shown.filter((entry) => entry !== model).map(inField("data"));
  if (!model) return { parts: data, mistake: new Mistake("Choose a model first.", "model") };
  const parts = [inField("model")(model), ...data];
  if (/\.zip$/i.test(model.name)) return { parts, ...(await surveyZip(model, ticks)) };
  return {
    parts,
    inputs: await inputsOf([model]),
    missing: absent(await weightsOf([model]), data),
  };
}

async function surveyZip(zip, ticks) {
  const listed = await once(zip, listZip);
  const files = (listed ?? []).filter(({ name }) => !MACOS_LITTER.test(name));
  const shown = within(sharedFolder(files), files).filter((entry) => !hiddenPart(entry));
  return chooseGraphs(await readLayout(shown), ticks);
}

async function surveyFolder(entries, ticks) {
  const [name] = sharedFolder(entries).split("/"); // Empty if its contents were dropped.
  const all = within(name && `${name}/`, entries);
  const files = all.filter((entry) => !hiddenPart(entry));
  const layout = await readLayout(files);
  const { taken, ...choice } = await chooseGraphs(layout, ticks);

  // onnxruntime-genai also loads the graphs that are not optimised, such as a vision encoder.
  const graphs = layout.isForGenai ? [...new Set([...taken, ...layout.graphs])] : taken;
  const weights = await weightsOf(graphs);
  const wanted = new Set(weights.map(folded));
  const needed = new Set([...graphs, ...files.filter((entry) => wanted.has(folded(entry.name)))]);
  const others = files
    .filter((entry) => !needed.has(entry) && !layout.graphs.includes(entry))
    .map((entry) => ({ ...entry, isTicked: ticks.get(entry.name) ?? !isHeavy(entry) }));
  const sent = [...needed, ...others.filter(({ isTicked }) => isTicked)];
  const part = (entry, index) => ({
    ...entry,
    name: `${name || "model"}/${entry.name}`,
    field: index ? "data" : "model",
  });
  return {
    ...choice,
    parts: graphs.length ? sent.map(part) : [],
    fields: [["folder", "true"], ...(choice.fields ?? [])],
    missing: absent(weights, sent),
    folder: { name, others, hidden: [...new Set(all.map(hiddenPart).filter(Boolean))] },
    ...(!layout.graphs.length && !taken.length && { mistake: noGraphs(layout) }),
  };
}

function noGraphs({ inner }) {
  const advice = inner.length ? ` Choose one of those in it: ${inner.join(", ")}` : "";
  return new Mistake(`This folder has no model of its own.${advice}`, "model");
}

async function chooseGraphs({ graphs, usual, isForGenai }, ticks) {
  const isTicked = ({ name }) => ticks.get(name) ?? usual.includes(name);
  const taken = graphs.filter(isTicked);
  const inputs = await inputsOf(taken);
  if (isForGenai || graphs.length < 2) return { taken, inputs };
  return {
    taken,
    inputs,
    graphs: graphs.map((graph) => ({ ...graph, isTicked: isTicked(graph) })),
    fields: taken.map(({ name }) => ["file_name", name]),
    mistake: !taken.length && new Mistake("Tick a graph to optimise.", "model"),
  };
}

function isHeavy({ name, size }) {
  const isWeights = WEIGHTS.test(name) || DATA.test(name) || isGraph({ name });
  return size > HEAVY_BYTES[isWeights ? "weights" : "other"];
}

async function inputsOf(graphs) {
  const read = await Promise.all(graphs.map((graph) => once(graph, readGraph)));
  if (!read.length || read.includes(null)) return null;
  const inputs = read.flatMap((graph) => graph.inputs);
  return [...new Map(inputs.map((input) => [JSON.stringify(input), input])).values()];
}

async function weightsOf(graphs) {
  const inFolder = async (graph) =>
    ((await once(graph, readGraph))?.locations ?? []).map(
      (location) => folderOf(graph.name) + location.replaceAll("\\", "/").replace(/^\.\//, ""),
    );
  return (await Promise.all(graphs.map(inFolder))).flat();
}

// As the service does, this forgives a file its folder, its case and how its accents are spelled.
function absent(weights, entries) {
  const own = (name) => folded(name.slice(folderOf(name).length));
  const present = new Set(entries.map(({ name }) => own(name)));
  return weights.filter((name) => !present.has(own(name)));
}

const folded = (name) => name.normalize().toLowerCase();

const within = (folder, entries) =>
  entries.map((entry) => ({ ...entry, name: entry.name.slice(folder.length) }));

function sharedFolder(entries) {
  let folder = folderOf(entries[0]?.name ?? "");
  while (!entries.every(({ name }) => name.startsWith(folder)))
    folder = folderOf(folder.slice(0, -1));
  return folder;
}

const results = new WeakMap();

// Each file is read once, however often the choice changes. Null if it cannot be read.
function once({ open }, read) {
  if (!results.has(open))
    results.set(
      open,
      open()
        .then(read)
        .catch(() => null),
    );
  return results.get(open);
}

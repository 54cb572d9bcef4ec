// A job's options: the one table by which the form is drawn, read and filled, and a job described.
//
// Options travel as fields, the `[name, text]` pairs that the service takes. One that has its
// `usual` value is left out.

const named = (byName, separator) =>
  Object.entries(byName ?? {}).map(([name, sizes]) => `${name}=${[sizes].flat().join(separator)}`);

const flag = (title, told, usual = false) => ({
  kind: "flag",
  title,
  usual,
  value: String(!usual),
  tell: () => told,
});

// `of(job)` is the value or values that a job has, and `tell(text)` describes one. A box holds all
// the values of a repeatable option, which its `separator` parts.
export const OPTIONS = {
  dim: {
    kind: "text",
    title: "Dimensions",
    hint: "by name",
    example: "batch_size=1 sequence_length=128,512",
    // A comma before a number does not end a dimension's sizes.
    separator: /;|,(?!\s*\d+\s*(?:[,;\s]|$))|(?<=\d)\s+(?![\s,=])(?=[^=]+=)(?<==[\d\s,]+)/,
    of: (job) => named(job.options.dims, ","),
    tell: String,
  },
  shape: {
    kind: "text",
    title: "Input shapes",
    example: "input_ids=1x128, mask=1x128",
    separator: /;|(?<=[\d\])])(?:\s*,\s*|\s+)(?![xX*×\s]*\d)(?=[^=]+=)/,
    of: (job) => named(job.options.shapes, "x"),
    tell: String,
  },
  static: flag("Freeze these sizes into the model", "sizes frozen"),
  target: {
    kind: "choice",
    title: "Target GPU",
    usual: "auto",
    choices: `auto T4 A100 A10 Orin T239 L40S L4 H100 H200 B200 B300 Thor RTX-PRO-6000
      GB10`.split(/\s+/),
    tell: (gpu) => `for ${gpu}`,
  },
  precision: { ...flag("Convert an fp32 model to fp16", "converted to fp16"), value: "fp16" },
  file_name: {
    kind: "text",
    title: "Graphs",
    hint: "of a folder",
    example: "model_fp16.onnx",
    separator: /;|(?<=\.onnx)\s*,/i, // A name may have a comma in it.
    tell: (file) => `graph ${file}`,
  },
  arch: { kind: "text", title: "Architectures", example: "sm_80, sm_90", tell: String },
  strategy: {
    kind: "choice",
    title: "Strategy",
    usual: "auto",
    choices: ["auto", "weave", "partition", "sequential", "split"],
  },
  matmul: { kind: "choice", title: "MatMul", usual: "auto", choices: ["auto", "library", "own"] },
  priority: { kind: "number", title: "Priority", usual: 0, limits: { min: -100, max: 100 } },
  tune_seconds: {
    kind: "number",
    title: "Seconds to tune",
    hint: "on a GPU",
    usual: 120,
    limits: { min: 0, step: "any" },
    tell: (seconds) => (Number(seconds) ? `tuning up to ${seconds} s` : "no tuning"),
  },
  folder: flag("Return the whole folder, ready to serve", "whole folder"),
  tf32: flag("Never round fp32 to TF32, even if the session does", "no TF32", true),
  preemptible: flag("Let long kernels give way to an urgent model", "preemptible"),
  gpu: flag("Wait for a worker with a GPU", "on a worker with a GPU"),
  reuse: flag("Do the work even if an identical job has a result", "no reuse", true),
};

export const isSet = ([name, text]) => text.trim() && text !== String(OPTIONS[name].usual);

export const fieldsOf = (job) =>
  Object.entries(OPTIONS)
    .flatMap(([name, { of }]) => {
      const values = of?.(job) ?? job.options[name] ?? job[name] ?? [];
      return [values].flat().map((value) => [name, String(value)]);
    })
    .filter(isSet);

export const describeFields = (fields) =>
  fields.map(([name, text]) => OPTIONS[name].tell?.(text) ?? `${name} ${text}`);

// Short strings for every option that differs from the default. They may hold the user's text.
export function describeOptions(job) {
  const samples = (job.files ?? []).filter(({ field }) => field === "inputs");
  return [...describeFields(fieldsOf(job)), ...samples.map(({ name }) => `samples ${name}`)];
}

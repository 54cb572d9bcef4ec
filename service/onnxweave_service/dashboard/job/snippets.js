// Code that runs a job's result. A file's name goes into it only as a quoted literal.

import { element } from "../dom.js";
import { copyButton, name } from "../widgets.js";

// Python and C++ read these escapes alike. What is invisible is escaped, so that the code that is
// pasted is the code that was read.
function literal(text) {
  const escape = (letter) => {
    const code = letter.codePointAt(0);
    if (code < 0x80) return `\\${code.toString(8).padStart(3, "0")}`;
    return `\\U${code.toString(16).padStart(8, "0")}`;
  };
  return `"${text.replace(/["\\]/g, "\\$&").replace(/(?! )[\p{C}\p{Z}]/gu, escape)}"`;
}

// A stored report may not list the inputs.
function feeds(inputs) {
  if (!inputs) return 'feeds = dict(np.load("inputs.npz"))  # Your inputs, saved by np.savez.';
  const lines = inputs.map(({ name, example }) => `    ${literal(name)}: ${example},\n`);
  return `# Made-up inputs of the typical size. Put your own in their place.
rng = np.random.default_rng(0)
feeds = {\n${lines.join("")}}`;
}

const python = (model, inputs) => `import numpy as np

import onnxweave

${feeds(inputs)}

# Without a usable GPU, this warns and runs the original operators on the CPU.
session = onnxweave.session(${model})
outputs = session.run(None, feeds)
for output, value in zip(session.get_outputs(), outputs):
    print(output.name, value)
`;

const cpp = (model, folder) => `#include <onnxruntime_cxx_api.h>

Ort::Env env;
Ort::SessionOptions options;
options.RegisterCustomOpsLibrary(${literal(`${folder}/libonnxweave_runtime.so`)});
options.AppendExecutionProvider_CUDA(OrtCUDAProviderOptions{});
Ort::Session session(env, ${model}, options);
`;

const genaiPython = (folder) => `import onnxruntime_genai as genai

model = genai.Model(${folder})
tokenizer, search = genai.Tokenizer(model), genai.GeneratorParams(model)
search.set_search_options(max_length=16)
generator = genai.Generator(model, search)
generator.append_tokens(tokenizer.encode("Once upon a time"))
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)))
`;

const genaiCpp = (folder) => `#include <ort_genai.h>

auto model = OgaModel::Create(${folder});
`;

// A browser saves a download without the characters that some file systems forbid.
const asSaved = (filename) => filename.replace(/^~|["*:<>?|\p{Cc}\p{Cf}]/gu, "_");

export function drawSnippets({ filename, is_folder: isFolder }, report, folder) {
  const isForGenai = folder?.is_for_genai ?? isFolder;
  const zipped = /\.zip$/i.test(filename);
  const saved = asSaved(filename);
  const unpacked =
    zipped && !isFolder ? filename.replace(/zip$/i, "onnx") : saved.replace(/\.zip$/i, "");
  const model = literal(isFolder && !isForGenai ? `${unpacked}/${report.model}` : unpacked);
  const aboutFile = [
    zipped && ["Unpack ", name(saved), " first, and keep its files together. "],
    "The fused kernels need the ",
    element("a", { href: "/runtime", download: "" }, "runtime library"),
    ", which the Python package includes. Without it, ONNX Runtime runs the original operators.",
  ];
  const aboutFolder = [
    ["Unpack ", name(saved), " into a folder named ", name(unpacked)],
    isForGenai
      ? ". It holds the runtime library, which onnxruntime-genai loads by itself."
      : ". It holds the runtime library. To a framework, give onnxweave.session_options().",
  ];
  const block = (language, code) => {
    const listing = element("pre", { tabindex: 0, role: "group", "aria-label": language }, code);
    const title = element("h3", {}, language);
    const bar = element(
      "div",
      { class: "toolbar" },
      title,
      copyButton(`Copy the ${language}`, listing),
    );
    return element("div", {}, bar, listing);
  };
  return element(
    "div",
    { class: "snippets" },
    element("p", {}, isFolder ? aboutFolder : aboutFile),
    block("Python", (isForGenai ? genaiPython : python)(model, report.inputs)),
    block("C++", (isForGenai ? genaiCpp : cpp)(model, isFolder ? unpacked : ".")),
  );
}

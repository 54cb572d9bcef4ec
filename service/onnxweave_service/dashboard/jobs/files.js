// The form's files: those chosen, and the lists that show what becomes of each.

import { Mistake } from "../api.js";
import { element, fill } from "../dom.js";
import { bytes, counted, number, sum } from "../format.js";
import { button, name, quiet, tick } from "../widgets.js";
import { isSamples, isStored, withAdded } from "./choice.js";
import { createPicker } from "./picking.js";
import { survey } from "./survey.js";

const ROLES = { model: "model", data: "external data", inputs: "sample inputs" };
const MOST_ROWS = 200;
const MOST_NAMED = 3;

const INVITATIONS = {
  first: [
    "Drop a model or its folder here",
    "An .onnx file with its external data, a folder, or a zip. An .npz gives sample inputs.",
  ],
  more: ["", "Add an .npz of sample inputs, or change the model."],
  stored: ["", "These need no upload. An .npz gives new sample inputs."],
};

export const totalSize = (entries) => sum(entries.map(({ size }) => size));

// `onSurvey(found)` is told what each choice amounts to, and `onMistake` why one was refused.
export function createFiles({ onSurvey, onMistake }) {
  let [entries, ticks, job, latest] = [[], new Map(), null, null];
  const picker = createPicker((picked) => picked.then(add).catch(refuse));
  const list = element("ul", { class: "files", "aria-label": "Chosen files" });
  const graphs = element("ul", { class: "files" });
  const choice = element("fieldset", {}, element("legend", {}, "Graphs to optimise"), graphs);
  const others = element("ul", { class: "files", "aria-label": "Other files" });
  const left = element("summary", {});
  const rest = element("details", { class: "quiet left-out" }, left, others);
  const note = element("p", { class: "quiet", role: "status" });
  const node = element(
    "div",
    { "data-field": "model data inputs" },
    picker.node,
    list,
    choice,
    rest,
    note,
  );

  function refuse(error) {
    if (!(error instanceof Mistake)) throw error;
    onMistake(error);
  }

  function add(added) {
    const next = withAdded(entries, added);
    if (!added.every(isSamples)) ticks = new Map();
    return set(next);
  }

  // The list is drawn from the latest survey alone, and so is what is sent.
  function set(chosen) {
    entries = chosen;
    note.textContent = entries.length ? "Reading the model…" : "";
    const mine = survey(entries, ticks, job).then((found) => {
      if (mine !== latest) return latest;
      draw(found);
      onSurvey(found);
      return { ...found, entries };
    });
    return (latest = mine);
  }

  function draw({ parts, graphs: offered, folder, missing }) {
    const stage = entries.some(isStored) ? "stored" : entries.length ? "more" : "first";
    picker.invite(...INVITATIONS[stage]);
    fill(list, rows(parts, folder));
    choice.hidden = !offered.length;
    fill(graphs, tickRows("graph", offered));
    rest.hidden = !folder;
    fill(left, folder && leftOut(folder));
    fill(others, folder && [tickRows("other", folder.others), hiddenRow(folder)]);
    fill(
      note,
      missing.length > 0 &&
        element("span", { class: "warn" }, "The model also needs ", some(missing), "."),
    );
  }

  // A folder, and a stored model, stay or go as a whole.
  function rows(parts, folder) {
    const own = parts.filter(({ field }) => field !== "inputs");
    const single = (part) =>
      row(
        part.name,
        `${ROLES[part.field]}, ${bytes(part.size)}`,
        (entry) => entry.name === part.name,
      );
    const whole = (title, kind) =>
      row(
        title,
        `${kind}, ${counted(own.length, "file")}, ${bytes(totalSize(own))}`,
        (entry) => !isSamples(entry),
      );
    const samples = parts.filter(({ field }) => field === "inputs").map(single);
    if (folder) return [whole(folder.name || "Dropped files", "folder"), samples];
    if (entries.some((entry) => isStored(entry) && !isSamples(entry))) {
      return [whole(job.name, "stored"), samples];
    }
    return [own.map(single), samples];
  }

  function row(title, about, isMeant) {
    const remove = () => {
      set(entries.filter((entry) => !isMeant(entry)));
      picker.focus();
    };
    return element(
      "li",
      {},
      element("span", {}, name(title), " ", quiet(about)),
      button("×", remove, { class: "small", "aria-label": `Remove ${title}` }),
    );
  }

  function tickRows(kind, files) {
    const ordered =
      kind === "graph" ? files : files.toSorted((one, other) => other.size - one.size);
    const tickRow = (file, index) => {
      const onchange = ({ target }) => {
        ticks.set(file.name, target.checked);
        set(entries);
      };
      const attributes = { id: `${kind}-${index}`, checked: file.isTicked, onchange };
      return element("li", {}, tick(name(file.name), attributes), quiet(bytes(file.size)));
    };
    const unlisted = files.length - MOST_ROWS;
    return [
      ordered.slice(0, MOST_ROWS).map(tickRow),
      unlisted > 0 && element("li", {}, quiet(`and ${number(unlisted)} more`)),
    ];
  }

  set([]);
  return {
    node,
    add,
    surveyed: () => latest,
    isEmpty: () => !entries.length,
    // What was chosen since `sent` stays.
    forget: (sent) => set(entries.filter((entry) => !sent.includes(entry))),
    useStored(stored) {
      job = stored;
      return set(job.can_rerun ? job.files : []);
    },
  };
}

const hiddenRow = ({ hidden }) =>
  hidden.length > 0 &&
  element("li", {}, element("span", {}, "Hidden, and never sent: ", some(hidden)));

function leftOut({ others, hidden }) {
  const heavy = others
    .filter(({ isTicked }) => !isTicked)
    .sort((one, other) => other.size - one.size);
  const names = [...heavy.map((file) => file.name), ...hidden];
  if (!names.length) return `${counted(others.length, "other file")}, none left out`;
  return ["Left out: ", some(names), heavy.length > 0 && ` (${bytes(totalSize(heavy))})`];
}

const some = (names) => [
  names.slice(0, MOST_NAMED).map((each, index) => [index > 0 && ", ", name(each)]),
  names.length > MOST_NAMED && ` and ${number(names.length - MOST_NAMED)} more`,
];

// Which of the chosen entries stay when more are added.
//
// One that the service has stored already has a `field`, and no `file`.

import { Mistake } from "../api.js";
import { isGraph } from "../reading/layout.js";

export const isStored = (entry) => "field" in entry;
const isLoose = (entry) => !isStored(entry) && !entry.name.includes("/");

export const isSamples = (entry) =>
  entry.field === "inputs" || (isLoose(entry) && /\.npz$/i.test(entry.name));
export const isLooseModel = (entry) => isLoose(entry) && /\.(onnx|zip)$/i.test(entry.name);

// The hidden file or folder in its path, such as .git, or what macOS keeps a folder's icon in.
export const hiddenPart = ({ name }) => name.match(/(?:^|\/)(\.[^/]*|Icon\r$)/)?.[1];

// What was chosen may itself be hidden.
const belowTop = ({ name }) => ({ name: name.slice(name.indexOf("/") + 1) });

const hasModel = (entries) =>
  entries.some((entry) => isLooseModel(entry) || (isGraph(entry) && !hiddenPart(belowTop(entry))));

// A folder beside a loose model only holds that model's data.
export const isFolder = (entries) => hasModel(entries) && !entries.some(isLooseModel);

// A model takes the place of the one before. Loose files stay for it, as they may be its own.
export function withAdded(entries, added) {
  check(entries, added);
  const names = new Set(added.map(({ name }) => name));
  const [bringsModel, bringsSamples] = [hasModel(added), added.some(isSamples)];
  const isWhole = isFolder(entries) || isFolder(added);
  const goesWithModel = (old) => !isLoose(old) || isLooseModel(old) || (isWhole && !isSamples(old));
  const isReplaced = (old) =>
    names.has(old.name) || (bringsModel && goesWithModel(old)) || (bringsSamples && isSamples(old));
  return [...entries.filter((old) => !isReplaced(old)), ...added];
}

function check(entries, added) {
  const refuse = (message) => {
    throw new Mistake(message, "model");
  };
  const [first, second] = added.filter(isLooseModel);
  if (second) refuse(`Send one model at a time: ${first.name} or ${second.name}.`);
  if (added.filter(isSamples).length > 1) refuse("Send one .npz, with an array for each input.");
  if (!added.length) refuse("That folder is empty.");
  if (hasModel(added) || added.every(isSamples)) return;
  if (entries.some(isStored)) refuse("Only an .npz can join stored files. Choose the model too.");
  const nested = added.find((entry) => !isLoose(entry));
  if (nested && !entries.some(isLooseModel)) {
    refuse(`The folder ${nested.name.split("/")[0]} has no .onnx file.`);
  }
  if (isFolder(entries)) refuse("Put that in the model's folder, and choose the folder again.");
}

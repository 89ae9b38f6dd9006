// The served models, and the parts of the page that say what the chosen one takes.

import { call } from "./api.js";
import { $, changed, onChange } from "./dom.js";
import { count, listed } from "./format.js";

const PLURALS = { image: ["images", "documents"], audio: "audio", video: "video" };

let models = [];

export const servedModels = () => models;

/**
 * The chosen model's entry in /v1/models, or undefined while there is no list.
 * For one that `hasTasks`, `transcribes` says which of the two is chosen.
 */
export function chosenModel() {
  const model = models.find(({ id }) => id === $("model").value);
  if (!model?.transcribes || !model.generates) return model;
  return { ...model, hasTasks: true, transcribes: $("settings").elements.task.value === "transcribe" };
}

const lastPart = (id) => id.split("/").findLast(Boolean);

/** A model's name without its owner or folder, unless another's would be the same. */
export function shortName(id) {
  return models.some((other) => other.id !== id && lastPart(other.id) === lastPart(id)) ? id : lastPart(id);
}

/** Fetches the list. A chosen model that is not in it now stays chosen, so that no other answers in its place. */
export async function loadModels() {
  const served = (await (await call("v1/models")).json()).data;
  if (JSON.stringify(served) === JSON.stringify(models)) return;
  const chosen = $("model").value || (served.find((model) => model.generates) ?? served[0]).id;
  models = served;
  const options = models.map(({ id }) => new Option(shortName(id), id));
  if (!models.some(({ id }) => id === chosen)) options.push(new Option(`${shortName(chosen)} (not served)`, chosen));
  $("model").replaceChildren(...options);
  $("model").value = chosen;
  changed("settings");
}

/** What the page says about a model: under its name, in the empty conversation and in the empty message. */
function wordsFor(model) {
  if (!model) return { takes: "", invitation: "", placeholder: "Ask something" };
  const name = shortName(model.id);
  if (model.transcribes) {
    return {
      takes: "Transcribes one recording at a time.",
      invitation: `Drop or paste a recording here, or use the microphone, and ${name} writes down what is said.`,
      placeholder: "Optional: spellings to expect",
    };
  }
  const media = model.modalities.flatMap((kind) => PLURALS[kind] ?? kind);
  const takes = `Takes ${listed(["text", ...media])}. Context of ${count(model.max_model_len)}\u00a0tokens.`;
  if (!media.length)
    return { takes, invitation: `Ask ${name} something. It takes only text.`, placeholder: "Ask something" };
  return {
    takes,
    invitation: `Ask ${name} something. Drop or paste ${listed(media, "disjunction")} anywhere on this page.`,
    placeholder: "Ask something, or drop a file",
  };
}

function showModel() {
  const model = chosenModel();
  const words = wordsFor(model);
  $("takes").textContent = words.takes;
  $("invitation").textContent = words.invitation;
  $("prompt").placeholder = words.placeholder;
  $("record").hidden = !model?.transcribes;
  if (!model) return;
  $("task").hidden = !model.hasTasks;
  $("attach").hidden = !model.modalities.length;
  $("detail").disabled = model.modalities.every((kind) => kind === "audio");
  $("budget").disabled = model.transcribes || !model.modalities.length;
  $("max-tokens").disabled = model.transcribes;
}

onChange(["settings"], showModel);
showModel();

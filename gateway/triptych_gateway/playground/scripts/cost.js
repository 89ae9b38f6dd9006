// What the draft's attachments will cost, or why they will be refused, shown before they are sent.

import { countMedia } from "./chat.js";
import { history } from "./conversation.js";
import { $, el, onChange } from "./dom.js";
import { annotate, draft } from "./draft.js";
import { explanation, remedy } from "./errors.js";
import { count, counted, dotted, mediaFacts } from "./format.js";
import { chosenModel } from "./models.js";
import { detail, numberSetting } from "./settings.js";

const PAUSE_MS = 300;
// A count uploads every file. Text matters only where it crowds media out of the context, so a few words are not worth one.
const TEXT_STEP_CHARS = 500;
const PASSING_CODES = [undefined, "unavailable", "queue_full", "internal_error"];

let countedInputs;
let counting = new AbortController();

/** Everything that the cost depends on, as a string that changes when any of it does. */
function inputs() {
  const { text, attachments } = draft();
  const files = (turn) => turn.attachments.map(({ id, isLeftOut, pages }) => [id, isLeftOut, pages]);
  const budget = [$("budget").value, $("budget").validity.valid];
  const textSteps = Math.floor(text.length / TEXT_STEP_CHARS);
  return JSON.stringify([chosenModel(), detail(), budget, history().map(files), files({ attachments }), textSteps]);
}

function showTotal({ text = "", remedies = [], isRefused = false }) {
  $("cost").classList.toggle("refused", isRefused);
  $("cost").replaceChildren(...(text ? [el("span", {}, text), ...remedies] : []));
}

function totalText(reports, attachments, numRefused) {
  const sum = (files) => files.reduce((tokens, file) => tokens + reports.get(file).tokens, 0);
  const own = sum(attachments);
  const all = sum([...reports.keys()]);
  const budget = numberSetting("max_mm_tokens");
  return dotted(
    `${numRefused ? "The other attachments" : "Attachments"} will cost ${counted(own, "token")}`,
    all > own && `${count(all)} with earlier ones`,
    budget && `budget ${count(budget)}`,
  );
}

function showFailure(error) {
  const { text, remedies } = explanation(error);
  const mayPass = !error.attachment && PASSING_CODES.includes(error.code);
  if (mayPass) showTotal({ text: `The cost is not known. ${text}`, remedies: [remedy("Count again", recount)] });
  else showTotal({ text, remedies, isRefused: true });
}

/** Counts the draft. The server names one bad file at a time, so each is set aside and the rest are counted again. */
async function countDraft(model, signal) {
  const { text, attachments } = draft();
  let rest = attachments;
  while (rest.length) {
    try {
      const reports = await countMedia(model, [...history(), { text: text.trim(), attachments: rest }], signal);
      signal.throwIfAborted();
      for (const file of rest) annotate(file, { text: mediaFacts(reports.get(file)) });
      return showTotal({ text: totalText(reports, rest, attachments.length - rest.length) });
    } catch (error) {
      if (signal.aborted) return;
      if (!rest.includes(error.attachment)) return showFailure(error);
      annotate(error.attachment, { text: error.message, remedies: explanation(error).remedies, isRefused: true });
      rest = rest.filter((file) => file !== error.attachment);
    }
  }
  showTotal({
    text: attachments.length > 1 ? "The model will refuse these files." : "The model will refuse this file.",
    isRefused: true,
  });
}

/** Forgets the last count, whose reply may still be on its way, and starts another after a pause. */
function recount() {
  counting.abort();
  counting = new AbortController();
  const { signal } = counting;
  const { attachments } = draft();
  const model = chosenModel();
  for (const file of attachments) annotate(file, {});
  if (!attachments.length || !model || model.transcribes) return showTotal({}); // /tokenize counts no transcription.
  if (!$("budget").validity.valid)
    return showTotal({ text: "The media budget must be a whole number, 1 or more.", isRefused: true });
  showTotal({ text: "Counting tokens…" });
  setTimeout(() => signal.aborted || countDraft(model, signal), PAUSE_MS);
}

onChange(["settings", "attachments", "text", "conversation"], () => {
  const before = countedInputs;
  countedInputs = inputs();
  if (countedInputs !== before) recount();
});

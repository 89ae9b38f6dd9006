// A question's course: sent from the draft, answered, stopped or refused, and perhaps tried again.

import { chat } from "./chat.js";
import { connect, connectOrAskForKey } from "./connection.js";
import { addTurn, history, removeTurn } from "./conversation.js";
import { Dictation } from "./dictation.js";
import { $, button, changed, isSecondClick, onChange } from "./dom.js";
import { draft, isDraftEmpty, setDraft } from "./draft.js";
import { explanation } from "./errors.js";
import { chosenModel, shortName } from "./models.js";
import { clearNotice, noticeCause, showNotice } from "./notice.js";
import { follow } from "./scrolling.js";
import { invalidSetting, revealSetting } from "./settings.js";
import { transcribe } from "./transcription.js";
import { Turn } from "./turn.js";

// The causes of this module's notices, besides an attachment.
const REQUEST = Symbol("the draft with the settings");
const FULL_DRAFT = Symbol("a draft in the way");

let running = null; // The AbortController of the question that is being asked.
let dictation = null; // If that question is being spoken.

export const isRunning = () => Boolean(running);

export const abort = () => running?.abort();

/** Stops the microphone if it is on, and then its last words are still awaited. Otherwise it aborts. */
export const stop = () => (dictation?.isListening ? dictation.stopListening() : abort());

/** Send stays where it is, so that the second of two clicks lands on it and not on Stop. */
function setRunning(controller) {
  if ([$("send"), $("stop")].includes(document.activeElement)) $("prompt").focus();
  running = controller;
  $("send").disabled = $("record").disabled = Boolean(controller);
  $("stop").hidden = !controller;
  for (const again of $("turns").querySelectorAll(".again")) again.disabled = Boolean(controller);
}

/** The model that can be asked now. If there is none, the page has said why. */
async function readyModel() {
  const invalid = invalidSetting();
  if (invalid) {
    revealSetting(invalid);
    return void invalid.reportValidity();
  }
  if (!chosenModel() && (await connectOrAskForKey())) return;
  const model = chosenModel();
  if (!model) return showNotice({ text: "The chosen model is not being served. Choose another.", cause: REQUEST });
  return model;
}

/** Runs `task` with the model and the signal that aborts it, unless something is being asked already. */
async function withModel(task) {
  if (running) return;
  setRunning(new AbortController());
  try {
    const model = await readyModel();
    if (model && !running.signal.aborted) await task(model, running.signal);
  } finally {
    setRunning(null);
  }
}

const newTurn = (model, text, attachments) =>
  new Turn({ text: text.trim(), attachments, modelName: shortName(model.id), transcribes: model.transcribes });

/** Asks what `question()` gives. `take` removes it from where it was. */
function ask(question, take) {
  withModel(async (model, signal) => {
    const { text, attachments } = question();
    if (model.transcribes && attachments.length !== 1) {
      return showNotice({ text: "This model transcribes: attach exactly one recording.", cause: REQUEST });
    }
    take();
    const turn = newTurn(model, text, attachments);
    await answer(turn, model.transcribes ? transcribe(model, turn, signal) : chat(model, [...history(), turn], signal));
  });
}

/** Transcribes the microphone, with the draft's text as the spellings to expect. */
async function dictate(model, signal) {
  const turn = newTurn(model, draft().text, []);
  for (const player of document.querySelectorAll("audio, video")) player.pause(); // Or it would be heard.
  try {
    dictation = await Dictation.start(model, turn.text, signal);
  } catch (error) {
    if (signal.aborted) return;
    showNotice({ ...explanation(error), cause: REQUEST });
    return reconnectAfter(error);
  }
  const showListening = (isListening) => {
    Object.assign($("record"), { ariaPressed: String(isListening), disabled: !isListening && isRunning() });
    turn.showActivity(isListening ? "Listening…" : "Transcribing the last words…");
  };
  if (draft().text.trim() === turn.text) setDraft({ ...draft(), text: "" });
  showListening(true);
  await answer(
    turn,
    dictation.transcribe(turn, () => showListening(false)),
  );
  dictation = null;
}

async function answer(turn, stream) {
  const { signal } = running;
  clearNotice();
  turn.start();
  addTurn(turn);
  follow();
  $("announcer").textContent = "Waiting for the answer.";
  let ending = "done";
  let failure;
  try {
    for await (const event of stream) {
      turn.update(event);
      if (event.isCut) ending = "cut";
    }
  } catch (error) {
    ending = signal.aborted ? "stopped" : "failed";
    failure = signal.aborted ? undefined : error;
  }
  endTurn(turn, ending, failure && explanation(failure).text);
  $("announcer").textContent = failure ? "" : `${turn.answer} ${turn.remark}`;
  if (failure) recover(turn, failure);
}

/** Ends a turn. One that has no whole answer can be asked again or edited. */
export function endTurn(turn, ending, errorText) {
  const again = () => {
    $("prompt").focus();
    ask(
      () => turn,
      () => removeTurn(turn),
    );
  };
  const actions = [button("Try again", again, { className: "again" }), button("Edit", () => edit(turn))];
  turn.end(ending, errorText, ending === "stopped" || ending === "failed" ? actions : []);
  changed("conversation");
}

/** Moves a turn's question back to the draft, but never into one that has been begun. */
function edit(turn) {
  if (isDraftEmpty()) {
    removeTurn(turn);
    setDraft(turn);
  } else {
    showNotice({ text: "Send or delete the message below, to edit an earlier one.", cause: FULL_DRAFT });
  }
  $("prompt").focus();
}

/** After a failure: gives back a question that the server never took, and checks what the server now offers. */
function recover(turn, error) {
  if (!turn.answer && !turn.cost.tokens && isDraftEmpty()) {
    removeTurn(turn);
    setDraft(turn);
    showNotice({ ...explanation(error), cause: error.attachment ?? REQUEST });
  }
  reconnectAfter(error);
}

function reconnectAfter(error) {
  if (error.code === "invalid_api_key") connectOrAskForKey();
  if (error.code === "model_not_found") connect();
}

/** The file that the notice is about, if it is about one. */
const blamedFile = () => (typeof noticeCause() === "object" ? noticeCause() : undefined);

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!isDraftEmpty()) ask(draft, () => setDraft({ text: "", attachments: [] }));
};
$("stop").onclick = (click) => isSecondClick(click) || stop();
$("record").onclick = (click) => {
  if (isSecondClick(click)) return;
  $("prompt").focus(); // The button is about to be disabled.
  if (dictation) stop();
  else withModel(dictate);
};

onChange(["settings", "conversation"], () => clearNotice(blamedFile() ?? REQUEST));
onChange(["attachments"], () => draft().attachments.includes(blamedFile()) || clearNotice(blamedFile() ?? REQUEST));
onChange(["text", "attachments"], () => clearNotice(FULL_DRAFT));

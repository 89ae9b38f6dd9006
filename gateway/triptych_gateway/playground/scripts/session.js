// Carries the conversation, the draft and the settings over a reload, or over leaving and coming back.
//
// They are kept in sessionStorage, which ends with the tab. It holds about 5 MB, so large files do not fit. The browser
// asks before the page is left whenever something would be lost.

import { endTurn, isRunning } from "./asking.js";
import { Attachment } from "./attachment.js";
import { addTurn, allTurns } from "./conversation.js";
import { onChange } from "./dom.js";
import { draft, isDraftEmpty, setDraft } from "./draft.js";
import { listed } from "./format.js";
import { showNotice } from "./notice.js";
import { restoreSettings, savedSettings } from "./settings.js";
import { Turn } from "./turn.js";

const STORAGE_KEY = `triptych-playground-1:${new URL("..", import.meta.url).pathname}`;
const ROOM_FOR_FILES_BYTES = 3 << 20; // They grow by a third as base64.
const CAUSE = Symbol("files that were not kept");

const filesInUse = () => [draft(), ...allTurns()].flatMap((each) => each.attachments).filter((file) => !file.isLeftOut);

/** As many files as fit, from the smallest up. */
function filesToKeep() {
  let roomBytes = ROOM_FOR_FILES_BYTES;
  return filesInUse()
    .sort((a, b) => a.file.size - b.file.size)
    .filter(({ file }) => (roomBytes -= file.size) >= 0);
}

/** The page's state as JSON, with the contents of the `kept` files. */
function snapshot(kept) {
  const file = (attachment) => {
    const { name, kind, pages, isLeftOut, dataUrl } = attachment;
    return {
      name,
      kind,
      pages,
      isLeftOut,
      type: attachment.file.type,
      dataUrl: kept.includes(attachment) ? dataUrl : undefined,
    };
  };
  const question = ({ text, attachments }) => ({ text, attachments: attachments.map(file) });
  const turn = (each) => {
    const { modelName, transcribes, reasoning, answer, spans, cost, ending = "stopped", error } = each;
    return { ...question(each), modelName, transcribes, reasoning, answer, spans, cost, ending, error };
  };
  return JSON.stringify({ settings: savedSettings(), draft: question(draft()), turns: allTurns().map(turn) });
}

/** Saves what fits, and says whether that is everything. */
function save() {
  for (const kept of [filesToKeep().filter((file) => file.dataUrl), []]) {
    try {
      sessionStorage.setItem(STORAGE_KEY, snapshot(kept));
      return kept.length === filesInUse().length;
    } catch {
      // The storage is full, or the browser's settings forbid it.
    }
  }
  return isDraftEmpty() && !allTurns().length;
}

function load() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    return null; // The browser's settings forbid storage.
  }
}

function restoredFile({ name, kind, pages = "", type, dataUrl }) {
  const base64 = dataUrl?.slice(dataUrl.lastIndexOf(",") + 1) ?? "";
  const bytes = Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
  return Object.assign(new Attachment(new File([bytes], name, { type }), kind), { pages, isLeftOut: !dataUrl });
}

/** Brings back what was saved, and names the files that were not. */
export function restoreSession() {
  const saved = load();
  if (!saved) return;
  restoreSettings(saved.settings);
  for (const fields of saved.turns) {
    const turn = new Turn({ ...fields, attachments: fields.attachments.map(restoredFile) });
    addTurn(turn);
    endTurn(turn, fields.ending, fields.error);
  }
  const { text, attachments } = saved.draft;
  if (isDraftEmpty()) setDraft({ text, attachments: attachments.filter((file) => file.dataUrl).map(restoredFile) });
  const files = [...saved.turns, saved.draft].flatMap((each) => each.attachments);
  const lost = files.filter((file) => !file.dataUrl && !file.isLeftOut).map((file) => file.name);
  if (lost.length)
    showNotice({
      text: `There was no room to keep ${listed(lost)}. Attach again what the model should see.`,
      cause: CAUSE,
    });
}

// Files are read ahead, since a page that is being left cannot wait for them.
onChange(["attachments", "conversation"], async () => {
  await Promise.allSettled(filesToKeep().map((file) => file.read()));
  save();
});
window.onbeforeunload = (event) => {
  if (!save() || isRunning()) event.preventDefault();
};
// Phones discard a page in the background with no other event.
document.onvisibilitychange = () => document.hidden && save();
window.onpagehide = () => void save();

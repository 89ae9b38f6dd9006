// The message that is being written: its text, its attachments, and the ways in which files arrive.

import { Attachment } from "./attachment.js";
import { $, button, changed, el, isComposing, isSecondClick } from "./dom.js";
import { clearNotice } from "./notice.js";

const cards = new Map(); // From each attachment, in order, to its element.

/** The draft as `{text, attachments}`. */
export const draft = () => ({ text: $("prompt").value, attachments: [...cards.keys()] });

export const isDraftEmpty = () => !$("prompt").value.trim() && !cards.size;

/** Replaces the draft. The attachments that it had now belong to the caller. */
export function setDraft({ text, attachments }) {
  $("prompt").value = text;
  cards.clear();
  $("attachments").replaceChildren();
  add(attachments);
}

/** Writes a note beside an attachment, followed by any buttons. */
export function annotate(attachment, { text = "", remedies = [], isRefused = false }) {
  const card = cards.get(attachment);
  card.classList.toggle("refused", isRefused);
  card.querySelector(".note").replaceChildren(el("span", {}, text), ...remedies);
  if (card.dataset.kind !== String(attachment.kind)) showPreview(card, attachment);
  if (isRefused) card.scrollIntoView({ block: "nearest" });
}

function showPreview(card, attachment) {
  card.dataset.kind = attachment.kind;
  card.querySelector(".preview").replaceChildren(attachment.preview());
  card.querySelector(".pages").hidden = attachment.kind !== "document";
}

function pagesField(attachment) {
  const { name, pages } = attachment;
  const input = el("input", { value: pages, placeholder: "all, or 1-3,7", ariaLabel: `Pages of ${name}` });
  input.oninput = () => {
    attachment.pages = input.value.trim();
    clearNotice(attachment);
    changed("attachments");
  };
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || isComposing(event)) return;
    event.preventDefault(); // It would send the message before its question is written.
    $("prompt").focus();
  };
  return el("label", { className: "pages" }, "Pages", input);
}

function add(attachments) {
  for (const attachment of attachments) {
    const card = el(
      "li",
      {},
      el("div", { className: "preview" }),
      el("b", { title: attachment.name }, attachment.name),
      pagesField(attachment),
      el("div", { className: "note" }),
      button("×", (click) => isSecondClick(click) || remove(attachment), { className: "remove", ariaLabel: `Remove ${attachment.name}` }),
    );
    showPreview(card, attachment);
    cards.set(attachment, card);
    $("attachments").append(card);
  }
  changed("attachments");
}

function remove(attachment) {
  cards.get(attachment).remove();
  cards.delete(attachment);
  attachment.release();
  changed("attachments");
  $("prompt").focus();
}

function attach(files) {
  add([...files].map((file) => new Attachment(file)));
  $("attachments").lastChild?.scrollIntoView({ block: "nearest" });
  $("prompt").focus();
}

$("prompt").oninput = () => changed("text");
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  if (!event.repeat) $("composer").requestSubmit();
};
$("actions").onmousedown = (event) => {
  if (isSecondClick(event)) event.preventDefault(); // It would take the cursor out of the message.
};
$("attach").onclick = () => $("picker").click();
$("picker").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length) return;
  // Office programs copy text together with a picture of it.
  if (types.includes("text/plain") && types.includes("text/rtf")) return;
  event.preventDefault();
  attach(files);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") attach(event.dataTransfer.files);
  });
}

// A file that the user has attached.

import { el } from "./dom.js";

const KINDS = ["image", "video", "audio"];
const DOCUMENT_TYPES = { "application/pdf": "PDF", "image/tiff": "TIFF" };
const OFFERED_AS = { image: ["image"], audio: ["audio"], video: ["video", "audio"], document: ["document"] };
const MAX_INLINE_BYTES = 256 << 20; // As base64, much more would not fit in one of the browser's strings.

const guessedKind = ({ type }) =>
  type in DOCUMENT_TYPES ? "document" : KINDS.find((kind) => type.startsWith(`${kind}/`));

/** Whether a model with these `modalities` takes a kind of file. It sees a document's pages as images. */
export const takesKind = (modalities, kind) => modalities.includes(kind === "document" ? "image" : kind);

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    if (file.size > MAX_INLINE_BYTES) throw new Error(`This page sends files of up to ${MAX_INLINE_BYTES >> 20} MiB.`);
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () =>
      reject(new Error("It cannot be read. It may be a folder, or may have been moved or changed."));
    reader.readAsDataURL(file);
  });
}

export class Attachment {
  static #made = 0;
  #reading;

  id = Attachment.#made++;
  /** The file's data URL, once it has been read. */
  dataUrl;
  /** Whether it is only shown, and no longer sent. */
  isLeftOut = false;
  /** The pages of a document that are sent, such as "1-3,7". Empty means all. */
  pages = "";

  /**
   * `kind` is "image", "video", "audio" or "document": the browser's guess, if it has one, until the server has taken
   * the file.
   */
  constructor(file, kind = guessedKind(file)) {
    this.file = file;
    this.name = file.name;
    this.kind = kind;
    this.objectUrl = URL.createObjectURL(file);
  }

  /** Resolves to the file's data URL. The file is read once. */
  async read() {
    this.#reading ??= readAsDataUrl(this.file);
    this.dataUrl = await this.#reading;
    return this.dataUrl;
  }

  /** The kinds to offer the file as, in turn, to a model that takes `modalities`. The server judges by content. */
  kindsToTry(modalities) {
    const possible = OFFERED_AS[this.kind] ?? [...KINDS, "document"];
    const taken = possible.filter((kind) => takesKind(modalities, kind));
    return taken.length ? taken : possible.slice(0, 1);
  }

  /** A new element that shows or plays the file. */
  preview() {
    if (this.kind === "document")
      return el("small", { className: "no-preview" }, DOCUMENT_TYPES[this.file.type] ?? "Document");
    const view =
      (this.kind ?? "image") === "image"
        ? el("img", { src: this.objectUrl, alt: this.name })
        : el(this.kind, { src: this.objectUrl, controls: true, preload: "metadata", ariaLabel: this.name });
    // The server reads more formats than browsers do.
    view.onerror = () => view.replaceWith(el("small", { className: "no-preview" }, "No preview"));
    return view;
  }

  release() {
    URL.revokeObjectURL(this.objectUrl);
  }
}

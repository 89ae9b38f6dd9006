// A transcript whose parts play the recording from where they are said.

import { el } from "./dom.js";

const STEPS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };
const EARLY_S = 0.001; // A player may stop just short of where it was sent.

/**
 * Makes buttons of the `spans` in the text of `view`. Each span is `{text, start, end}`, in seconds and in order.
 * The recording's player is whichever one `files` holds at the time. The buttons are one stop of the Tab key.
 */
export function linkToRecording(view, spans, files) {
  const buttons = spans.map(({ text }) => el("span", { className: "spoken", role: "button", tabIndex: -1 }, text));
  let tabStop = Object.assign(buttons[0], { tabIndex: 0 });
  let current;
  let frame;

  function highlight(player) {
    const { currentTime, paused } = player;
    const index = spans.findLastIndex(({ start }) => start <= currentTime + EARLY_S);
    const spoken = currentTime > spans[index]?.end ? undefined : buttons[index];
    if (spoken !== current) {
      current?.removeAttribute("aria-current");
      spoken?.setAttribute("aria-current", "true");
      current = spoken;
    }
    cancelAnimationFrame(frame);
    if (!paused) frame = requestAnimationFrame(() => highlight(player)); // `timeupdate` is too rare for short words.
  }

  /** The one that is being played pauses instead, since the player may be scrolled far away. */
  function play(button) {
    const player = files.querySelector("audio, video");
    if (!player) return; // The browser cannot play this file.
    if (button === current && !player.paused) return player.pause();
    player.currentTime = spans[buttons.indexOf(button)].start;
    player.play().catch(() => {}); // It rejects if it is paused before it starts.
    highlight(player);
  }

  view.replaceChildren(inText(view.textContent, buttons));
  for (const type of ["playing", "seeked"]) {
    files.addEventListener(type, ({ target }) => highlight(target), { capture: true });
  }
  view.onclick = ({ target }) => target !== view && getSelection().isCollapsed && play(target);
  view.addEventListener("focusin", ({ target }) => {
    tabStop.tabIndex = -1;
    tabStop = Object.assign(target, { tabIndex: 0 });
  });
  view.onkeydown = (event) => {
    const { key, target, altKey, ctrlKey, metaKey } = event;
    if (altKey || ctrlKey || metaKey) return;
    if (key === "Enter" || key === " ") {
      play(target);
    } else if (key in STEPS) {
      const isMirrored = key.startsWith("Arrow") && getComputedStyle(view).direction === "rtl";
      const index = buttons.indexOf(target) + (isMirrored ? -STEPS[key] : STEPS[key]);
      buttons[Math.max(0, Math.min(index, buttons.length - 1))].focus();
    } else {
      return;
    }
    event.preventDefault();
  };
}

/** The text, with each of the elements in place of its own part of it. */
function inText(text, elements) {
  const fragment = new DocumentFragment();
  let offset = 0;
  for (const element of elements) {
    const start = text.indexOf(element.textContent, offset);
    fragment.append(text.slice(offset, start), element);
    offset = start + element.textContent.length;
  }
  fragment.append(text.slice(offset));
  return fragment;
}

// What to tell the user about a failed request, and what to offer.

import { apiKey } from "./api.js";
import { takesKind } from "./attachment.js";
import { $, button, changed } from "./dom.js";
import { chosenModel, servedModels, shortName } from "./models.js";
import { changeSetting } from "./settings.js";

/** A button that mends something. It goes away with its message, so it hands the focus on. */
export function remedy(label, mend) {
  return button(label, () => {
    mend();
    $("prompt").focus();
  });
}

/** A button that chooses a model which takes the file's kind, if the chosen one does not. */
function otherModel({ kind }) {
  const takes = (model) => model && takesKind(model.modalities, kind);
  const model = !takes(chosenModel()) && servedModels().find(takes);
  return model && remedy(`Use ${shortName(model.id)}`, () => changeSetting("model", model.id));
}

function leaveOut(attachment) {
  attachment.isLeftOut = true;
  changed("conversation");
}

/**
 * An error as `{text, remedies}`, where the remedies are buttons.
 * The error may have the `attachment` that the server refused, and `isEarlier` if that belongs to an earlier turn.
 */
export function explanation({ message, param, code, attachment, isEarlier }) {
  if (code === "invalid_api_key") {
    return {
      text: apiKey() ? "The server does not accept this API key." : "This server needs an API key.",
      remedies: [],
    };
  }
  if (param === "max_mm_tokens" && $("budget").value) {
    return { text: message, remedies: [remedy("Lift the budget", () => changeSetting("max_mm_tokens", ""))] };
  }
  if (!attachment) return { text: message, remedies: [] };
  const remedies = [otherModel(attachment), isEarlier && remedy("Leave it out", () => leaveOut(attachment))];
  const where = isEarlier ? ", earlier in the conversation" : "";
  return { text: `${attachment.name}${where}: ${message}`, remedies: remedies.filter(Boolean) };
}

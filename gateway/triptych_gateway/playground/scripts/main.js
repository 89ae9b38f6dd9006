// The playground's start, and the controls that act on the whole page.

import { abort, stop } from "./asking.js";
import { connectOrAskForKey } from "./connection.js";
import { clearConversation } from "./conversation.js";
import "./cost.js";
import { $, isComposing } from "./dom.js";
import { restoreSession } from "./session.js";

$("clear").onclick = () => $("confirm-clear").showModal();
$("really-clear").onclick = (event) => {
  event.preventDefault();
  $("confirm-clear").close();
  abort();
  clearConversation();
  $("prompt").focus();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !isComposing(event) && !$("confirm-clear").open) stop();
};

restoreSession();
connectOrAskForKey();

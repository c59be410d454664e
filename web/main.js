// Shows the screen that the address names: the start, or `#session=ID[&share=TOKEN]`.

import { json, request } from "./api.js";
import { find, write } from "./dom.js";
import { askForKey, dismiss, report, tell, wireNotices } from "./notices.js";
import { Picture } from "./picture.js";
import { CAN_PLAY } from "./player.js";
import { Start } from "./start.js";
import { Walk } from "./walk.js";

/** @import { Problem } from "./api.js" */

const CANNOT_PLAY = "This browser cannot stream H.264 video. Update it, or use Chrome or Edge.";

const start = new Start();
const picture = new Picture(route);
let leaving = new AbortController();

function route() {
  leaving.abort();
  leaving = new AbortController();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  dismiss();
  const address = new URLSearchParams(location.hash.slice(1));
  // A link that was cut or pasted badly still reaches the server, which says what is wrong.
  const [id, shareToken] = ["session", "share"].map(
    (name) => address.get(name)?.replace(/[^\w-]/g, "") ?? null,
  );
  find("#start", HTMLElement).hidden = Boolean(id);
  find("#walk", HTMLElement).hidden = !id;
  if (!id) showStart(leaving.signal).catch(report);
  else if (CAN_PLAY) new Walk({ id, shareToken }, picture, onRefused, leaving.signal);
  if (!CAN_PLAY) tell(CANNOT_PLAY, { error: true });
}

/** @param {AbortSignal} signal */
async function showStart(signal) {
  const { required, signed_in } = await json("GET", "/login");
  find("#sign-out", HTMLElement).hidden = !(required && signed_in);
  if (!required || signed_in) await start.show(signal);
  else if (!signal.aborted) askForKey();
}

/** @param {Problem} problem */
function onRefused(problem) {
  if (problem.status === 401) return askForKey();
  // The start screen might ask a spectator for a key, so the world's screen stays, with no world.
  leaving.abort();
  dismiss();
  write("#status", problem.message);
  find("#walk", HTMLElement).dataset.state = "refused";
}

wireNotices(route);
addEventListener("hashchange", route);
find("#sign-out", HTMLElement).addEventListener("click", () => {
  request("DELETE", "/login").then(() => location.reload(), report);
});
route();

// The list of earlier worlds.

import { json, request } from "./api.js";
import { find, stamp } from "./dom.js";
import { report } from "./notices.js";

/** @import { Session } from "./api.js" */

const PAGE = 12;
const WHEN = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/** @param {number} [keep] How many of the cards on show to keep, adding the next after them. */
export async function listWorlds(keep = 0) {
  /** @type {{sessions: Session[], total: number}} */
  const { sessions, total } = await json("GET", `/sessions?limit=${PAGE}&offset=${keep}`);
  const list = find("#worlds ul", HTMLElement);
  list.replaceChildren(...[...list.children].slice(0, keep), ...sessions.map(cardOf));
  find("#worlds", HTMLElement).hidden = total === 0;
  const more = find("#more-worlds", HTMLElement);
  more.hidden = list.children.length >= total;
  more.onclick = () => listWorlds(list.children.length).catch(report);
}

/** @param {Session} session */
function cardOf({ id, model, step, prompt, created, expires, thumbnail_url }) {
  const card = stamp("#world-card", {
    ".name": prompt || WHEN.format(new Date(created)),
    ".detail": `${model} · ${step} ${step === 1 ? "step" : "steps"}`,
    ".expiry": expires ? `Deleted after ${WHEN.format(new Date(expires))} unless opened` : "",
  });
  find("a", HTMLAnchorElement, card).href = `#session=${id}`;
  find("img", HTMLImageElement, card).src = thumbnail_url;
  find("button", HTMLElement, card).addEventListener("click", () => {
    if (!confirm("Delete this world and its video for good?")) return;
    request("DELETE", `/sessions/${id}`)
      .then(() => listWorlds())
      .catch(report);
  });
  return card;
}

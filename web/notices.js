// Messages for the person, and the sign-in that a server with keys asks for.

import { Problem, request } from "./api.js";
import { find, write } from "./dom.js";

const NEWS_MS = 5000;

const notice = find("#notice", HTMLElement);
const signIn = find("#sign-in", HTMLDialogElement);
let timer = 0;

/**
 * News goes away by itself; an error stays until it is dismissed.
 * @param {string} text
 * @param {"news" | "error"} [kind]
 */
export function tell(text, kind = "news") {
  clearTimeout(timer);
  write("#notice p", text);
  notice.className = kind;
  notice.hidden = false;
  if (kind === "news") timer = setTimeout(dismiss, NEWS_MS);
}

export function dismiss() {
  notice.hidden = true;
}

/** @param {unknown} error */
export function report(error) {
  if (!(error instanceof Problem)) {
    tell("Something went wrong in this page. Reload it: your worlds are kept.", "error");
    reportError(error);
  } else if (error.status === 401) askForKey();
  else tell(error.message, "error");
}

export function askForKey() {
  if (!signIn.open) signIn.showModal();
}

/** @param {() => void} onSignedIn */
export function wireNotices(onSignedIn) {
  find("button", HTMLElement, notice).addEventListener("click", dismiss);
  const form = find("form", HTMLFormElement, signIn);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    try {
      await request("POST", "/login", { key: find("#key", HTMLInputElement).value.trim() });
    } catch (error) {
      return write("#sign-in-error", /** @type {Problem} */ (error).message);
    }
    form.reset();
    write("#sign-in-error", "");
    signIn.close();
    onSignedIn();
  });
}

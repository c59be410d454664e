// Messages for the person, and the sign-in that a server with keys asks for.

import { Problem, request } from "./api.js";
import { find, write } from "./dom.js";

const NEWS_MS = 5000;

const notice = find("#notice", HTMLElement);
const offerButton = find("#offer", HTMLElement);
const signIn = find("#sign-in", HTMLDialogElement);
let timer = 0;

/**
 * Plain news goes away by itself; an error or an offer stays until it is dismissed.
 * @param {string} text
 * @param {{error?: boolean, offer?: {label: string, accept: () => Promise<unknown>}}} [options]
 */
export function tell(text, { error = false, offer } = {}) {
  clearTimeout(timer);
  write("#notice p", text);
  notice.classList.toggle("error", error);
  Object.assign(offerButton, { hidden: !offer, textContent: offer?.label ?? "" });
  offerButton.onclick = () => offer?.accept().then(dismiss, report);
  notice.hidden = false;
  if (!error && !offer) timer = setTimeout(dismiss, NEWS_MS);
}

export function dismiss() {
  notice.hidden = true;
}

/** @param {unknown} error */
export function report(error) {
  if (!(error instanceof Problem)) {
    tell("Something went wrong in this page. Reload it: your worlds are kept.", { error: true });
    reportError(error);
  } else if (error.status === 401) askForKey();
  else tell(error.message, { error: true });
}

export function askForKey() {
  if (!signIn.open) signIn.showModal();
}

/** @param {() => void} onSignedIn */
export function wireNotices(onSignedIn) {
  find("#dismiss", HTMLElement).addEventListener("click", dismiss);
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

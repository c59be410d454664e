// The buttons and the prompt around an open world.

import { blob, json, request } from "./api.js";
import { belongsElsewhere, find, write } from "./dom.js";
import { dismiss, report, tell } from "./notices.js";

/** @import { Model, Session } from "./api.js" */
/** @import { Head } from "./stream.js" */

export class Toolbar {
  #id;
  #path;
  #prompt = find("#walk-prompt", HTMLInputElement);
  /** @type {Head | undefined} */
  #head;

  /**
   * @param {string} id
   * @param {() => boolean} toggleInspector Says whether it is now open.
   * @param {AbortSignal} signal
   */
  constructor(id, toggleInspector, signal) {
    this.#id = id;
    this.#path = `/sessions/${id}`;
    this.#prompt.value = "";
    write("#world-model", "");
    write("#world-step", "");

    /** @type {Record<string, (button: HTMLButtonElement) => unknown>} */
    const actions = {
      undo: () => request("POST", `${this.#path}/undo`),
      restart: () => this.#restart(),
      fork: () => this.#fork(),
      download: (button) => this.#download(button.value),
      share: () => this.#share(),
      copy: copyLink,
      revoke: () => this.#revoke(),
      inspect: (button) => (button.ariaPressed = String(toggleInspector())),
      map: (button) => (button.ariaPressed = String(!toggleHidden("#minimap"))),
      fullscreen: toggleFullscreen,
    };
    for (const [name, action] of Object.entries(actions)) {
      for (const button of document.querySelectorAll(`button[data-action=${name}]`)) {
        const run = async () => {
          dismiss();
          await action(/** @type {HTMLButtonElement} */ (button));
        };
        button.addEventListener("click", () => run().catch(report), { signal });
      }
    }
    this.#prompt.form?.addEventListener("submit", (event) => this.#setPrompt(event), { signal });
    addEventListener("keydown", pressShortcut, { signal });
    find("[data-action=fullscreen]", HTMLElement).hidden = !document.fullscreenEnabled;
  }

  /**
   * @param {Session} session
   * @param {Model | null} model
   */
  describe(session, model) {
    write("#world-model", session.model);
    find("#prompt-form", HTMLElement).hidden = !model?.uses_prompt;
  }

  /** @param {Head} head */
  showHead(head) {
    const { step, prompt } = head;
    write("#world-step", step ? `step ${step}` : "at the photo");
    if (prompt !== this.#head?.prompt) this.#prompt.value = prompt;
    this.#head = head;
  }

  /** @param {string | null} reason Why no worker can run this world, until one can. */
  offerToContinue(reason) {
    if (!reason) return dismiss();
    const accept = async () => {
      const { id } = await json("POST", `${this.#path}/continue`);
      location.hash = `session=${id}`;
    };
    tell(reason, { offer: { label: "Continue from this picture", accept } });
  }

  /** @param {SubmitEvent} event */
  #setPrompt(event) {
    event.preventDefault();
    this.#prompt.blur();
    tell("The new prompt holds from here on.");
    request("POST", `${this.#path}/act`, { keys: "", prompt: this.#prompt.value }).catch(report);
  }

  async #restart() {
    const left = this.#head;
    if (!left?.step) return;
    await request("POST", `${this.#path}/undo`, { step: 0 });
    const accept = () => request("POST", `${this.#path}/undo`, { step: left.id });
    tell("You are back at the photo.", { offer: { label: `Return to step ${left.step}`, accept } });
  }

  async #fork() {
    const { id } = await json("POST", `${this.#path}/fork`);
    addEventListener("hashchange", () => tell("This is a copy. The original is in your worlds."), {
      once: true,
    });
    location.hash = `session=${id}`;
  }

  /** @param {string} file */
  async #download(file) {
    find("#downloads", HTMLElement).hidePopover();
    tell("Preparing the download…");
    const href = URL.createObjectURL(await blob(`${this.#path}/${file}`));
    Object.assign(document.createElement("a"), { href, download: `${this.#id}-${file}` }).click();
    URL.revokeObjectURL(href);
    dismiss();
  }

  async #share() {
    const { url } = await json("POST", `${this.#path}/share`);
    find("#share-link", HTMLInputElement).value = new URL(url, location.href).href;
    write("[data-action=copy]", "Copy");
    find("#share", HTMLDialogElement).showModal();
  }

  async #revoke() {
    find("#share", HTMLDialogElement).close();
    await request("DELETE", `${this.#path}/share`);
    tell("The link no longer works.");
  }
}

/** @param {HTMLButtonElement} button */
function copyLink(button) {
  find("#share-link", HTMLInputElement).select();
  // navigator.clipboard is missing on plain http.
  if (document.execCommand("copy")) button.textContent = "Copied";
}

/** @param {string} selector */
function toggleHidden(selector) {
  return find(selector, HTMLElement).toggleAttribute("hidden");
}

function toggleFullscreen() {
  const page = document.documentElement;
  return document.fullscreenElement ? document.exitFullscreen() : page.requestFullscreen();
}

/** @param {KeyboardEvent} event */
function pressShortcut(event) {
  if (belongsElsewhere(event) || event.repeat) return;
  const key = CSS.escape(event.code.replace("Key", ""));
  const button = document.querySelector(`[aria-keyshortcuts="${key}"]`);
  if (button instanceof HTMLElement && button.checkVisibility()) button.click();
}

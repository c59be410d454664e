// The start screen: a photo or a sample becomes a world.

import { blob, json, request } from "./api.js";
import { Catalogue } from "./catalogue.js";
import { find, stamp, write } from "./dom.js";
import { describePlace } from "./hud.js";
import { dismiss, report, tell } from "./notices.js";
import { listWorlds } from "./worlds.js";

/** @import { Sample } from "./api.js" */

/** @typedef {Record<string, Blob | string>} Photo The fields of `POST /sessions` that give it. */

const BUILDING = "Building your world…";

export class Start {
  #catalogue = new Catalogue();
  #busy = find("#busy", HTMLDialogElement);

  constructor() {
    const picker = find("#photo", HTMLInputElement);
    picker.addEventListener("change", () => {
      this.#openFile(picker.files);
      picker.value = "";
    });
    addEventListener("paste", (event) => this.#openFile(event.clipboardData?.files));
    addEventListener("dragover", (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.add("dropping");
    });
    addEventListener("dragleave", () => document.body.classList.remove("dropping"));
    addEventListener("drop", (event) => {
      document.body.classList.remove("dropping");
      if (!event.dataTransfer?.files.length) return;
      event.preventDefault();
      this.#openFile(event.dataTransfer.files);
    });
  }

  /** @param {AbortSignal} signal Aborts when the screen is left. */
  async show(signal) {
    await Promise.all([this.#catalogue.watch(signal), this.#listSamples(), listWorlds()]);
  }

  async #listSamples() {
    /** @type {{samples: Sample[]}} */
    const { samples } = await json("GET", "/samples");
    const cards = samples.map((sample) => {
      const card = stamp("#sample-card", { ".name": sample.title, ".detail": sample.credit });
      find("img", HTMLImageElement, card).src = sample.image_url;
      card.addEventListener("click", () => this.#open(() => fetchSample(sample)));
      return card;
    });
    find("#samples", HTMLElement).replaceChildren(...cards);
  }

  /** @param {FileList | null | undefined} files */
  #openFile(files) {
    const image = files?.[0];
    if (image) this.#open(async () => ({ image }));
  }

  /** @param {() => Promise<Photo>} getPhoto */
  async #open(getPhoto) {
    if (this.#busy.open) return;
    const cancelling = new AbortController();
    const { signal } = cancelling;
    const say = (/** @type {string} */ words) => write("#busy p", words);
    dismiss();
    say(BUILDING);
    this.#busy.addEventListener("close", () => cancelling.abort(), { signal });
    this.#busy.showModal();
    try {
      const [photo, model] = await Promise.all([getPhoto(), this.#catalogue.loaded(say, signal)]);
      if (signal.aborted) return;
      if (!model) return tell("No model could load. The list of models says why.", { error: true });
      say(BUILDING);
      const session = await create(formOf(photo, model.name), say, signal);
      if (!signal.aborted) location.hash = `session=${session.id}`;
    } catch (error) {
      report(error);
    } finally {
      if (!signal.aborted) this.#busy.close();
    }
  }
}

/**
 * Start a session, through the queue if the workers are full. Cancelling deletes it.
 * @param {FormData} form
 * @param {(words: string) => void} say
 * @param {AbortSignal} signal
 */
async function create(form, say, signal) {
  let answer = await json("POST", "/sessions", form, { Prefer: "respond-async" });
  while ("place" in answer && !signal.aborted) {
    say(answer.place ? describePlace(answer.place) : BUILDING);
    answer = await json("GET", answer.url);
  }
  if (signal.aborted) await request("DELETE", `/sessions/${answer.id}`);
  return answer;
}

/**
 * @param {Photo} photo
 * @param {string} model
 */
function formOf(photo, model) {
  const form = new FormData();
  const fields = { ...photo, model, prompt: find("#prompt", HTMLTextAreaElement).value };
  for (const [name, value] of Object.entries(fields)) form.set(name, value);
  for (const name of ["memory", "collision"]) {
    form.set(name, String(find(`#${name}`, HTMLInputElement).checked));
  }
  return form;
}

/**
 * @param {Sample} sample
 * @returns {Promise<Photo>}
 */
async function fetchSample({ image_url, depth_url, intrinsics }) {
  return {
    image: await blob(image_url),
    ...(depth_url && { depth: await blob(depth_url) }),
    ...(intrinsics && { intrinsics }),
  };
}

/**
 * The element that `selector` names, which the page is known to hold.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} kind
 * @param {ParentNode} [within]
 */
export function find(selector, kind, within = document) {
  const found = within.querySelector(selector);
  if (!(found instanceof kind)) throw new Error(`The page has no ${kind.name} ${selector}`);
  return found;
}

/**
 * A copy of a template's element, with the text of some of its parts filled in.
 * @param {string} template
 * @param {Record<string, string>} [texts] By selector.
 */
export function stamp(template, texts = {}) {
  const copy = document.importNode(find(template, HTMLTemplateElement).content, true);
  for (const [selector, text] of Object.entries(texts)) write(selector, text, copy);
  return find("*", HTMLElement, copy);
}

/**
 * Set an element's text, sparing layout and screen readers when it is the same.
 * @param {string} selector
 * @param {string} text
 * @param {ParentNode} [within]
 */
export function write(selector, text, within = document) {
  const element = find(selector, HTMLElement, within);
  if (element.textContent !== text) element.textContent = text;
}

/** @param {HTMLCanvasElement} canvas */
export function context2d(canvas) {
  return /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
}

/**
 * Resolves after `milliseconds`, or as soon as `signal` aborts.
 * @param {number} milliseconds
 * @param {AbortSignal} signal
 */
export function pause(milliseconds, signal) {
  return new Promise((resolve) => {
    const done = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", done);
      resolve(undefined);
    };
    const timer = setTimeout(done, milliseconds);
    signal.addEventListener("abort", done);
  });
}

/**
 * Whether a key press belongs to a text field, a dialog or the browser, and not to the walk.
 * @param {KeyboardEvent} event
 */
export function belongsElsewhere(event) {
  const typing = event.target instanceof Element && event.target.closest("input, textarea, dialog");
  return Boolean(typing) || event.ctrlKey || event.metaKey || event.altKey;
}

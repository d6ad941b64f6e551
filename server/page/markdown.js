// A reply that grows, shown as Markdown. What is not rendered yet, or cannot be, is shown as text.
import { copyButton, element } from "./parts.js";
import "./purify.js";

const PATIENCE_MS = 10_000;
const PAUSE_MS = 80;
// A table's empty cells can make HTML whose size is the square of the text's.
const mostHtml = (text) => 10_000 + 30 * text.length;

const SAFE = {
  ALLOWED_TAGS: (
    "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr input li ol p pre strong table tbody td th " +
    "thead tr ul"
  ).split(" "),
  ALLOWED_ATTR: ["align", "checked", "disabled", "href", "start", "type"],
  ADD_URI_SAFE_ATTR: ["align", "start", "type"],
  ALLOWED_URI_REGEXP: /^(?:https?:\/\/|mailto:)/i,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

const workerPath = new URL("markdown_worker.js", import.meta.url).href;
const policy = window.trustedTypes?.createPolicy("worker", { createScriptURL: () => workerPath });

function nodesOf(html) {
  const nodes = DOMPurify.sanitize(html, SAFE);
  for (const link of nodes.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const code of nodes.querySelectorAll("pre")) {
    const block = element("div", "code");
    code.replaceWith(block);
    block.append(code, copyButton(code));
  }
  return nodes;
}

export class Markdown {
  text = "";
  #rest = element("span", "plain"); // The text after what has been rendered.
  #worker = new Worker(policy?.createScriptURL("") ?? workerPath, { type: "module" });
  #rendering = null;
  #isPlain = false;

  constructor(parent) {
    this.parent = parent;
    parent.append(this.#rest);
  }

  append(piece) {
    this.text += piece;
    this.#rest.append(piece);
    if (!this.#isPlain) this.#rendering ??= this.#catchUp();
  }

  async end() {
    await this.#rendering;
    this.#worker.terminate();
  }

  #parse(text) {
    return new Promise((resolve) => {
      this.#worker.onmessage = ({ data }) => resolve(data);
      this.#worker.onerror = () => resolve(null);
      setTimeout(resolve, PATIENCE_MS, null);
      this.#worker.postMessage(text);
    });
  }

  async #catchUp() {
    for (let text = ""; text !== this.text && !this.#isPlain; ) {
      text = this.text;
      const html = await this.#parse(text);
      const began = performance.now();
      this.#isPlain = html === null || html.length > mostHtml(text);
      this.#rest.textContent = this.text.slice(this.#isPlain ? 0 : text.length);
      this.parent.replaceChildren(this.#isPlain ? "" : nodesOf(html), this.#rest);
      // The rest goes on in the last block's own line, until it is rendered in its turn.
      [...this.parent.querySelectorAll("p, li, td, pre")].at(-1)?.append(this.#rest);
      const pause = Math.max(PAUSE_MS, 4 * (performance.now() - began));
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
    if (this.#isPlain) this.#worker.terminate();
    this.#rendering = null;
  }
}

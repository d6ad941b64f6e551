// The prompt box, and the replies that stream in above it.
import { showCode } from "./code.js";
import { Markdown } from "./markdown.js";
import { count, duration, element, find, request, whole } from "./parts.js";

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the reply ended");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith(":")) continue;
      const data = JSON.parse(event.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
}

function describe({ usage, finish, sent, first, last }) {
  const tokens = usage.completion_tokens;
  const facts = [count(tokens, "token"), `first in ${duration((first - sent) / 1000)}`];
  if (tokens > 1 && last > first) {
    facts.push(`${whole((1000 * (tokens - 1)) / (last - first))} tokens/s`);
  }
  if (finish === "length") facts.push("cut off at the limit");
  return facts.join(" · ");
}

export class Chat {
  #messages = [];
  #stopper = null;
  #models = [];
  #lastCall = null;
  #chats = new Map(); // By model and version: whether it chats, or only continues text.

  // `session` has the `key` to send, and its `role`.
  constructor(session, onReply) {
    this.session = session;
    find("composer").onsubmit = (event) => {
      event.preventDefault();
      if (!this.#stopper) this.#send(find("prompt").value).then(onReply);
    };
    find("prompt").onkeydown = (event) => {
      if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
        event.preventDefault();
        find("composer").requestSubmit();
      }
    };
    find("stop").onclick = () => this.#stopper?.abort();
    find("clear").onclick = () => {
      this.#stopper?.abort();
      this.#messages = [];
      this.#lastCall = null;
      find("turns").replaceChildren();
      find("prompt").focus();
    };
    find("model").onchange = () => this.#fitModel();
    find("system").oninput = () =>
      find("instructions").classList.toggle("is-set", find("system").value.trim() !== "");
    // With nothing typed, it is the request that was last sent.
    find("show-code").onclick = async () => {
      const content = find("prompt").value;
      const last = content ? null : this.#lastCall;
      const next = [...this.#messages, { role: "user", content: content || "Hello" }];
      showCode(last ?? (await this.#callFor(next)), Boolean(session.key) || !session.role);
    };
  }

  // `models` are those of /v1/models that write text. The choice stays for as long as it is there.
  offer(models) {
    const menu = find("model");
    const idsOf = (list) => JSON.stringify(list.map(({ id }) => id));
    if (idsOf(models) !== idsOf(this.#models)) {
      menu.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === menu.value)));
    }
    this.#models = models;
    menu.hidden = models.length === 0;
    find("no-chat").hidden = models.length > 0;
    this.#fitModel();
  }

  get #model() {
    return this.#models.find(({ id }) => id === find("model").value);
  }

  #fitModel() {
    find("max-tokens").defaultValue = Math.min(512, (this.#model?.max_model_len ?? 1024) >> 1);
  }

  // If the server will not say, the request itself will show why.
  async #hasTemplate({ id, created }) {
    const version = `${created} ${id}`;
    if (!this.#chats.has(version)) {
      await request(`tokenizer_info?model=${encodeURIComponent(id)}`, this.session.key)
        .then((response) => response.json())
        .then(({ chat_template }) => this.#chats.set(version, Boolean(chat_template)))
        .catch(() => {});
    }
    return this.#chats.get(version) ?? true;
  }

  // The path under /v1, and the body. An empty box leaves the choice to the server.
  async #callFor(turns) {
    const model = this.#model;
    const system = find("system").value.trim();
    const messages = system ? [{ role: "system", content: system }, ...turns] : turns;
    const chats = !model || (await this.#hasTemplate(model));
    const prompt = [system, turns.at(-1).content].filter(Boolean).join("\n\n");
    const fields = Object.entries({
      model: model?.id,
      ...(chats ? { messages } : { prompt }),
      temperature: find("temperature").valueAsNumber,
      max_tokens: find("max-tokens").valueAsNumber,
    }).filter(([, value]) => value !== undefined && !Number.isNaN(value));
    return { path: chats ? "chat/completions" : "completions", body: Object.fromEntries(fields) };
  }

  async #ask(turns) {
    const { signal } = this.#stopper;
    const call = (this.#lastCall = await this.#callFor(turns));
    const streamed = { ...call.body, stream: true, stream_options: { include_usage: true } };
    const options = { method: "POST", body: JSON.stringify(streamed), signal };
    return request(`v1/${call.path}`, this.session.key, options);
  }

  #setBusy(busy) {
    this.#stopper = busy ? new AbortController() : null;
    find("send").hidden = busy;
    find("stop").hidden = !busy;
    find("turns").ariaBusy = busy;
  }

  async #send(content) {
    const turns = find("turns");
    const history = this.#messages;
    const question = { role: "user", content };
    const reasoning = element("p", "reasoning note");
    const answer = new Markdown(element("div", "answer"));
    const note = element("p", "note", "Waiting…");
    const turn = element("div", "assistant", reasoning, answer.parent, note);
    turns.append(element("p", "user", content), turn);
    turns.scrollTop = turns.scrollHeight;
    find("prompt").value = "";
    this.#setBusy(true);
    // Follows the end of the reply, unless the reader has scrolled away from it.
    let lastTop = turns.scrollTop;
    const follow = () => {
      const isNearEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
      if (turns.scrollTop >= lastTop || isNearEnd) {
        turns.scrollTop = turns.scrollHeight;
        lastTop = turns.scrollTop;
      }
    };
    const follower = new ResizeObserver(follow);
    follower.observe(turn);

    const reply = { sent: performance.now() };
    try {
      for await (const { choices, usage } of readEvents(await this.#ask([...history, question]))) {
        reply.usage = usage;
        for (const { delta, text, finish_reason } of choices) {
          reply.last = performance.now();
          reply.first ??= reply.last;
          reply.finish = finish_reason;
          note.textContent = "";
          if (delta?.reasoning_content) reasoning.append(delta.reasoning_content);
          if (text || delta?.content) answer.append(text || delta.content);
        }
      }
      note.textContent = describe(reply);
    } catch (error) {
      const stopped = this.#stopper.signal.aborted;
      note.textContent = stopped ? "Stopped" : error.message;
      note.classList.toggle("error", !stopped);
      if (!stopped && !answer.text) find("prompt").value ||= content;
    }
    if (answer.text) history.push(question, { role: "assistant", content: answer.text });
    this.#setBusy(false);
    // A screen reader waits for this, or it would read each rendering of the reply.
    turn.ariaBusy = true;
    answer.end().then(() => {
      turn.ariaBusy = false;
      follower.disconnect();
      follow();
    });
  }
}

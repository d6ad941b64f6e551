// The prompt box, and the replies that stream in above it.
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

  // `session` has the `key` and `model` to send, and whether that `chats` or only continues text.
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
      find("turns").replaceChildren();
      find("prompt").focus();
    };
  }

  #ask(messages) {
    const { key, model, chats } = this.session;
    const body = JSON.stringify({
      model,
      ...(chats ? { messages } : { prompt: messages.at(-1).content }),
      // An empty box is NaN, which goes as null, and leaves the choice to the server.
      temperature: find("temperature").valueAsNumber,
      max_tokens: find("max-tokens").valueAsNumber,
      stream: true,
      stream_options: { include_usage: true },
    });
    const path = chats ? "v1/chat/completions" : "v1/completions";
    return request(path, key, { method: "POST", body, signal: this.#stopper.signal });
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
    const answer = element("p", "answer");
    const note = element("p", "note", "Waiting…");
    turns.append(element("p", "user", content), element("div", "assistant", reasoning, answer, note));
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
    follower.observe(answer.parentNode);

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
      if (!stopped && !answer.textContent) find("prompt").value ||= content;
    }
    if (answer.textContent) {
      history.push(question, { role: "assistant", content: answer.textContent });
    }
    follower.disconnect();
    follow();
    this.#setBusy(false);
  }
}

// Polls the server with the typed key. The page has no route of its own for data, so it can show
// only what that key could fetch by hand.
import { Chat } from "./chat.js";
import { Live } from "./live.js";
import { count, find, request } from "./parts.js";
import { Samples } from "./samples.js";

// Streams pause while the server writes its metrics, so a long page of them is fetched less often.
const SCRAPED_BYTES_A_SECOND = 200_000;
const STATES = {
  loading: "Loading the model",
  shutting_down: "Shutting down",
  ledger_failed: "The ledger cannot be written",
  engine_stuck: "A step is stuck",
};

// The key is kept only in memory.
const session = { key: "", chats: true, isKnown: false, isAdmin: false };
const samples = new Samples();
const live = new Live(samples);
new Chat(session, showOwnUsage);

// Gives null in place of an answer to a key that has since been replaced.
async function read(path) {
  const { key } = session;
  const answer = await request(path, key).then(
    async (response) => ({ text: await response.text() }),
    (error) => ({ error }),
  );
  return key === session.key ? answer : null;
}

async function showOwnUsage() {
  const answer = await read(`v1/usage?since=${new Date().toISOString().slice(0, 10)}`);
  const [own] = answer?.text && !session.isAdmin ? JSON.parse(answer.text).data : [];
  find("own-usage").textContent = own
    ? `${own.tenant}, since midnight UTC: ${count(own.requests, "request")}, ` +
      `${count(own.prompt_tokens, "prompt token")} and ` +
      `${count(own.completion_tokens, "output token")}.`
    : "";
}

function showAccess(words, isAccepted) {
  find("key-form").hidden = isAccepted && !session.key;
  find("access").textContent = words;
  find("access").className = isAccepted || !session.key ? "note" : "error";
}

// Keeps the model that was chosen, if the key may still use it. A key may have none.
function showModels(models) {
  const model = models.find(({ id }) => id === session.model) ?? models[0];
  session.model = model?.id;
  find("model").textContent = models.length === 1 ? model.id : "";
  find("models").hidden = models.length < 2;
  find("models").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === model.id)));
  if (model) find("max-tokens").defaultValue = Math.min(512, model.max_model_len >> 1);
}

async function introduce() {
  const models = await read("v1/models");
  if (!models?.text) return;
  showModels(JSON.parse(models.text).data);
  const query = session.model === undefined ? "" : `?model=${encodeURIComponent(session.model)}`;
  const tokenizer = await read(`tokenizer_info${query}`);
  if (!tokenizer) return;
  if (tokenizer.text) {
    session.chats = Boolean(JSON.parse(tokenizer.text).chat_template);
    showAccess(session.isAdmin ? "Admin key" : "Key accepted", true);
    await showOwnUsage();
  } else if (tokenizer.error.status === 401) {
    showAccess(session.key ? "Key not valid" : "Key needed", false);
  } else if (tokenizer.error.status === 404) {
    showAccess("Key has no model", false);
  } else {
    return;
  }
  session.isKnown = true;
}

// Returns the seconds until it should run again.
async function refresh() {
  const [health, metrics] = await Promise.all([read("health"), read("metrics")]);
  if (!health || !metrics) return 0;
  const { error } = health;
  find("health").textContent = error ? (STATES[error.code] ?? "Not reachable") : "Ready";
  find("health").className = error ? "" : "ready";
  samples.add(metrics.text);
  const isAdmin = /^# TYPE pagoda_tenant_/m.test(metrics.text);
  if (error || isAdmin !== session.isAdmin) session.isKnown = false;
  session.isAdmin = isAdmin;
  live.draw();
  const note = isAdmin ? "No tenant has called yet." : "An admin key shows each tenant's share.";
  find("tenants-note").textContent = find("shares").hidden ? note : "";
  if (!error && !session.isKnown) await introduce();
  return Math.max(1, (metrics.text?.length ?? 0) / SCRAPED_BYTES_A_SECOND);
}

let wake = () => {};

find("key-form").onsubmit = (event) => {
  event.preventDefault();
  // No header can carry other characters, and no key has them.
  session.key = find("key").value.trim().replace(/[^ -~]/g, "?");
  session.isKnown = false;
  samples.forgetTenants();
  find("own-usage").textContent = "";
  live.draw();
  wake();
};

find("models").onchange = () => {
  session.model = find("models").value;
  session.isKnown = false;
  wake();
};

document.onvisibilitychange = () => {
  samples.add(null);
  wake();
};

for (;;) {
  const seconds = document.hidden ? 60 : await refresh().catch((error) => reportError(error) ?? 5);
  await new Promise((resolve) => setTimeout((wake = resolve), 1000 * seconds));
}

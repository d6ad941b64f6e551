// Polls the server with the typed key. The page has no route of its own for data, so it can show
// only what that key could fetch by hand.
import { Chat } from "./chat.js";
import { drawLimits } from "./limits.js";
import { Live } from "./live.js";
import { drawModels, withoutAliases } from "./models.js";
import { count, find, request } from "./parts.js";
import { Samples } from "./samples.js";
import { Usage } from "./usage.js";

// Streams pause while the server writes its metrics, so a long page of them is fetched less often.
const SCRAPED_BYTES_A_SECOND = 200_000;
const MODELS_SECONDS = 5;
const USAGE_SECONDS = 15; // Each of its calls is a line in the server's log.
const STATES = {
  loading: "Loading the model",
  shutting_down: "Shutting down",
  ledger_failed: "The ledger cannot be written",
  engine_stuck: "A step is stuck",
};

// The key is kept only in memory. `role` is null until the server has judged it, and "" if it has
// refused it.
const session = { key: "", role: null };
const due = { models: 0, usage: 0 };
const samples = new Samples();
const live = new Live(samples);
const usage = new Usage(session);
const chat = new Chat(session, showOwnUsage);
let models = [];
let wake = () => {};

// Gives null in place of an answer to a key that has since been replaced.
async function read(path) {
  const { key } = session;
  const answer = await request(path, key)
    .then(async (response) => ({ text: await response.text() }))
    .catch((error) => ({ error }));
  return key === session.key ? answer : null;
}

function isDue(name, seconds) {
  const now = performance.now() / 1000;
  if (now < due[name]) return false;
  due[name] = now + seconds;
  return true;
}

async function showOwnUsage() {
  if (!session.role || session.role === "admin") return;
  const answer = await read(`v1/usage?since=${new Date().toISOString().slice(0, 10)}`);
  const [own] = answer?.text ? JSON.parse(answer.text).data : [];
  find("own-usage").textContent = own
    ? `${own.tenant}, since midnight UTC: ${count(own.requests, "request")}, ` +
      `${count(own.prompt_tokens, "prompt token")} and ` +
      `${count(own.completion_tokens, "output token")}.`
    : "";
}

function showAccess(role, words) {
  session.role = role;
  find("key-form").hidden = Boolean(role) && !session.key;
  find("access").textContent = words;
  find("access").className = role || !session.key ? "note" : "error";
  find("accounts").hidden = !role;
}

// The same call says whether the key is good.
async function refreshLimits() {
  const answer = await read("v1/limits");
  if (answer?.text) {
    const { role, data } = JSON.parse(answer.text);
    showAccess(role, role === "admin" ? "Admin key" : "Key accepted");
    drawLimits(data);
    usage.offerTenants(data.map(({ tenant }) => tenant).sort());
  } else if ([401, 403].includes(answer?.error.status)) {
    showAccess("", session.key ? "Key not valid" : "Key needed");
  }
}

async function refreshModels() {
  const answer = await read("v1/models");
  if (!answer?.text) return;
  models = JSON.parse(answer.text).data;
  chat.offer(withoutAliases(models).filter(({ kind }) => kind === "generator"));
}

function showLive(metrics) {
  samples.add(metrics.text);
  live.draw();
  const isAdmin = session.role === "admin";
  const note = isAdmin ? "No tenant has called yet." : "An admin key shows each tenant's share.";
  find("tenants-note").textContent = find("shares").hidden ? note : "";
}

// Returns the seconds until it should run again.
async function refresh() {
  const [health, metrics] = await Promise.all([read("health"), read("metrics")]);
  if (!health || !metrics) return 0;
  const { error } = health;
  find("health").textContent = error ? (STATES[error.code] ?? "Not reachable") : "Ready";
  find("health").className = error ? "dotted" : "dotted ready";
  showLive(metrics);
  if (error) {
    session.role = null;
    return 1;
  }
  const isNew = session.role === null;
  const wantsUsage = !find("usage").hidden && isDue("usage", USAGE_SECONDS);
  if (isDue("models", MODELS_SECONDS) || isNew) await refreshModels();
  if (wantsUsage || isNew) await refreshLimits();
  if (wantsUsage) usage.refresh();
  if (isNew) showOwnUsage();
  if (!find("models").hidden) drawModels(models, samples.list.at(-1).models);
  return Math.max(1, (metrics.text?.length ?? 0) / SCRAPED_BYTES_A_SECOND);
}

function showView() {
  const links = [...document.querySelectorAll("nav a")];
  const chosen = links.find(({ hash }) => hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === chosen ? "page" : null;
    find(link.dataset.view).hidden = link !== chosen;
  }
  due.usage = 0;
  wake();
}

// What one key saw is not shown to the next.
find("key-form").onsubmit = (event) => {
  event.preventDefault();
  // No header can carry other characters, and no key has them.
  session.key = find("key").value.trim().replace(/[^ -~]/g, "?");
  session.role = null;
  due.usage = 0;
  models = [];
  samples.forgetNames();
  find("own-usage").textContent = "";
  live.draw();
  usage.forget();
  drawLimits([]);
  drawModels([]);
  wake();
};

document.onvisibilitychange = () => {
  samples.add(null);
  wake();
};
window.onhashchange = showView;
showView();

for (;;) {
  // A change that comes during a refresh is acted on as soon as that ends.
  const woken = new Promise((resolve) => (wake = resolve));
  const seconds = document.hidden ? 60 : await refresh().catch((error) => reportError(error) ?? 5);
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, 1000 * seconds))]);
}

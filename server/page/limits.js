// Each limit and how near it is, the nearest first, and the refusals by their cause.
import { compact, element, fill, money, nameCell, percent, row, whole } from "./parts.js";

const NEAR = 0.8;
const FORMATS = { cost_per_month: money, max_kv_share: percent };
const NAMES = {
  cost_per_month: "Cost a month",
  tokens_per_day: "Tokens a day",
  tokens_per_minute: "Tokens a minute",
  requests_per_minute: "Requests a minute",
  max_running: "Running requests",
  max_queued: "Waiting requests",
  max_kv_share: "Share of the KV pool",
  max_queued_requests: "The server's queue",
  preparing_requests: "The server's queue to tokenize",
  max_connections: "Connections",
  max_picture_memory: "Memory for pictures",
  body_memory: "Memory for requests",
  reply_memory: "Memory for replies",
};

// The pointer shows the name that the tenants file and a 429 give it.
function causeCell(name) {
  return Object.assign(element("td", "name", NAMES[name] ?? name), { title: name });
}

function wait(seconds) {
  const units = Object.entries({ d: 86_400, h: 3600, min: 60 });
  const [unit, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.round(seconds / size)} ${unit}`;
}

function limitRow({ owner, name, limit, used, share, reset_seconds }) {
  const format = FORMATS[name] ?? compact;
  // Rounded down, so that 100% means that nothing is left.
  const hundredths = Math.floor(100 * share + 1e-9);
  const level = element("div", share >= 1 ? "spent" : share >= NEAR ? "near" : "");
  level.style.width = `${Math.min(100, hundredths)}%`;
  const meter = element("div", "meter", level);
  Object.assign(meter, { role: "meter", ariaLabel: name, ariaValueNow: Math.min(100, hundredths) });
  const renews = used > 0 && reset_seconds > 0 ? `, renewed in ${wait(reset_seconds)}` : "";
  const words = element("span", "note", ` ${format(used)} of ${format(limit)}${renews}`);
  const cell = element("td", "level", `${hundredths}%`, words, meter);
  return row(nameCell("th", owner), causeCell(name), cell);
}

// `tenants` is the data of /v1/limits.
export function drawLimits(tenants) {
  const owned = (owner, limits) =>
    limits.map((one) => ({ ...one, owner, share: one.limit > 0 ? one.used / one.limit : 1 }));
  const limits = tenants.flatMap(({ tenant, limits, keys }) => [
    ...owned(tenant, limits),
    ...keys.flatMap((key) => owned(`${tenant}, key ${key.id}`, key.limits)),
  ]);
  limits.sort((left, right) => right.share - left.share);
  fill("limits", limits, "No limit is set.", limitRow);

  const refusals = tenants.flatMap(({ tenant, refusals }) =>
    Object.entries(refusals).map(([cause, count]) => ({ tenant, cause, count })),
  );
  refusals.sort((left, right) => right.count - left.count);
  fill("refusals", refusals, "No request has been refused.", ({ tenant, cause, count }) =>
    row(nameCell("th", tenant), causeCell(cause), whole(count)),
  );
}

// Turns scrapes of /metrics into the figures that are plotted.
import { SPAN_SECONDS } from "./plot.js";

const SMOOTHING_SECONDS = 4;
const SERIES = /^(?:vllm:|pagoda_tenant_)(\w+)\{(.*)\} (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

// Both the server's series and a tenant's go by their names less the prefix. Those of several
// models are summed.
function parse(text) {
  const scrape = { server: {}, tenants: new Map() };
  for (const line of text.split("\n")) {
    const [, name, labelText, value] = SERIES.exec(line) ?? [];
    if (!name || name.endsWith("_bucket")) continue;
    const labels = Object.fromEntries([...labelText.matchAll(LABEL)].map((pair) => pair.slice(1)));
    if (labels.tenant !== undefined) {
      const tenant = labels.tenant.replace(/\\(.)/gs, "$1");
      if (!scrape.tenants.has(tenant)) scrape.tenants.set(tenant, {});
      scrape.tenants.get(tenant)[name] = Number(value);
    } else if (name === "cache_config_info") {
      scrape.blocks = Number(labels.num_gpu_blocks);
      scrape.poolTokens = scrape.blocks * labels.block_size;
    } else {
      scrape.server[name] = (scrape.server[name] ?? 0) + Number(value);
    }
  }
  return scrape;
}

// A tenant's series begin at its first call, so `before` may lack them.
function ratesOf(now, before = {}, seconds) {
  const gain = (name) => now[name] - (before[name] ?? 0);
  const mean = (name) => gain(`${name}_sum`) / gain(`${name}_count`);
  return {
    output: gain("generation_tokens_total") / seconds,
    prompt: gain("prompt_tokens_total") / seconds,
    firstToken: mean("time_to_first_token_seconds"),
    gap: mean("inter_token_latency_seconds"),
  };
}

function sampleOf(now, before) {
  const seconds = now.time - before.time;
  const tenants = [...now.tenants].map(([name, series]) => [
    name,
    {
      ...ratesOf(series, before.tenants.get(name), seconds),
      running: series.requests_running,
      waiting: series.requests_waiting,
      pool: series.kv_blocks / now.blocks,
    },
  ]);
  return {
    ...ratesOf(now.server, before.server, seconds),
    time: now.time,
    running: now.server.num_requests_running,
    waiting: now.server.num_requests_waiting,
    pool: now.server.kv_cache_usage_perc,
    poolTokens: now.poolTokens,
    tenants: new Map(tenants),
  };
}

export class Samples {
  list = [];
  #scrapes = [];

  // With no text, leaves a gap in the plots.
  add(text) {
    const time = performance.now() / 1000;
    this.list = this.list.filter((sample) => time - sample.time < SPAN_SECONDS);
    if (!text) {
      this.#scrapes = [];
      this.list.push({ time, tenants: new Map() });
      return;
    }
    const scrape = { ...parse(text), time };
    // Counters that went back are those of a server that has restarted.
    const output = ({ server }) => server.generation_tokens_total;
    if (this.#scrapes.some((earlier) => output(earlier) > output(scrape))) this.#scrapes = [];
    this.#scrapes.push(scrape);
    while (this.#scrapes.length > 2 && time - this.#scrapes[0].time > SMOOTHING_SECONDS) {
      this.#scrapes.shift();
    }
    this.list.push(sampleOf(scrape, this.#scrapes[0]));
  }

  // What one key saw is not shown to the next.
  forgetTenants() {
    this.#scrapes = [];
    for (const sample of this.list) sample.tenants.clear();
  }
}

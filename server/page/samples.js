// Turns scrapes of /metrics into the figures that are plotted.
import { SPAN_SECONDS } from "./plot.js";

const SMOOTHING_SECONDS = 4;
const SERIES = /^(?:vllm:|pagoda_tenant_|pagoda_model_)(\w+)\{(.*)\} (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

const unescape = (text) => text.replace(/\\(.)/gs, (_, letter) => (letter === "n" ? "\n" : letter));

function seriesOf(owners, name) {
  if (!owners.has(name)) owners.set(name, {});
  return owners.get(name);
}

// Series go by their names less the prefix. The server's are the sums of its models'.
function parse(text) {
  const scrape = { server: {}, tenants: new Map(), models: new Map() };
  for (const line of text.split("\n")) {
    const [, name, labelText, value] = SERIES.exec(line) ?? [];
    if (!name || name.endsWith("_bucket")) continue;
    const pairs = [...labelText.matchAll(LABEL)].map(([, key, label]) => [key, unescape(label)]);
    const labels = Object.fromEntries(pairs);
    if (labels.tenant !== undefined) {
      seriesOf(scrape.tenants, labels.tenant)[name] = Number(value);
    } else if (name === "cache_config_info") {
      scrape.blocks = Number(labels.num_gpu_blocks);
      scrape.poolTokens = scrape.blocks * labels.block_size;
    } else {
      scrape.server[name] = (scrape.server[name] ?? 0) + Number(value);
      seriesOf(scrape.models, labels.model_name)[name] = Number(value);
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
    device: gain("device_seconds_total") / seconds,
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
  const models = [...now.models].map(([name, series]) => [
    name,
    {
      ...ratesOf(series, before.models.get(name), seconds),
      inFlight: series.requests_in_flight,
      onDevice: series.on_device,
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
    models: new Map(models),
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
      this.list.push({ time, tenants: new Map(), models: new Map() });
      return;
    }
    const scrape = { ...parse(text), time };
    // Counters that went back are those of a server that has restarted, or has lost a model.
    const output = ({ server }) => server.generation_tokens_total;
    if (this.#scrapes.some((earlier) => output(earlier) > output(scrape))) this.#scrapes = [];
    this.#scrapes.push(scrape);
    while (this.#scrapes.length > 2 && time - this.#scrapes[0].time > SMOOTHING_SECONDS) {
      this.#scrapes.shift();
    }
    this.list.push(sampleOf(scrape, this.#scrapes[0]));
  }

  // What one key saw is not shown to the next.
  forgetNames() {
    this.#scrapes = [];
    for (const { tenants, models } of this.list) {
      tenants.clear();
      models.clear();
    }
  }
}

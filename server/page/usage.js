// What the ledger says of a period: a bar for each day, and the sums by tenant and model.
import {
  color, compact, element, fill, find, money, nameCell, request, row, whole,
} from "./parts.js";
import { roundUp } from "./plot.js";

const NAMED = 8; // The largest. The rest share one colour.
const DAY_MS = 86_400_000;
const DECIMALS = 12; // Of a cost.

const dateOf = (time) => new Date(time).toISOString().slice(0, 10);
const shortDate = new Intl.DateTimeFormat("en", {
  month: "short", day: "numeric", timeZone: "UTC",
});
const sum = (values) => values.reduce((total, value) => total + value, 0);

const MEASURES = {
  cost: { of: (one) => Number(one.cost), format: money },
  tokens: { of: (one) => one.prompt_tokens + one.completion_tokens, format: compact },
  requests: { of: (one) => one.requests, format: whole },
};
const COUNTS = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"];

// The days of the chosen period, in UTC as the ledger has them.
function chosenDays() {
  const period = find("period").value;
  const now = new Date();
  const today = Date.parse(dateOf(now));
  const month = (offset) => Date.UTC(now.getUTCFullYear(), now.getUTCMonth() + offset);
  const months = { month: [month(0), today], previous: [month(-1), month(0) - DAY_MS] };
  const [first, last] = months[period] ?? [today - (period - 1) * DAY_MS, today];
  return Array.from({ length: (last - first) / DAY_MS + 1 }, (_, i) => dateOf(first + i * DAY_MS));
}

function pathOf(days, group_by, format = "json") {
  const query = new URLSearchParams({ since: days[0], until: days.at(-1), group_by, format });
  const tenant = find("whose").value;
  if (tenant) query.set("tenant", tenant);
  return `v1/usage?${query}`;
}

// Costs are decimal strings, and are added as integers so that no digit is lost.
function sumOfCosts(rows) {
  let total = 0n;
  for (const { cost } of rows) {
    const [units, fraction = ""] = (cost ?? "0").split(".");
    total += BigInt(units + fraction.padEnd(DECIMALS, "0"));
  }
  const digits = total.toString().padStart(DECIMALS + 1, "0");
  return `${digits.slice(0, -DECIMALS)}.${digits.slice(-DECIMALS)}`.replace(/\.?0+$/, "");
}

// A series for each of the largest names, with its value on each day.
function seriesOf(rows, days, by, measure) {
  const byName = new Map();
  for (const one of rows) {
    const name = one[by] || "unknown";
    if (!byName.has(name)) byName.set(name, days.map(() => 0));
    byName.get(name)[days.indexOf(one.day)] += measure.of(one) || 0;
  }
  const series = [...byName].map(([name, values]) => ({ name, values, total: sum(values) }));
  series.sort((left, right) => right.total - left.total);
  const rest = series.splice(NAMED);
  if (rest.length === 0) return series;
  const values = days.map((_, day) => sum(rest.map((one) => one.values[day])));
  return [...series, { name: `${whole(rest.length)} more`, values, total: sum(values) }];
}

function drawLegend(series, days, day, { format }) {
  find("legend-title").textContent = day < 0 ? "In all" : shortDate.format(new Date(days[day]));
  const items = series.map(({ name, values, total }, index) => {
    const value = element("strong", "", format(day < 0 ? total : values[day]));
    const item = element("li", "dotted", element("bdi", "", name), " ", value);
    item.style.setProperty("--color", color(index));
    return item;
  });
  find("legend").replaceChildren(...items);
}

function drawBars(series, days, measure) {
  const totals = days.map((_, day) => sum(series.map(({ values }) => values[day])));
  const top = roundUp(Math.max(...totals) || 1);
  const bars = days.map((date, day) => {
    const parts = series.map(({ values }, index) => {
      const part = element("div", "");
      part.style.height = `${(100 * values[day]) / top}%`;
      part.style.background = color(index);
      return part;
    });
    const bar = element("div", "bar", ...parts);
    Object.assign(bar, { role: "img", ariaLabel: `${date}: ${measure.format(totals[day])}` });
    bar.onpointerenter = () => drawLegend(series, days, day, measure);
    return bar;
  });
  find("bars").replaceChildren(...bars);
  // A finger leaves as soon as it lifts, and its day should stay.
  find("bars").onpointerleave = ({ pointerType }) => {
    if (pointerType === "mouse") drawLegend(series, days, -1, measure);
  };
  find("bars-top").textContent = `${measure.format(top)} a day`;
  find("first-day").textContent = shortDate.format(new Date(days[0]));
  find("last-day").textContent = shortDate.format(new Date(days.at(-1)));
  drawLegend(series, days, -1, measure);
}

function drawSums(rows) {
  const totalOf = (field) => sum(rows.map((one) => one[field]));
  const cost = sumOfCosts(rows);
  find("total-cost").textContent = money(Number(cost));
  find("total-cost").title = cost;
  for (const field of ["requests", "prompt_tokens", "completion_tokens"]) {
    find(`total-${field}`).textContent = compact(totalOf(field));
    find(`total-${field}`).title = whole(totalOf(field));
  }
  const { tokens } = MEASURES;
  rows.sort((left, right) => right.cost - left.cost || tokens.of(right) - tokens.of(left));
  fill("sums", rows, "Nothing was used in this period.", (one) => {
    const exact = element("td", "", money(Number(one.cost ?? NaN)));
    exact.title = one.cost ?? "";
    const names = [nameCell("th", one.tenant), nameCell("td", one.model || "unknown")];
    return row(...names, exact, ...COUNTS.map((field) => whole(one[field])));
  });
}

export class Usage {
  #asked = 0; // Counts refreshes, so that a slow answer cannot replace a later one.
  #hasChosenMeasure = false;

  constructor(session) {
    this.session = session;
    find("usage-choices").onchange = ({ target }) => {
      this.#hasChosenMeasure ||= target.id === "measure";
      this.refresh();
    };
    find("download").onclick = () => this.#download().catch((error) => this.#refuse(error));
  }

  // What one key saw is not shown to the next.
  forget() {
    this.#asked++;
    this.offerTenants([]);
    this.#draw(chosenDays(), [], []);
  }

  offerTenants(names) {
    const menu = find("whose");
    const listed = [...menu.options].slice(1).map(({ value }) => value);
    if (JSON.stringify(listed) !== JSON.stringify(names)) {
      const options = names.map((name) => new Option(name, name, false, name === menu.value));
      menu.replaceChildren(new Option("All tenants", ""), ...options);
    }
    menu.hidden = names.length < 2;
  }

  async refresh() {
    const asked = ++this.#asked;
    const days = chosenDays();
    const read = async (groups) =>
      (await (await request(pathOf(days, groups), this.session.key)).json()).data;
    try {
      const groupings = [`${find("by").value},day`, "tenant,model"];
      const [daily, sums] = await Promise.all(groupings.map(read));
      if (asked !== this.#asked) return;
      if (!this.#hasChosenMeasure) {
        find("measure").value = sums.some(({ cost }) => cost > 0) ? "cost" : "tokens";
      }
      this.#draw(days, daily, sums);
      find("usage-note").textContent = "";
      find("report").hidden = false;
    } catch (error) {
      if (asked === this.#asked) this.#refuse(error);
    }
  }

  #draw(days, daily, sums) {
    const measure = MEASURES[find("measure").value];
    drawBars(seriesOf(daily, days, find("by").value, measure), days, measure);
    drawSums(sums);
  }

  #refuse(error) {
    const words = { 401: "Usage needs a key.", 404: "Usage is recorded only with --usage-db." };
    find("usage-note").textContent = words[error.status] ?? `No usage to show: ${error.message}`;
    find("report").hidden = true;
  }

  async #download() {
    const days = chosenDays();
    const path = pathOf(days, "tenant,model,day", "csv");
    const href = URL.createObjectURL(await (await request(path, this.session.key)).blob());
    const download = `usage-${days[0]}-${days.at(-1)}.csv`;
    Object.assign(element("a", ""), { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}

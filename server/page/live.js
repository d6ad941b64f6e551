// The figures and plots, for the server and by tenant. Pointing at a plot shows that moment in all.
import { color, duration, find, nameCell, percent, row, whole } from "./parts.js";
import { Plot } from "./plot.js";

const NAMED_TENANTS = 8; // The busiest. The rest share one colour and one row.

const CHARTS = [
  { title: "Output", field: "output", format: whole, least: 10, unit: () => "tokens/s" },
  { title: "Prompts", field: "prompt", format: whole, least: 10, unit: () => "tokens/s" },
  {
    title: "Requests", field: "running", second: "waiting", format: whole, least: 2,
    unit: ({ waiting }) => `running, ${whole(waiting)} waiting`,
  },
  { title: "First token", field: "firstToken", format: duration, least: 0.01, unit: () => "mean" },
  { title: "Between tokens", field: "gap", format: duration, least: 0.01, unit: () => "mean" },
  {
    title: "KV pool", field: "pool", format: percent, least: 0.1,
    unit: ({ poolTokens }) => `of ${whole(poolTokens)} tokens`,
  },
];

const total = (rows, field) => rows.reduce((sum, one) => sum + (one?.[field] || 0), 0);

export class Live {
  #pointed = null; // Seconds ago.
  #colors = new Map(); // A tenant keeps its colour for as long as it is named.

  constructor(samples) {
    this.samples = samples;
    const onPoint = (age) => {
      this.#pointed = age;
      this.draw();
    };
    this.charts = CHARTS.map((chart) => {
      const card = find("chart").content.firstElementChild.cloneNode(true);
      card.id = chart.field;
      card.querySelector("h2").textContent = chart.title;
      find("tenants").before(card);
      return { ...chart, card, plot: new Plot(card.querySelector(".plot"), onPoint) };
    });
    this.shares = new Plot(find("shares").querySelector(".plot"), onPoint);
  }

  draw() {
    const { list } = this.samples;
    if (list.length === 0) return;
    const age = (sample) => list.at(-1).time - sample.time;
    const distance = (sample) => Math.abs(age(sample) - (this.#pointed ?? 0));
    const shown = list.reduce((best, one) => (distance(one) < distance(best) ? one : best));
    const cursor = age(shown);
    for (const { card, plot, field, second, format, least, unit } of this.charts) {
      card.querySelector("strong").textContent = format(shown[field]);
      card.querySelector(".figure span").textContent = unit(shown);
      const series = (second ? [field, second] : [field]).map((name, index) => ({
        color: color(index === 0 ? 1 : 3),
        points: list.map((sample) => ({ age: age(sample), value: sample[name] })),
      }));
      plot.draw(series, { format, least, cursor });
    }
    const groups = this.#groupTenants();
    find("shares").hidden = groups.length === 0;
    this.#drawShares(groups, age, cursor);
    const rows = groups.map((group) => rowOf(group, shown));
    find("shares").querySelector("tbody").replaceChildren(...rows);
  }

  #groupTenants() {
    const { list } = this.samples;
    const outputOf = (name) => total(list.map(({ tenants }) => tenants.get(name)), "output");
    const names = [...list.at(-1).tenants.keys()]
      .map((name) => ({ name, output: outputOf(name) }))
      .sort((left, right) => right.output - left.output)
      .map(({ name }) => name);
    const named = names.splice(0, NAMED_TENANTS).sort();
    this.#colors = new Map([...this.#colors].filter(([name]) => named.includes(name)));
    for (const name of named.filter((one) => !this.#colors.has(one))) {
      const taken = [...this.#colors.values()];
      this.#colors.set(name, [...Array(NAMED_TENANTS).keys()].find((i) => !taken.includes(i)));
    }
    const groups = named.map((name) => ({ name, names: [name], index: this.#colors.get(name) }));
    const others = { name: `${whole(names.length)} more`, names, index: NAMED_TENANTS };
    return names.length > 0 ? [...groups, others] : groups;
  }

  #drawShares(groups, age, cursor) {
    const series = groups.map(({ index }) => ({ color: color(index), points: [] }));
    for (const sample of this.samples.list) {
      const all = total([...sample.tenants.values()], "output");
      let base = 0;
      groups.forEach(({ names }, i) => {
        const output = total(names.map((name) => sample.tenants.get(name)), "output");
        const value = Math.min(1, base + output / all);
        series[i].points.push({ age: age(sample), base, value });
        base = value;
      });
    }
    this.shares.draw(series, { format: (top) => `${percent(top)} of output`, least: 1, cursor });
  }
}

function rowOf({ name, names, index }, sample) {
  const members = names.map((member) => sample.tenants.get(member));
  const output = total(members, "output");
  const heading = nameCell("th", name);
  heading.classList.add("dotted");
  heading.style.setProperty("--color", color(index));
  return row(
    heading,
    percent(output / total([...sample.tenants.values()], "output")),
    whole(output),
    whole(total(members, "running")),
    whole(total(members, "waiting")),
    percent(total(members, "pool")),
    duration(members.length === 1 ? members[0]?.firstToken : NaN),
  );
}

// A plot of the last two minutes, in SVG whose units are seconds across and shares of the top down.
import { element } from "./parts.js";

export const SPAN_SECONDS = 120;

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// The least of 1, 2, 5, 10, 20 and so on that holds the value.
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

// Runs of consecutive points that have a value.
function runsOf(points) {
  const runs = [[]];
  for (const point of points) {
    if (Number.isFinite(point.value)) runs.at(-1).push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length > 0);
}

export class Plot {
  // `onPoint` is told how many seconds ago the pointer is, and null when it leaves.
  constructor(parent, onPoint) {
    this.top = element("div", "axis");
    this.end = element("span", "");
    this.svg = shape("svg", {
      viewBox: `${-SPAN_SECONDS} 0 ${SPAN_SECONDS} 1`,
      preserveAspectRatio: "none",
      "aria-hidden": true,
    });
    const axis = element("div", "axis", element("span", "", "2 min ago"), this.end);
    parent.append(this.top, this.svg, axis);
    this.svg.onpointermove = ({ clientX }) => {
      const box = this.svg.getBoundingClientRect();
      onPoint((SPAN_SECONDS * (box.right - clientX)) / box.width);
    };
    this.svg.onpointerleave = () => onPoint(null);
  }

  // Each series has a `color` and `points`, of an `age`, a `value` and perhaps a `base` under it.
  // The scale reaches `least`, or further if it must.
  draw(series, { format, least, cursor }) {
    const values = series.flatMap(({ points }) => points.map(({ value }) => value));
    const top = roundUp(Math.max(least, ...values.filter(Number.isFinite)));
    const at = (age, value) => `${-age},${1 - value / top}`;
    const grid = [0, 0.5, 1].map((height) => `M0,${height}H${-SPAN_SECONDS}`).join("");
    const shapes = [shape("path", { class: "grid", d: grid })];
    for (const { color, points } of series) {
      const group = shape("g", {});
      group.style.setProperty("--color", color);
      for (const run of runsOf(points)) {
        const line = `M${run.map(({ age, value }) => at(age, value)).join(" ")}h0`;
        const back = run.map(({ age, base = 0 }) => at(age, base)).reverse();
        group.append(shape("path", { class: "area", d: `${line}L${back.join(" ")}z` }));
        if (run[0].base === undefined) group.append(shape("path", { class: "line", d: line }));
      }
      shapes.push(group);
    }
    if (cursor > 0) shapes.push(shape("path", { class: "cursor", d: `M${-cursor},0v1` }));
    this.svg.replaceChildren(...shapes);
    this.top.textContent = format(top);
    this.end.textContent = cursor > 0 ? `at ${Math.round(cursor)} s ago` : "now";
  }
}

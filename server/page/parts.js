// What the page's scripts share. Text from a user, a model or the server reaches the page only as
// a text node, but for a reply that markdown.js has made safe.

export const find = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// A table's row. A cell may be given as its text.
export function row(...cells) {
  const cellOf = (one) => (one instanceof Node ? one : element("td", "", one));
  return element("tr", "", ...cells.map(cellOf));
}

// A long name is cut short, and the pointer shows all of it.
export function nameCell(tag, name) {
  return Object.assign(element(tag, "name", element("bdi", "", name)), { title: name });
}

// Fills the table in an element, and the note under it.
export function fill(id, items, wordsForNone, rowOf) {
  const MOST_ROWS = 200;
  const table = find(id).querySelector("table");
  table.hidden = items.length === 0;
  table.tBodies[0].replaceChildren(...items.slice(0, MOST_ROWS).map(rowOf));
  const more = items.length > MOST_ROWS ? `And ${whole(items.length - MOST_ROWS)} more.` : "";
  table.nextElementSibling.textContent = table.hidden ? wordsForNone : more;
}

// navigator.clipboard is absent from a page that has come over plain HTTP from another host.
export function copyButton(source) {
  const button = Object.assign(element("button", "quiet", "Copy"), { type: "button" });
  const put = (event) => {
    event.clipboardData.setData("text/plain", source.textContent);
    event.preventDefault();
  };
  button.onclick = () => {
    getSelection().selectAllChildren(source);
    document.addEventListener("copy", put);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", put);
    if (!isCopied) return; // It stays selected, to be copied by hand.
    getSelection().removeAllRanges();
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}

export const color = (index) => `var(--series-${index})`;

const formatter = (options) => {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? format(value) : "–");
};
export const whole = formatter({ maximumFractionDigits: 0 });
export const percent = formatter({ style: "percent" });
const rounded = formatter({ maximumSignificantDigits: 3 });
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
const cents = formatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });

// Prices have no currency. A small sum keeps its first digits, so that it does not look like none.
export const money = (value) => (value > 0 && value < 0.1 ? rounded(value) : cents(value));

export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  return seconds < 1 ? `${rounded(1000 * seconds)} ms` : `${rounded(seconds)} s`;
}

// Paths are relative, so that the page also works under a proxy's prefix. A refusal is thrown, with
// the server's own words, `status` and `code`.
export async function request(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const refusal = new Error(error?.message ?? `the server answered ${response.status}`);
  throw Object.assign(refusal, { status: response.status, code: error?.code });
}

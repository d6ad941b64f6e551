// What the page's scripts share. Text from a user, a model or the server reaches the page only as
// a text node, so none of it is ever read as markup.

export const find = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const formatter = (options) => {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (Number.isFinite(value) ? format(value) : "–");
};
export const whole = formatter({ maximumFractionDigits: 0 });
export const percent = formatter({ style: "percent" });
const rounded = formatter({ maximumSignificantDigits: 3 });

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

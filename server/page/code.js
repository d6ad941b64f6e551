// The chat's request as a command or a program. Both take the key from the environment, so that
// what is copied holds no secret.
import { copyButton, find } from "./parts.js";

const base = new URL("v1", document.baseURI).href;
const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

function curl({ path, body }, hasKey) {
  const words = [`curl ${quoted(`${base}/${path}`)}`, "-H 'Content-Type: application/json'"];
  if (hasKey) words.push('-H "Authorization: Bearer $API_KEY"');
  return [...words, `-d ${quoted(JSON.stringify(body, null, 2))}`].join(" \\\n  ");
}

// The body has only strings, numbers, lists and objects, which Python writes as JSON does.
function python({ path, body }, hasKey) {
  const fields = Object.entries(body).map(([name, value]) => {
    const items = Array.isArray(value) && value.map((item) => `        ${JSON.stringify(item)},\n`);
    return `    ${name}=${items ? `[\n${items.join("")}    ]` : JSON.stringify(value)},`;
  });
  const key = hasKey ? 'os.environ["API_KEY"]' : '"none"';
  return [
    ...(hasKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(base)}, api_key=${key})`,
    `reply = client.${path.replace("/", ".")}.create(`,
    ...fields,
    ")",
    `print(reply.choices[0].${body.messages ? "message.content" : "text"})`,
  ].join("\n");
}

find("snippet").after(copyButton(find("snippet")));

export function showCode(call, hasKey) {
  const write = () => {
    find("snippet").textContent = { curl, python }[find("language").value](call, hasKey);
  };
  find("language").onchange = write;
  find("close-code").onclick = () => find("code").close();
  write();
  find("code").showModal();
}

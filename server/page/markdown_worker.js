// Turns Markdown into HTML, which is not yet safe. Some texts take marked a very long time, so it
// runs here, where it cannot freeze the page.
import "./marked.js";

const { marked } = globalThis;
const skip = () => undefined;

marked.use({
  breaks: true,
  headerIds: false,
  mangle: false,
  // HTML in a reply is shown, and not obeyed.
  tokenizer: { html: skip, tag: skip },
  // A picture would be fetched unasked, and its address can carry the conversation away.
  walkTokens(token) {
    if (token.type !== "image") return;
    token.type = "link";
    token.tokens = [{ type: "text", text: token.text || "picture" }];
  },
});

onmessage = ({ data }) => {
  try {
    postMessage(marked.parse(data));
  } catch {
    postMessage(null); // It is nested too deeply.
  }
};

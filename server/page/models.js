// The models that the key may use, and what each is doing.
import { element, fill, nameCell, percent, row, whole } from "./parts.js";

const KINDS = {
  generator: "Text", embedder: "Embedder", reranker: "Reranker", classifier: "Classifier",
};

// `listed` is the data of /v1/models. An alias is left out if its model is there.
export function withoutAliases(listed) {
  const ids = new Set(listed.map(({ id }) => id));
  return listed.filter(({ alias_of }) => !ids.has(alias_of));
}

// `loads` has the latest figures, by name. An adapter's are among those of its model.
export function drawModels(listed, loads) {
  fill("loaded", withoutAliases(listed), "No model is loaded for this key.", (model) => {
    const { id, root, parent, kind, max_model_len } = model;
    const load = loads?.get(id) ?? {};
    const aliases = listed.filter(({ alias_of }) => alias_of === id).map((alias) => alias.id);
    const facts = [
      parent ? `Adapter of ${parent}` : root !== id && root,
      aliases.length > 0 && `Also called ${aliases.join(", ")}`,
    ];
    const name = nameCell("th", id);
    name.append(...facts.filter(Boolean).map((fact) => element("div", "note", fact)));
    const place = { 0: "In host memory", 1: "On the device" }[load.onDevice] ?? "–";
    return row(
      name,
      element("td", "name", KINDS[kind]),
      whole(max_model_len),
      element("td", "", place),
      whole(load.inFlight),
      whole(load.prompt),
      whole(load.output),
      percent(load.device),
    );
  });
}

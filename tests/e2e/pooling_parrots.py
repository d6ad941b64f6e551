"""Scripted pooling models. A vector of theirs is a hash of all that the engine was asked for."""

import json
import math

from harness import Parrot
from tokenizer_families import train, train_encoder
from tokenizers import Tokenizer

CONTEXT = 96


def write_model(folder, family, pooler):
    description = train_encoder(family) if family == "bert" else train(family)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "parrot.json").write_text(json.dumps(pooler))
    return Tokenizer.from_str(json.dumps(description))


class PoolingParrot(Parrot):
    """`pooler` has the members of parrot.json, and `reference` is the model's tokenizer."""

    def __init__(self, folder, *flags, family="bert", key=None, **pooler):
        self.reference = write_model(folder, family, pooler)
        self.width = pooler["width"]
        flags = ["--served-model-name", "pooler", "--max-model-len", CONTEXT, *flags]
        super().__init__(folder, *flags, key=key)

    def ids(self, text, framed=True):
        return self.reference.encode(text, add_special_tokens=framed).ids

    def vector(self, ids, width=None, second_text=0, unpooled=0, activation=True):
        total = sum(place * (id + 1) for place, id in enumerate(ids, 1))
        total += second_text / 2 + unpooled / 4 + activation / 8
        return [math.sin(total + i) for i in range(width or self.width)]

    def score(self, query, document, most=None):
        """Of a pair as the tokenizer joins it, and cuts it to `most` tokens."""
        if most:
            self.reference.enable_truncation(most)
        pair = self.reference.encode(query, document)
        self.reference.no_truncation()
        return self.vector(pair.ids, second_text=pair.type_ids.index(1))[0]

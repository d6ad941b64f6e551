"""--context-shift, as transformers would do it: the same tokens are dropped from its cache."""

from types import SimpleNamespace

import torch
import transformers
from test_context_shift import BLOCK, CONTEXT
from transformers.models.llama.modeling_llama import rotate_half

KEPT, DROPPED = BLOCK, 2 * BLOCK  # What the default --keep and a shift come to.


def turn(keys, angles):
    """Turns as many of each head's first dimensions as there are angles for."""
    angles = torch.cat([angles, angles])
    turning, rest = keys[..., : len(angles)], keys[..., len(angles) :]
    return torch.cat([turning * angles.cos() + rotate_half(turning) * angles.sin(), rest], -1)


class Shifting:
    """Stands in for a model, and shifts its cache whenever the context is full. State stays."""

    def __init__(self, model, rotates=True):
        self.model, self.device, self.rotates = model, model.device, rotates
        self.config = model.config.get_text_config()
        self.has_state = {"conv", "linear_attention"} & {*getattr(self.config, "layer_types", [])}

    def __call__(self, inputs, logits_to_keep, **_):
        # With no configuration, a window's layer keeps every token too, and its mask hides them.
        cache = transformers.DynamicCache(config=self.config if self.has_state else None)
        logits = [self.model(inputs[:, :CONTEXT], past_key_values=cache).logits]
        for chunk in inputs[:, CONTEXT:].split(DROPPED, dim=1):
            self.shift(cache)
            for tokens in chunk.split(1 if self.has_state else DROPPED, dim=1):
                logits.append(self.model(tokens, past_key_values=cache).logits)
        return SimpleNamespace(logits=torch.cat(logits, 1)[:, -logits_to_keep:])

    def shift(self, cache):
        decoder = self.model.get_decoder()
        rope = getattr(decoder, "rotary_emb", None) or getattr(decoder, "pos_emb", None)
        for layer, kept in zip(decoder.layers, cache.layers):
            if getattr(kept, "keys", None) is None:
                continue
            attention = getattr(layer, "self_attn", None) or layer.mixer
            # MLA's cache has the shared keys in the place of values.
            is_latent = hasattr(attention, "kv_lora_rank")
            keys, values = (kept.values, kept.keys) if is_latent else (kept.keys, kept.values)
            moved = keys[:, :, KEPT + DROPPED :].float()
            if self.rotates and rope and getattr(attention, "use_rope", True):
                own = f"{getattr(attention, 'layer_type', '')}_inv_freq"
                moved = turn(
                    moved, -DROPPED * getattr(rope, own if hasattr(rope, own) else "inv_freq")
                )
            keys = torch.cat([keys[:, :, :KEPT], moved.to(keys.dtype)], 2)
            values = torch.cat([values[:, :, :KEPT], values[:, :, KEPT + DROPPED :]], 2)
            kept.keys, kept.values = (values, keys) if is_latent else (keys, values)

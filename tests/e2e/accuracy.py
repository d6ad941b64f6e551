"""Measures the server's logprobs against those of transformers, on the device under test.
The tests print what they measure, which `pytest -rP` shows."""

import json
from typing import NamedTuple

import harness
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

# Besides the token that stands at a position, this many of the likeliest are compared.
ALTERNATIVES = 5

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# Idle threads of torch's would spin, and take the cores from the server.
torch.set_num_threads(1)
# Otherwise a GPU may round the reference's factors to TF32.
torch.set_float32_matmul_precision("highest")
torch.backends.cudnn.allow_tf32 = False
# cuDNN would compile its attention anew for each length of prompt.
torch.backends.cuda.enable_cudnn_sdp(False)


class Scored(NamedTuple):
    """A run of positions that the server scored. Column 0 is the token that stands there."""

    tokens: list[int]  # From the start of the prompt to the last of the positions.
    candidates: torch.Tensor  # [positions][1 + ALTERNATIVES] ids
    logprobs: torch.Tensor  # The same shape.


class Errors(NamedTuple):
    """Absolute differences from float32's logprobs. The mean alone would hide one bad position."""

    mean: float
    worst: float  # The mean at the worst position.

    def __str__(self):
        return f"{self.mean:.5f} (worst {self.worst:.4f})"

    def within_twice(self, other):
        return self.mean <= 2 * other.mean and self.worst <= 2 * other.worst


def ids_by_spelling(vocabulary):
    """Maps each token of a byte-level vocabulary, as a reply's logprobs spell it, to its id."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ids = {}
    for token, token_id in vocabulary.items():
        data = bytes(map(byte_of.get, token))
        try:
            ids[data.decode()] = token_id
        except UnicodeDecodeError:
            ids["bytes:" + "".join(f"\\x{byte:02x}" for byte in data)] = token_id
    assert len(ids) == len(vocabulary)
    return ids


class Server(harness.Server):
    """Takes a list of prompts of ids, runs them together, and gives a Scored for each."""

    def __init__(self, model, *flags, vocabulary=None, **options):
        if vocabulary is None:
            vocabulary = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
        self.ids = ids_by_spelling(vocabulary)
        self.cached_tokens = 0  # Of the last request.
        super().__init__(model, *flags, **options)

    def score(self, prompts):
        replies = self.logprobs(prompts, echo=True, max_tokens=0)
        runs = [self.read(p[:1], reply, range(1, len(p))) for p, reply in zip(prompts, replies)]
        assert [run.tokens for run in runs] == prompts
        return runs

    def decode(self, prompts, count, temperature=0):
        replies = self.logprobs(prompts, max_tokens=count, temperature=temperature, seed=1)
        return [self.read(p, reply, range(count)) for p, reply in zip(prompts, replies)]

    def logprobs(self, prompts, **fields):
        reply = self.complete(prompts, logprobs=ALTERNATIVES, ignore_eos=True, **fields)
        self.cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert [choice["index"] for choice in reply["choices"]] == list(range(len(prompts)))
        return [choice["logprobs"] for choice in reply["choices"]]

    def read(self, context, logprobs, positions):
        tokens, candidates, values = list(context), [], []
        for i in positions:
            top = sorted(logprobs["top_logprobs"][i].items(), key=lambda pair: -pair[1])
            row = [(logprobs["tokens"][i], logprobs["token_logprobs"][i]), *top[:ALTERNATIVES]]
            candidates.append([self.ids[spelling] for spelling, _ in row])
            values.append([value for _, value in row])
            tokens.append(candidates[-1][0])
        return Scored(tokens, torch.tensor(candidates), torch.tensor(values))


def load(folder, dtype, **changes):
    """The model in `folder`, with `changes` to its configuration."""
    # Widening is exact, and much quicker on a GPU than on the way there.
    stored = "auto" if dtype == torch.float32 else dtype
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=stored, **changes)
    model = model.to(harness.TORCH_DEVICE)
    return model.float() if dtype == torch.float32 else model


@torch.inference_mode()
def distributions(model, run):
    """The model's logprobs of every token at the run's positions, given the server's tokens."""
    inputs = torch.tensor([run.tokens[:-1]], device=model.device)
    logits = model(inputs, logits_to_keep=len(run.candidates), use_cache=False).logits[0]
    return logits.float().log_softmax(-1)


def rescore(model, runs):
    """The model's logprobs of all the runs' candidates."""
    rows = [distributions(model, run).gather(1, run.candidates.to(model.device)) for run in runs]
    return torch.cat(rows).cpu()


def errors(logprobs, exact):
    by_position = (logprobs - exact).abs().mean(-1)
    return Errors(by_position.mean().item(), by_position.max().item())


class Comparison:
    """The server's error on some runs, and that of transformers in bf16 on the very same."""

    def __init__(self, runs, float32_model, bfloat16_model):
        self.runs = runs
        self.served = torch.cat([run.logprobs for run in runs])
        exact = rescore(float32_model, runs)
        self.ours = errors(self.served, exact)
        self.bfloat16 = errors(rescore(bfloat16_model, runs), exact)

    def __str__(self):
        return f"{len(self.served)} tokens: error {self.ours}, transformers' bf16 {self.bfloat16}"

    def passes(self):
        return self.ours.within_twice(self.bfloat16)

    def against(self, other_model):
        """The server's error, if `other_model` were the truth."""
        return errors(self.served, rescore(other_model, self.runs))


def random_prompts(lengths, vocabulary, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocabulary, [n], generator=generator).tolist() for n in lengths]

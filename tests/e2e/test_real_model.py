"""SmolLM2-135M-Instruct, against tokenizers and against transformers in float32.
tests/models has the tests of its replies."""

import accuracy
import pytest
import tokenizers
import torch
import transformers

MEAN_ERROR_LIMIT = 0.08
FLAGS = ["--no-enable-prefix-caching", "--kv-cache-tokens", 16384, "--max-num-seqs", 48]

PASSAGES = [
    "The lighthouse keeper climbed the stairs at dusk, as she had every evening for thirty years. "
    "The lamp no longer needed her, since a machine now turned it on, but she liked to watch the "
    "first beam sweep across the water. Fishing boats were coming home, low and slow, with gulls "
    "behind them. She counted the boats, wrote the number in a book that nobody read, and counted "
    "again. One was missing. She put on her coat and went down to the harbour to ask whose it was.",
    "Water expands when it freezes, because its molecules settle into an open lattice that takes "
    "more room than the liquid does. Ice therefore floats, and a lake freezes from the top down. "
    "The frozen layer shields the water below from the cold air, so that fish can live through the "
    "winter. The same expansion splits rocks and bursts pipes: water seeps into a crack, freezes "
    "overnight, and widens the crack by about 9% each time, until the stone falls apart.",
    'def merge(left, right):\n    """Merges two sorted lists."""\n    result = []\n    i = j = 0\n'
    "    while i < len(left) and j < len(right):\n        if left[i] <= right[j]:\n"
    "            result.append(left[i])\n            i += 1\n        else:\n"
    "            result.append(right[j])\n            j += 1\n"
    "    return result + left[i:] + right[j:]\n\n\nprint(merge([1, 4, 9], [2, 3, 10, 12]))\n",
    "SELECT customer.name, SUM(orders.total) AS spent\nFROM customer\n"
    "JOIN orders ON orders.customer_id = customer.id\nWHERE orders.placed >= '2021-03-01'\n"
    "GROUP BY customer.name\nHAVING SUM(orders.total) > 1250.75\nORDER BY spent DESC;\r\n\r\n"
    '{"name": "kettle", "price": 24.99, "tags": ["kitchen", "steel"],\t"in_stock": true}',
    "Le marché ouvre à sept heures, et les premiers clients arrivent avant le lever du soleil. "
    "Am Nachmittag fährt der Zug über die große Brücke nach Süden. ¿Dónde está la estación? "
    "Сегодня идёт снег, и дети играют во дворе. 今天天气很好，我们去公园散步。"
    "明日は雨が降るでしょう。 오늘은 날씨가 좋다. مرحبا بالعالم 🙂👍🏽",
    "A train leaves at 09:45 and travels 312 km at 96 km/h. How long does the journey take? Divide "
    "the distance by the speed: 312 / 96 = 3.25 hours, which is 3 hours and 15 minutes. So the "
    "train arrives at 13:00. If it stops twice, for 7 minutes each time, it arrives at 13:14, and "
    "its average speed falls to about 89.6 km/h. A ticket costs $0.18 a kilometre, or $56.16.",
    "To make the bread, mix 500 g of flour with 10 g of salt and 7 g of yeast. Add 350 ml of warm "
    "water, and knead for ten minutes, until the dough is smooth. Cover it, and leave it to rise "
    "for two hours. Don't hurry this step; it's where the flavour comes from. Shape the loaf, let "
    "it rise again, and bake it at 230 °C for 35 minutes.\n\n  * Cool it on a rack.\n  * Slice it.",
    "Dear neighbours,\n\nThe water will be turned off on Tuesday from nine until noon, while the "
    "main under the street is repaired. Please fill a kettle the night before, and move any car "
    "that is parked between numbers 12 and 30. When the supply returns, it may run brown for a "
    "minute or two; this is harmless, but let it clear before you wash anything white. If you "
    "need help, or if the work would put somebody's health at risk, tell us by Friday, and we will "
    "bring bottles to your door.\n\nWith thanks for your patience,\nThe residents' committee",
]
QUESTIONS = [
    "Count from 1 to 40, with commas between the numbers.",
    "List the twelve months of the year, one on each line.",
    "Write the multiplication table of 7.",
    "List the days of the week in order, with numbers.",
    "Write a Python function that returns the factorial of n.",
    "Write a Python function that tests whether a number is prime.",
    "Write a C program that prints Hello, World!",
    "Write a minimal HTML page with a title and a heading.",
    "Name the planets of the solar system in order from the Sun.",
    "What is the capital of France, and what is it known for?",
    "Explain what photosynthesis is.",
    "Write the letters of the alphabet, separated by commas.",
    "Repeat this five times: The quick brown fox jumps over the lazy dog.",
    "What is the Pythagorean theorem?",
    "List the first twenty even numbers.",
    "Give three tips for sleeping well.",
]
CHATS = [
    [{"role": "user", "content": PASSAGES[4]}],
    [{"role": "system", "content": "Answer in French."}, {"role": "user", "content": " Why?\n"}],
    [
        {"role": "user", "content": PASSAGES[2]},
        {"role": "assistant", "content": "It merges two lists."},
        {"role": "user", "content": ""},
    ],
]


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))


@pytest.fixture(scope="module")
def render(real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    return lambda chat: tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def reference(real_model):
    return accuracy.load(real_model, torch.float32)


@pytest.fixture(scope="module")
def server(real_model):
    with accuracy.Server(real_model, *FLAGS) as server:
        yield server


def test_token_ids(server, tokenizer):
    for text in [*PASSAGES, *QUESTIONS, "<|im_start|>user\nHello<|im_end|>"]:
        assert server.post("/tokenize", {"prompt": text})["tokens"] == tokenizer.encode(text).ids


def test_rendered_chats(server, render):
    for chat in CHATS:
        assert server.post("/tokenize", {"messages": chat})["tokens"] == render(chat)


def test_prompt_logprobs(server, tokenizer, reference):
    runs = server.score([tokenizer.encode("\n\n".join(PASSAGES)).ids])
    errors = (runs[0].logprobs - accuracy.rescore(reference, runs))[:, 0].abs()
    print(f"prompt logprobs: {len(errors)} tokens, error {errors.mean():.5f}")
    assert len(errors) >= 1000
    assert errors.mean() < MEAN_ERROR_LIMIT

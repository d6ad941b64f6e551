"""SmolVLM-256M-Instruct, against transformers' greedy answers in float32."""

import io

import accuracy  # noqa: F401 (it sets torch up)
import harness
import pytest
import torch
import transformers
from images import oriented, question, save
from PIL import Image, ImageDraw, ImageFont, ImageOps

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MOST_TOKENS = 12
# The least lead, in logprob, of each of the reference's tokens. bf16 could not be held to less.
CLEAR_LEAD = 0.3


def canvas(size, colour):
    image = Image.new("RGB", size, colour)
    return image, ImageDraw.Draw(image)


def circle():
    image, pen = canvas((400, 300), "white")
    pen.ellipse((110, 60, 290, 240), fill="red")
    return save(image)


def sign(word, size, ink, paper):
    image, pen = canvas(size, paper)
    font = ImageFont.load_default(size[1] * 0.6)
    pen.text((size[0] / 2, size[1] / 2), word, fill=ink, font=font, anchor="mm")
    return image


def squares():
    image, pen = canvas((200, 840), "white")
    for top in (70, 350, 630):
        pen.rectangle((30, top, 170, top + 140), fill="blue")
    return save(image.convert("RGBA"), "WEBP", quality=90)


def stored_on_its_side(image):
    return save(image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=oriented(6))


CASES = {
    "a PNG": (circle(), "What color is the circle?"),
    "a JPEG on its side": (
        stored_on_its_side(sign("FERRY", (2400, 590), "black", "yellow")),
        "What word is written?",
    ),
    "a tall WebP with alpha": (squares(), "What color are the squares? Answer in one word."),
    "a palette": (
        save(sign("TEA", (300, 140), "white", "green").quantize(16)),
        "What color is the background? Answer in one word.",
    ),
    "a grey, progressive JPEG": (
        save(sign("4827", (640, 150), "black", "white").convert("L"), "JPEG", progressive=True),
        "What number is written? Answer with the number.",
    ),
}


@pytest.fixture(scope="module")
def folder():
    more_files = ["chat_template.json", "preprocessor_config.json", "processor_config.json"]
    return harness.real_model_folder(MODEL, "PAGODA_TEST_PICTURE_MODEL", more_files)


@pytest.fixture(scope="module")
def server(folder):
    with harness.Server(folder, "--kv-cache-tokens", 8192) as server:
        yield server


@pytest.fixture(scope="module")
def answer(folder):
    """Gives transformers' prompt, its reply, and the least lead of a token of that."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    # torchvision's would fall back from Lanczos to another filter.
    pillows = getattr(
        transformers, "Idefics3ImageProcessorPil", transformers.Idefics3ImageProcessor
    )
    processor.image_processor = pillows.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    model.to(harness.TORCH_DEVICE)

    def ask(file, text):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(images=[[image]], text=[prompt], return_tensors="pt").to(model.device)
        options = {"output_logits": True, "return_dict_in_generate": True}
        output = model.generate(**inputs, do_sample=False, max_new_tokens=MOST_TOKENS, **options)
        ids = inputs["input_ids"][0].tolist()
        best = torch.cat(output.logits).topk(2).values
        return ids, output.sequences[0, len(ids) :].tolist(), (best[:, 0] - best[:, 1]).min().item()

    return processor, ask


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("case", CASES)
def test_tokens_and_answer(server, answer, case):
    processor, ask = answer
    prompt, reply, lead = ask(*CASES[case])
    text = processor.decode(reply, skip_special_tokens=True)
    print(f"{len(prompt)} tokens: {text!r}, with a lead of {lead:.2f}")

    body = {"messages": question(*CASES[case]), "temperature": 0, "max_tokens": MOST_TOKENS}
    assert server.post("/tokenize", body)["tokens"] == prompt
    served = server.post("/v1/chat/completions", body)
    assert served["usage"]["prompt_tokens"] == len(prompt)
    assert served["choices"][0]["message"]["content"] == text
    assert served["usage"]["completion_tokens"] == len(reply)
    assert lead > CLEAR_LEAD, "the question has a near tie"


def test_a_cut_off_or_oversized_image_gets_a_400(server):
    files = {circle()[:-200]: "cut off", save(Image.new("1", (9000, 9000))): "81000000 pixels"}
    for file, message in files.items():
        reply = server.request("POST", "/v1/chat/completions", {"messages": question(file)})
        assert message in reply.error(400)["message"]
    server.assert_unharmed()

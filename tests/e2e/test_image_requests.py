"""What a client sees of images: their tokens, their limits and their refusals."""

import base64
import shutil

import harness
import image_models
import pytest
from image_models import IMAGE_TOKEN
from images import data_url, draw, part, question, save
from PIL import Image, ImageOps
from test_image_files import deep, png_of

# Its tiles cost far more than their rows: an image is 17 tiles, of 16 layers and 4 rows each.
FAMILY = image_models.smolvlm("smolvlm", 8, 64, merge=4, longest=256, num_hidden_layers=16)
PICTURE = save(draw(50, 50))
ROWS, TILE_BYTES = 17 * 4, 17 * 64 * 64 * 3
STEP_ROWS = 16
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return image_models.write(FAMILY, tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def module_server(folder):
    flags = ["--max-num-batched-tokens", STEP_ROWS, "--max-num-seqs", 4, "--threads", 1]
    flags += ["--limit-mm-per-prompt", 8, "--max-picture-pixels", 1_000_000]
    flags += ["--max-picture-memory", 9 * TILE_BYTES, "--kv-cache-tokens", 65536]
    with harness.Server(folder, *flags) as server:
        yield server


def text_of(server, messages, **fields):
    tokens = server.post("/tokenize", {"messages": messages, **fields})["tokens"]
    return server.post("/detokenize", {"tokens": tokens})["prompt"]


def test_images_stand_where_their_parts_do(server):
    wide = save(draw(60, 10))
    first, second = (tiles.text for tiles in FAMILY.tiles([PICTURE, wide]))
    messages = [
        {"role": "system", "content": "Look"},
        *question("a", "b", PICTURE, "c"),
        {"role": "assistant", "content": ""},
        {"role": "tool", "content": [{"type": "image_url", "image_url": data_url(wide)}]},
    ]
    whole = f"system: Look<|end|>\nuser: a\nb{first}c<|end|>\nassistant: <|end|>\ntool: {second}"
    assert text_of(server, messages) == whole + "<|end|>\nassistant:"
    assert text_of(server, messages, continue_final_message=True) == whole


def test_responses_take_pictures_in_messages_and_results(server):
    parts = [
        {"type": "input_text", "text": "a"},
        {"type": "input_image", "image_url": data_url(PICTURE)},
    ]
    items = [{"role": "user", "content": parts}, {"type": "function_call_output", "output": parts}]
    (asked,) = question("a", PICTURE)
    fields = {"max_tokens": 4, "temperature": 0}
    chat = server.post(CHAT, {"messages": [asked, asked | {"role": "tool"}], **fields})
    response = server.post("/v1/responses", {"input": items, **fields})
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"] > 2 * ROWS
    parts[1]["image_url"] = data_url(PICTURE[:60])
    assert server.request("POST", "/v1/responses", {"input": items}).error(400)["param"] == "input"


def test_a_prompt_with_images_can_be_scored_but_not_cut(server):
    body = {"messages": question("a", PICTURE, "b"), "max_tokens": 1, "prompt_logprobs": 0}
    first, again = (server.post(CHAT, body) for _ in range(2))
    assert len(first["prompt_logprobs"]) == first["usage"]["prompt_tokens"]
    assert first["prompt_logprobs"] == again["prompt_logprobs"]
    cut = server.request("POST", CHAT, body | {"truncate_prompt_tokens": 5})
    assert cut.error(400)["param"] == "truncate_prompt_tokens"


def test_a_message_that_spells_the_token_stays_text(server):
    body = {"messages": question("<image>", PICTURE, "<image>"), "max_tokens": 1}
    tokens = server.post("/tokenize", body)["tokens"]
    assert tokens.count(IMAGE_TOKEN) == ROWS
    assert server.post(CHAT, body)["usage"]["prompt_tokens"] == len(tokens)


def test_a_data_url_as_tools_write_it(server):
    """`base64` breaks its lines, and many a client guesses the media type."""
    data = base64.encodebytes(PICTURE).decode()
    heads = ["data:image/jpeg;base64,", "DATA:;BASE64,", "data:image/png;name=a.png;base64,"]
    server.post(CHAT, {"messages": question(PICTURE), "max_tokens": 1})
    for head, ending in zip(heads, ["\n", "\r\n", ""]):
        body = {"messages": with_url(head + data.replace("\n", ending)), "max_tokens": 1}
        # Only the very same file would hit.
        assert server.post(CHAT, body)["usage"]["prompt_tokens_details"]["cached_tokens"] > ROWS


def test_ink_on_a_clear_background_and_a_gif_are_seen_as_ink_on_white(server):
    ink = draw(40, 30).convert("1").convert("L")
    clear = Image.merge("LA", [Image.new("L", ink.size), ImageOps.invert(ink)])
    film = save(ink, "GIF", save_all=True, append_images=[ImageOps.invert(ink)])

    def reply(file):
        body = {"messages": question(file), "max_tokens": 2, "logprobs": True, "temperature": 0}
        return server.post(CHAT, body)["choices"]

    assert reply(save(clear)) == reply(film) == reply(save(ink)) != reply(save(clear.convert("L")))


def test_a_folder_without_the_processors_settings_serves_text_alone(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "processor_config.json").unlink()
    with harness.Server(tmp_path, "--threads", 1, "--kv-cache-tokens", 256) as server:
        server.post(CHAT, {"messages": question("Hello"), "max_tokens": 1})
        error = server.request("POST", CHAT, {"messages": question(PICTURE)}).error(400)
        assert "takes no pictures" in error["message"]


def test_choices_share_an_image(server):
    body = {"messages": question(PICTURE), "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    alone = server.post(CHAT, body | {"cache_salt": "alone"})
    three = server.post(CHAT, body | {"cache_salt": "three", "n": 3})
    assert [c["message"] for c in three["choices"]] == [alone["choices"][0]["message"]] * 3
    assert three["usage"]["prompt_tokens"] == alone["usage"]["prompt_tokens"]


def with_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


REFUSALS = {
    "picture 0: the server fetches no URL": with_url("https://pictures.invalid/ferry.png"),
    "part 0: image_url.url must be a string": with_url(None),
    'must have ";base64,"': with_url("data:image/png,%89PNG"),
    "picture 0: PNG: the file is cut off": with_url(data_url(PICTURE[:301]).rstrip("=")),
    "fetches no URL": with_url("pictures/ferry00"),
    "is empty, cut off or not": with_url(data_url(PICTURE)[:-40] + "*!*!"),
    "picture 1: PNG: the file is cut off": question(PICTURE, PICTURE[:-100]),
    "picture 0: JPEG: the file is cut off": question(save(draw(50, 50), "JPEG")[:-100]),
    "there are 9 pictures, and a request may have 8": question(*[PICTURE] * 9),
    # These two have no such pixels, so a decoder would have said otherwise.
    "have 900000000 pixels": question(png_of(deep(1), size=(30000, 30000))),
    "1280000 pixels, and a request may have 1000000": question(
        *[png_of(deep(1), size=(800, 800))] * 2
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(server, message):
    error = server.request("POST", CHAT, {"messages": REFUSALS[message], "stream": True}).error(400)
    assert message in error["message"] and error["param"] == "messages"


def test_an_image_counts_against_the_context_before_it_is_decoded(server):
    body = {"messages": question(png_of(deep(1), size=(50, 50))), "max_tokens": 1}
    assert "picture 0: PNG: " in server.request("POST", CHAT, body).error(400)["message"]
    body["messages"][0]["content"].append({"type": "text", "text": "1" * (32768 - ROWS)})
    assert server.request("POST", CHAT, body).error(400)["code"] == "context_length_exceeded"


def test_a_template_that_leaves_images_out(folder, tmp_path):
    (tmp_path / "text.jinja").write_text("{{ messages[0].content[0].text }}")
    with harness.Server(folder, "--chat-template", tmp_path / "text.jinja") as server:
        error = server.request("POST", CHAT, {"messages": question("a", PICTURE)}).error(400)
        assert "made a place for 0" in error["message"]


def test_a_model_with_no_encoder_says_so(parrot):
    body = {"messages": [{"role": "user", "content": [part(PICTURE)]}]}
    error = parrot.request("POST", CHAT, body).error(400)
    assert "this model takes no pictures" in error["message"]
    assert error["code"] == "unsupported_parameter"


def many(seed, count=8):
    return question(*(save(draw(50, 50, seed + i)) for i in range(count)))


def endless(server, messages):
    body = {"messages": messages, "ignore_eos": True, "max_tokens": 30000}
    return server.send("POST", CHAT, body)


def test_a_stream_goes_on_while_images_are_encoded(server):
    """Their prompt takes some 50 steps, and their layers two thousand."""
    names = ["pagoda_requests_in_flight", "vllm:time_to_first_token_seconds_count"]
    names += ["vllm:generation_tokens_total"]
    begun = server.metric(names[1]) + 1
    stream = endless(server, question("Go on"))
    harness.wait_until(lambda: server.metric(names[1]) == begun, "the stream begins")
    asking = server.send("POST", CHAT, {"messages": many(100), "max_tokens": 1})
    seen = []  # The stream's tokens, at moments between the request and its first token.

    def is_answered():
        in_flight, first_tokens, tokens = server.metrics(*names)
        seen.extend([tokens] if (in_flight, first_tokens) == (2, begun) else [])
        return first_tokens > begun

    harness.wait_until(is_answered, "the pictures are answered")
    assert asking.getresponse().status == 200
    asking.close()
    stream.close()
    assert seen[-1] - seen[0] > 4 * 8 * ROWS / STEP_ROWS


def test_a_hang_up_amid_encoding_leaves_nothing_behind(server):
    body = {"messages": question(PICTURE), "max_tokens": 1, "logprobs": True, "temperature": 0}
    before = server.post(CHAT, body | {"cache_salt": "before"})
    leaving = endless(server, many(200))
    server.wait_for_requests(1)
    leaving.close()
    server.wait_until_idle()
    assert server.post(CHAT, body | {"cache_salt": "after"})["choices"] == before["choices"]


def test_decoded_images_have_a_limit_in_memory(server):
    holding = endless(server, many(300))
    server.wait_for_requests(1)
    body = {"messages": many(400, count=2), "max_tokens": 1}
    error = server.request("POST", CHAT, body).error(429)
    assert error["code"] == "queue_full" and "max_picture_memory" in error["message"]
    holding.close()
    server.wait_until_idle()
    server.post(CHAT, body)

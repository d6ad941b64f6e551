"""Tiles and tokens, against those of transformers' processors."""

import dataclasses
import io

import harness
import image_models
import pytest
import torch
import transformers
from image_models import gemma3, gemma4, gemma4_unified, lfm2_vl, qwen3_5, smolvlm
from images import draw, oriented, question, save
from PIL import Image, ImageOps

# Among them are ties in rounding, and each side of every threshold.
SIZES = [(1, 1), (400, 300), (301, 403), (64, 64), (48, 80), (112, 16), (127, 128), (129, 31)]
SIZES += [(700, 3), (5, 900), (224, 224), (330, 110), (97, 290), (160, 144), (176, 144)]


def changed(family, **settings):
    return dataclasses.replace(family, settings=family.settings | settings)


SMOLVLM = smolvlm("idefics3", patch=8, tile=64, merge=2, longest=256)
LFM2 = lfm2_vl({"tile_size": 128, "min_image_tokens": 4, "max_image_tokens": 12})
CASES = {
    "SmolVLM as published": (smolvlm("idefics3", 16, 512, 4, longest=2048), [(400, 300)]),
    "SmolVLM": (SMOLVLM, SIZES),
    "SmolVLM in one tile": (changed(SMOLVLM, size={"longest_edge": 50}), SIZES[:4]),
    "SmolVLM unsplit": (changed(SMOLVLM, do_image_splitting=False, resample=3), SIZES[:4]),
    "SmolVLM bilinear": (changed(SMOLVLM, resample=2), SIZES[:4]),
    "SmolVLM2": (smolvlm("smolvlm", 14, 114, 4, longest=301), SIZES[:4]),
    "LFM2-VL as published": (lfm2_vl({}), [(400, 300), (700, 640), (1100, 760), (20, 20)]),
    "LFM2-VL": (LFM2, SIZES),
    "LFM2-VL with no overview": (changed(LFM2, use_thumbnail=False, resample=3), SIZES[:4]),
    "LFM2-VL unsplit": (changed(LFM2, do_image_splitting=False), SIZES[:4]),
    "Qwen3.5 as published": (qwen3_5(64, 16384), [(400, 300), (1100, 760), (20, 20)]),
    "Qwen3.5": (qwen3_5(4, 12), [size for size in SIZES if max(size) < 200 * min(size)]),
    "Gemma 3 as published": (gemma3(14, 896, 256), [(400, 300), (1100, 960)]),
    "Gemma 3": (gemma3(), SIZES),
    "Gemma 4 as published": (gemma4(280, 16), [(400, 300), (1100, 760), (2900, 7)]),
    "Gemma 4": (gemma4(), SIZES),
    "Gemma 4 unified": (gemma4_unified(), SIZES[:4]),
}


def gemma_processor(family, tokenizer):
    if family.name == "gemma3":
        resizer = transformers.Gemma3ImageProcessor(**family.settings)
        rows = family.config["mm_tokens_per_image"]
        return transformers.Gemma3Processor(resizer, tokenizer, image_seq_length=rows)
    kind = "Gemma4Unified" if family.name == "gemma4_unified" else "Gemma4"
    sound, resizer, videos, processor = (
        getattr(transformers, kind + part)
        for part in ["AudioFeatureExtractor", "ImageProcessor", "VideoProcessor", "Processor"]
    )
    return processor(sound(), resizer(**family.settings), tokenizer, videos())


def processor_of(family, folder):
    """Gives the text for an image, and the model's inputs."""
    image_models.write_tokenizer(family, folder)
    names = dict(zip(["image_token", "boi_token", "eoi_token"], [family.token, *family.marks]))
    names |= dict.fromkeys(["audio_token", "boa_token", "eoa_token", "pad_token"], "<other>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), **names if family.is_gemma else {}
    )
    if family.is_gemma:
        processor = gemma_processor(family, tokenizer)
    elif family.name == "lfm2_vl":
        resizer = transformers.Lfm2VlImageProcessor(**family.settings)
        processor = transformers.Lfm2VlProcessor(resizer, tokenizer)
    elif family.name == "qwen3_5":
        resizer = transformers.Qwen2VLImageProcessor(**family.settings)
        videos = transformers.Qwen3VLVideoProcessor()
        processor = transformers.Qwen3VLProcessor(resizer, tokenizer, videos)
    else:
        kind = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[family.name]
        # Without Pillow, they would fall back from Lanczos to another filter.
        resizer = getattr(transformers, f"{kind}ImageProcessorPil")(**family.settings)
        vision = family.config["vision_config"]
        rows = (vision["image_size"] // vision["patch_size"] // family.config["scale_factor"]) ** 2
        processor = transformers.Idefics3Processor(resizer, tokenizer, image_seq_len=rows)

    def process(*images, text=family.marker):
        inputs = processor(images=[list(images)], text=[text], return_tensors="pt")
        return tokenizer.decode(inputs["input_ids"][0]), inputs

    return process


@pytest.mark.parametrize("case", CASES)
def test_tiles_and_tokens(case, tmp_path):
    family, sizes = CASES[case]
    process = processor_of(family, tmp_path)
    files = [save(draw(*size)) for size in sizes] + [save(draw(90, 40), exif=oriented(6))]
    # torchvision has coarser weights than Pillow, so each axis may be a level off.
    most_levels = 2 if family.name in ("lfm2_vl", "qwen3_5") or family.is_gemma else 0
    for file, tiles in zip(files, family.tiles(files)):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        text, expected = process(image)
        if tiles.error is not None:
            # It is over the processor's own limit.
            assert "too narrow" in tiles.error
            key, most = ("spatial_shapes", 64) if family is LFM2 else ("image_grid_thw", 48)
            assert expected[key].prod(1).max() > most, image.size
            continue
        assert tiles.text == text, image.size
        inputs = image_models.inputs_of(family, tiles.pixels)
        values = expected["pixel_values"]
        if family.name == "lfm2_vl":
            assert torch.equal(inputs["spatial_shapes"], expected["spatial_shapes"]), image.size
            values = values[:, : inputs["pixel_values"].shape[1]]
        deviation = torch.tensor(family.settings.get("image_std", [1]))
        if "image_position_ids" in inputs:
            assert torch.equal(inputs["image_position_ids"], expected["image_position_ids"])
        spread = {"lfm2_vl": deviation.repeat(256), "qwen3_5": deviation.repeat_interleave(512)}
        deviation = spread.get(family.name, deviation[:, None, None])
        levels = ((inputs["pixel_values"] - values).abs() * deviation * 255).round()
        assert levels.max() <= most_levels and levels.mean() < 0.05, image.size


def test_the_lines_around_gemma_3s_pictures_share_tokens_with_the_text(tmp_path):
    family, sizes = gemma3(), [(40, 30), (20, 70)]
    family.marks += ("\n\n\n",)
    process = processor_of(family, image_models.write(family, tmp_path))
    text = f"user: One\n{family.marker}{family.marker}\nTwo<|end|>\nassistant:"
    expected = process(*(draw(*size) for size in sizes), text=text)[1]["input_ids"][0].tolist()
    assert expected.count(image_models.IMAGE_TOKEN + 3) == 3  # Three newlines.
    files = [save(draw(*size)) for size in sizes]
    with harness.Server(tmp_path) as server:
        reply = server.post("/tokenize", {"messages": question("One\n", *files, "\nTwo")})
        assert reply["tokens"] == expected
        # A user's spelling of the marker is only text.
        reply = server.post("/tokenize", {"messages": question(family.marker, files[0])})
        assert reply["tokens"].count(image_models.IMAGE_TOKEN + 1) == 1

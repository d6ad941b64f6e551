"""Matrices of random codes, as each method of quantisation stores them, and what other programs
unpack those to. A method gives `config`, `draw` for one matrix's tensors, and `unpack`."""

import json
import math
from dataclasses import dataclass

import safetensors.torch
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FP4_DEVIATION = 3


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def random_words(rows, columns):
    return random_bytes(rows, 4 * columns).view(torch.int32)


def random_scales(shape, inputs, deviation, dtype=torch.float16):
    """For codes of that deviation, so that a product is as large as its inputs."""
    return ((0.5 + torch.rand(shape)) / deviation / inputs**0.5).to(dtype)


def random_powers(shape, inputs):
    middle = 127 - round(math.log2(FP4_DEVIATION * inputs**0.5))
    return torch.randint(middle - 2, middle + 2, shape, dtype=torch.uint8)


def random_zero_points(shape, bits):
    """Counted from the middle code."""
    return torch.randint(-(2**bits) // 4, 2**bits // 4, shape, dtype=torch.int8)


@dataclass
class Awq:
    group: int = 128

    @property
    def config(self):
        fields = {"bits": 4, "group_size": self.group, "zero_point": True, "version": "gemm"}
        return {"quant_method": "awq", "modules_to_not_convert": None} | fields

    def draw(self, outputs, inputs):
        groups = inputs // self.group
        return {
            "qweight": random_words(inputs, outputs // 8),
            "qzeros": pack_to_int32(random_zero_points((groups, outputs), 4), 4),
            "scales": random_scales((groups, outputs), inputs, 5),
        }

    def unpack(self, tensors):
        codes, zeros = AutoAWQConverter.unpack_awq(tensors["qweight"], tensors["qzeros"], 4)
        codes, zeros = AutoAWQConverter.reverse_awq_order(codes, zeros, 4)
        zeros, scales = (x.repeat_interleave(self.group, 0) for x in (zeros, tensors["scales"]))
        return (((codes & 15) - (zeros & 15)) * scales.float()).T


@dataclass
class Gptq:
    bits: int = 4
    group: int = 128
    desc_act: bool = False
    version: int = 1

    @property
    def config(self):
        fields = {"bits": self.bits, "group_size": self.group, "desc_act": self.desc_act}
        fields |= {"checkpoint_format": "gptq_v2"} if self.version == 2 else {}
        return {"quant_method": "gptq", "sym": False, "damp_percent": 0.01} | fields

    def draw(self, outputs, inputs):
        size = self.group if self.group > 0 else inputs
        groups = torch.arange(inputs, dtype=torch.int32) // size
        shape = (math.ceil(inputs / size), outputs)
        if self.desc_act:  # Matrices that take one input have one order.
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
        zeros = random_zero_points(shape, self.bits) - int(self.version == 1)
        return {
            "qweight": random_words(inputs * self.bits // 32, outputs),
            "qzeros": pack_to_int32(zeros, self.bits),
            "scales": random_scales(shape, inputs, 2**self.bits / 3),
            "g_idx": groups,
        }

    def unpack(self, tensors):
        groups, scales = tensors["g_idx"].long(), tensors["scales"].float()
        shape = (len(groups), scales.shape[1])
        codes = unpack_from_int32(tensors["qweight"], self.bits, shape, packed_dim=0)
        zeros = unpack_from_int32(tensors["qzeros"], self.bits, scales.shape).int()
        return ((codes - (zeros + int(self.version == 1))[groups]) * scales[groups]).T


def compressed_config(layout, weights):
    group = {"targets": ["Linear"], "weights": weights.model_dump(mode="json"), "format": layout}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "quantization_status": "compressed",
    }


@dataclass
class CompressedIntegers:
    bits: int = 4
    group: int | str = 128  # Or a strategy.
    symmetric: bool = True
    layout: str = "pack-quantized"
    actorder: bool = False

    @property
    def weights(self):
        kind = {"strategy" if isinstance(self.group, str) else "group_size": self.group}
        return QuantizationArgs(num_bits=self.bits, symmetric=self.symmetric, **kind)

    @property
    def config(self):
        config = compressed_config(self.layout, self.weights)
        if self.actorder:
            config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        return config

    def run(self, action, tensors):
        compressor = BaseCompressor.get_value_from_registry(self.layout)
        scheme = QuantizationScheme(targets=["Linear"], weights=self.weights)
        return getattr(compressor, action)(tensors, scheme)

    def draw(self, outputs, inputs):
        shapes = {"tensor": (1,), "channel": (outputs, 1)}
        shape = shapes.get(self.group) or (outputs, inputs // self.group)
        scales = random_scales(shape, inputs, 2**self.bits / 5, torch.bfloat16)
        tensors = {"weight": torch.randn(outputs, inputs) / inputs**0.5, "weight_scale": scales}
        if not self.symmetric:
            tensors["weight_zero_point"] = random_zero_points(shape, self.bits)
        tensors = self.run("compress", tensors)
        if self.actorder:
            tensors["weight_g_idx"] = Gptq(4, self.group, True).draw(8, inputs)["g_idx"]
        return tensors

    def unpack(self, tensors):
        tensors = tensors | {"weight_scale": tensors["weight_scale"].float()}
        if not self.actorder:
            return self.run("decompress", tensors)["weight"]
        # The package no longer reads weight_g_idx.
        codes = unpack_from_int32(tensors["weight_packed"], self.bits, tensors["weight_shape"])
        return codes * tensors["weight_scale"][:, tensors["weight_g_idx"].long()]


def unpack_fp4(codes, scales):
    levels = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
    return levels * scales.repeat_interleave(levels.shape[1] // scales.shape[1], 1)


def draw_nvfp4(outputs, inputs):
    """The codes, their groups' scales, and the matrix's."""
    scales = (50 + 300 * torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
    overall = random_scales((), inputs, 200 * FP4_DEVIATION, torch.float32)
    return random_bytes(outputs, inputs // 2), scales, overall


class CompressedNvfp4:
    config = compressed_config(
        "nvfp4-pack-quantized",
        QuantizationArgs(num_bits=4, type="float", strategy="tensor_group", group_size=16),
    )

    def draw(self, outputs, inputs):
        codes, scales, overall = draw_nvfp4(outputs, inputs)
        return {
            "weight_packed": codes,
            "weight_scale": scales,
            "weight_global_scale": 1 / overall.reshape(1),
            "input_global_scale": torch.ones(1),
        }

    def unpack(self, tensors):
        scales = tensors["weight_scale"].float() / tensors["weight_global_scale"]
        return unpack_fp4(tensors["weight_packed"], scales)


class CompressedMxfp4:
    config = compressed_config(
        "mxfp4-pack-quantized", QuantizationArgs(num_bits=4, type="float", group_size=32)
    )

    def draw(self, outputs, inputs):
        scales = random_powers((outputs, inputs // 32), inputs)
        return {"weight_packed": random_bytes(outputs, inputs // 2), "weight_scale": scales}

    def unpack(self, tensors):
        scales = decompress_mx_scale(tensors["weight_scale"]).float()
        return unpack_fp4(tensors["weight_packed"], scales)


class ModelOptNvfp4:
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}  # noqa: RUF012

    def draw(self, outputs, inputs):
        names = ["weight", "weight_scale", "weight_scale_2"]
        return dict(zip(names, draw_nvfp4(outputs, inputs))) | {"input_scale": torch.tensor(1.0)}

    def unpack(self, tensors):
        scales = tensors["weight_scale"].float() * tensors["weight_scale_2"]
        return unpack_fp4(tensors["weight"], scales)


class BlockFp8:
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}  # noqa: RUF012

    def draw(self, outputs, inputs):
        shape = (math.ceil(outputs / 128), math.ceil(inputs / 128))
        codes = (60 * torch.randn(outputs, inputs)).to(torch.float8_e4m3fn)
        return {
            "weight": codes,
            "weight_scale_inv": random_scales(shape, inputs, 60, torch.float32),
        }

    def unpack(self, tensors):
        codes, scales = tensors["weight"].float(), tensors["weight_scale_inv"]
        return codes * torch.kron(scales, torch.ones(128, 128))[: len(codes), : codes.shape[1]]


class GptOss:
    """Four experts share the outputs. Its tensors' endings have no dot before them."""

    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}  # noqa: RUF012

    def draw(self, outputs, inputs):
        shape = (4, outputs // 4, inputs // 32)
        return {"_blocks": random_bytes(*shape, 16), "_scales": random_powers(shape, inputs)}

    def unpack(self, tensors):
        experts = convert_moe_packed_tensors(tensors["_blocks"], tensors["_scales"])
        return experts.transpose(1, 2).flatten(0, 1).float().cpu()


def name_tensors(stem, tensors):
    return {
        f"{stem}{'' if ending[0] == '_' else '.'}{ending}": tensor.contiguous()
        for ending, tensor in tensors.items()
    }


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))

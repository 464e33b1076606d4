"""Writes weight-only checkpoints of random codes in each tool's packing, with no code of the loader's."""

import copy
from dataclasses import dataclass

import torch

from support.checkpoints import FP8, edit_config, read_tensors, save_tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_SPREAD = 0.08  # of the weights


def words(values, bits, axis, order=range(8)):
    """int32, with the first value in the lowest bits. Place i of a word holds its value number `order[i]`."""
    values, per_word = values.long().movedim(axis, -1), 32 // bits
    values = torch.nn.functional.pad(values, (0, -values.shape[-1] % per_word)).unflatten(-1, (-1, per_word))
    return sum(values[..., order[place]] << bits * place for place in range(per_word)).int().movedim(-1, axis)


@dataclass(frozen=True)
class Integers:
    tool: str  # ct, awq, gptq, gptq_v2 or gptqmodel
    bits: int = 4
    group: int = 32  # -1 for a whole row
    symmetric: bool = True
    shuffled: bool = False

    @property
    def config(self):
        if self.tool == "ct":
            weights = {"type": "int", "num_bits": self.bits, "symmetric": self.symmetric}
            weights |= {"strategy": "group", "group_size": self.group} if self.group > 0 else {"strategy": "channel"}
            return compressed("pack", weights | {"actorder": "group" if self.shuffled else None})
        common = {"bits": self.bits, "group_size": self.group}
        if self.tool == "awq":
            return {"quant_method": "awq", **common, "version": "gemm", "zero_point": not self.symmetric}
        own = {"gptq_v2": {"checkpoint_format": "gptq_v2"}, "gptqmodel": {"meta": {"quantizer": ["gptqmodel:2.2"]}}}
        flags = {"sym": self.symmetric, "desc_act": self.shuffled}
        return {"quant_method": "gptq", **common, **flags, **own.get(self.tool, {})}

    def draw(self, count, depth):
        """A layer's tensors, and the weight that they stand for."""
        g_idx, top = torch.arange(depth) // (self.group if self.group > 0 else depth), 1 << self.bits
        shape = count, int(g_idx[-1]) + 1
        zeros = torch.full(shape, top // 2) if self.symmetric else torch.randint(top, shape)
        scales = ((torch.rand(shape) + 0.5) * 3 * _SPREAD / top).half()
        g_idx = g_idx[torch.randperm(depth)] if self.shuffled else g_idx
        codes = torch.randint(top, (count, depth))
        return self.pack(codes, scales, zeros, g_idx), (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]

    def pack(self, codes, scales, zeros, g_idx):
        if self.tool == "ct":
            tensors = {"weight_packed": words(codes, self.bits, 1), "weight_shape": torch.tensor(codes.shape)}
            tensors |= {} if self.symmetric else {"weight_zero_point": words(zeros, self.bits, 0)}
            return tensors | {"weight_scale": scales} | ({"weight_g_idx": g_idx.int()} if self.shuffled else {})
        if self.tool == "awq":
            qweight, qzeros = (words(each.t(), 4, 1, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
            return {"qweight": qweight, "qzeros": qzeros, "scales": scales.t()}
        qzeros = words((zeros.t() - 1) % (1 << self.bits) if self.tool == "gptq" else zeros.t(), self.bits, 1)
        if self.tool == "gptqmodel":
            qzeros -= words(torch.ones(32 // self.bits), self.bits, 0)
        return {"qweight": words(codes.t(), self.bits, 0), "qzeros": qzeros, "scales": scales.t(), "g_idx": g_idx.int()}


@dataclass(frozen=True)
class Fp4:
    tool: str  # ct or modelopt
    group: int = 16  # 32 for MXFP4
    has_inputs: bool = False

    @property
    def config(self):
        if self.tool == "modelopt":
            algorithm = "NVFP4" if self.has_inputs else "W4A16_NVFP4"
            return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16}
        name, strategy = ("nvfp4", "tensor_group") if self.group == 16 else ("mxfp4", "group")
        weights = {"type": "float", "num_bits": 4, "strategy": strategy, "group_size": self.group}
        return compressed(f"{name}-pack", weights, weights | {"dynamic": "local"} if self.has_inputs else None)

    def draw(self, count, depth):
        codes, shape = torch.randint(16, (count, depth)), (count, -(-depth // self.group))
        pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
        if self.group == 32:
            exponents = torch.randint(-7, -4, shape)
            tensors, scales = {"weight_packed": pairs, "weight_scale": (exponents + 127).byte()}, 2.0**exponents
        else:
            stored, divisor = (torch.rand(shape) * 200 + 100).to(FP8), 2.0 ** torch.randint(13, 15, (1,))
            if self.tool == "ct":
                tensors, input_name = {"weight_packed": pairs, "weight_global_scale": divisor}, "input_global_scale"
            else:
                tensors, input_name = {"weight": pairs, "weight_scale_2": 1 / divisor[0]}, "input_scale"
            tensors |= {"weight_scale": stored} | ({input_name: torch.tensor(3.0)} if self.has_inputs else {})
            scales = stored.float() / divisor
        return tensors, E2M1[codes] * scales[:, torch.arange(depth) // self.group]


@dataclass(frozen=True)
class Bytes:
    """8-bit codes that are not packed."""

    config: dict
    block: tuple  # the rows and columns that share a scale
    dtype: torch.dtype = FP8
    scale_name: str = "weight_scale"

    def draw(self, count, depth):
        codes = (torch.randn(count, depth) * 40).clamp(-128, 127).to(self.dtype)
        rows, columns = (torch.arange(size) // step for size, step in zip((count, depth), self.block, strict=True))
        scales = (torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1) + 0.5) * _SPREAD / 40
        return {"weight": codes, self.scale_name: scales}, codes.float() * scales[rows][:, columns]


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "format": f"{format}-quantized", "weights": weights, "input_activations": inputs}
    fields = {"format": group["format"], "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", **fields}


def _unpacked(kind, strategy, **more):
    return compressed(kind, {"type": kind, "num_bits": 8, "strategy": strategy, **more})


_ALL = 1 << 20
_FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": None, "weight_block_size": [64, 64]}
_QUARK = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}, "input_tensors": None}

PACKINGS = {
    "ct_int4": Integers("ct"),
    "ct_int4_zeros": Integers("ct", group=64, symmetric=False),
    "ct_int4_rows": Integers("ct", group=-1, symmetric=False),
    "ct_int4_shuffled": Integers("ct", symmetric=False, shuffled=True),
    "ct_int8": Integers("ct", 8, 128),
    "ct_int8_zeros": Integers("ct", 8, symmetric=False),
    "gptq": Integers("gptq", group=128),
    "gptq_zeros": Integers("gptq", symmetric=False),
    "gptq_odd_groups": Integers("gptq", group=24, symmetric=False),
    "gptq_rows": Integers("gptq", group=-1),
    "gptq_shuffled": Integers("gptq", group=64, symmetric=False, shuffled=True),
    "gptq_int8": Integers("gptq", 8, symmetric=False),
    "gptq_v2": Integers("gptq_v2", symmetric=False),
    "gptqmodel": Integers("gptqmodel", symmetric=False),
    "gptqmodel_int8": Integers("gptqmodel", 8, symmetric=False),
    "awq": Integers("awq", symmetric=False),
    "awq_symmetric": Integers("awq", group=128),
    "ct_nvfp4": Fp4("ct", has_inputs=True),
    "ct_nvfp4a16": Fp4("ct"),
    "ct_mxfp4": Fp4("ct", 32),
    "modelopt_nvfp4": Fp4("modelopt", has_inputs=True),
    "modelopt_nvfp4a16": Fp4("modelopt"),
    "ct_fp8_rows": Bytes(_unpacked("float", "channel"), (1, _ALL)),
    "ct_fp8_groups": Bytes(_unpacked("float", "group", group_size=64), (1, 64)),
    "ct_int8_unpacked": Bytes(_unpacked("int", "channel"), (1, _ALL), torch.int8),
    "fp8_blocks": Bytes(_FP8_BLOCKS, (64, 64), scale_name="weight_scale_inv"),
    "quark_fp8": Bytes({"quant_method": "quark", "global_quant_config": _QUARK}, (_ALL, _ALL)),
}


def write(folder, model, packing, config=None, ignore=("lm_head",), shards=1):
    """Returns a plain model with the checkpoint's weights. `packing` may be a function of a layer's name."""
    (model := copy.deepcopy(model).requires_grad_(False)).save_pretrained(folder)
    tensors = read_tensors(folder)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and not any(part in name for part in ignore):
            stored, layer.weight.data = (packing(name) if callable(packing) else packing).draw(*layer.weight.shape)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": tensor for key, tensor in stored.items()}
    save_tensors(folder, tensors, shards)
    edit_config(folder, lambda fields: fields.update(quantization_config=copy.deepcopy(config or packing.config)))
    return model


def put(folder, layer, stored):
    """Replaces some of a layer's tensors, and removes those that are None."""
    tensors = read_tensors(folder) | {f"{layer}.{key}": tensor for key, tensor in stored.items()}
    save_tensors(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None})

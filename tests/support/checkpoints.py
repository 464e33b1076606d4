"""Writes checkpoints in each tool's layout, and runs them by a dequantization that shares no code with the loader."""

import collections
import copy
import json
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

FP8 = torch.float8_e4m3fn
BLOCK = 128


@dataclass(frozen=True)
class Layout:
    config: dict
    weights: str  # what shares a scale: tensor, channel or block
    inputs: str  # static, or what shares a dynamic scale: tensor, token or group
    codes: torch.dtype = FP8
    kv_names: tuple = ()
    scale_name: str = "weight_scale"
    scalar_shape: tuple = ()
    power_of_two: bool = False
    input_scale_name: str = "input_scale"
    bound: float = torch.inf  # of the magnitude that a dynamic scale is computed from


def compressed(weights, inputs, kind="float", kv=False):
    def spec(strategy, **more):
        return {"num_bits": 8, "type": kind, "symmetric": True, "dynamic": False, "strategy": strategy, **more}

    group = {
        "targets": ["Linear"],
        "weights": spec(weights, block_structure=[BLOCK, BLOCK] if weights == "block" else None),
        "input_activations": spec("tensor") if inputs == "static" else spec(inputs, dynamic=True, group_size=BLOCK),
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": spec("tensor") if kv else None,
    }
    codes = FP8 if kind == "float" else torch.int8
    return Layout(config, weights, inputs, codes, ("k_scale", "v_scale") if kv else (), scalar_shape=(1,))


def quark(weights, inputs, dtype="fp8_e4m3", kv=False):
    per_tensor = {"dtype": dtype, "qscheme": "per_tensor", "is_dynamic": False, "symmetric": True}
    per_channel = {**per_tensor, "qscheme": "per_channel", "ch_axis": 0}
    layer = {
        "weight": per_tensor if weights == "tensor" else per_channel,
        "input_tensors": per_tensor if inputs == "static" else {**per_channel, "ch_axis": 1, "is_dynamic": True},
    }
    named = {name: {**layer, "output_tensors": per_tensor} for name in ("*k_proj", "*v_proj") if kv}
    config = {"quant_method": "quark", "global_quant_config": layer, "layer_quant_config": named}
    kv_names = ("k_proj.output_scale", "v_proj.output_scale") if kv else ()
    return Layout(config, weights, inputs, torch.int8 if dtype == "int8" else FP8, kv_names)


_STATIC = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}
_DYNAMIC = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_BLOCKS = {**_DYNAMIC, "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
_MODELOPT_KV = ("k_proj.k_scale", "v_proj.v_scale")

LAYOUTS = {
    "ct_static_kv": compressed("tensor", "static", kv=True),
    "ct_token": compressed("channel", "token"),
    "ct_block": compressed("block", "group"),
    "ct_int8": compressed("channel", "token", "int"),
    "ct_int8_static": compressed("tensor", "static", "int"),
    "ct_dynamic_tensor": compressed("tensor", "tensor"),
    "fp8_static_kv": Layout(_STATIC, "tensor", "static", kv_names=("k_scale", "v_scale")),
    "fp8_one_kv_scale": Layout(_STATIC, "tensor", "static", kv_names=("kv_scale", "kv_scale")),
    "fp8_dynamic": Layout(_DYNAMIC, "tensor", "token"),
    "fp8_block": Layout(_BLOCKS, "block", "group", scale_name="weight_scale_inv"),
    "fp8_block_ue8m0": Layout(
        {**_BLOCKS, "scale_fmt": "ue8m0"}, "block", "group", scale_name="weight_scale_inv", power_of_two=True
    ),
    "fp8_activation_scale": Layout(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        "tensor",
        "static",
        scale_name="weight_scale_inv",
        input_scale_name="activation_scale",
    ),
    "fbgemm": Layout({"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0}, "channel", "token", bound=2.0),
    "quark_kv": quark("tensor", "static", kv=True),
    "quark_token": quark("channel", "token"),
    "quark_int8": quark("channel", "token", "int8"),
    "modelopt_kv": Layout(_MODELOPT, "tensor", "static", kv_names=_MODELOPT_KV),
    "modelopt_own_file": Layout(
        {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}, "tensor", "static", kv_names=_MODELOPT_KV
    ),
    "modelopt_token": Layout(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "channel", "token"
    ),
}


def _codes(scaled, dtype):
    return (scaled.clamp(-448, 448) if dtype == FP8 else scaled.clamp(-128, 127).round()).to(dtype)


def _scale(amax, dtype):
    return amax / (448 if dtype == FP8 else 127.5)


def _spread(scale, weight, kind):
    if kind != "block":
        return scale.reshape(-1, 1)
    return torch.kron(scale, torch.ones(BLOCK, BLOCK))[: weight.shape[0], : weight.shape[1]]


def _watch_attention(model, see):
    """`see(module, keys, values)` returns the keys and values to attend to."""

    def attend(module, query, keys, values, *args, **kwargs):
        return sdpa_attention_forward(module, query, *see(module, keys, values), *args, **kwargs)

    name = f"watched_{id(model)}"
    transformers.AttentionInterface.register(name, attend)
    transformers.AttentionMaskInterface.register(name, sdpa_mask)
    model.config._attn_implementation = name


def _calibrate(model, tokens):
    model, amax = copy.deepcopy(model), collections.defaultdict(float)
    names = {module: name for name, module in model.named_modules()}

    def note(name, tensor):
        amax[name] = max(amax[name], float(tensor.abs().max()))

    def see(module, keys, values):
        note(f"{names[module]}.k", keys)
        note(f"{names[module]}.v", values)
        return keys, values

    for module in names:
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda module, args: note(names[module], args[0]))
    _watch_attention(model, see)
    with torch.no_grad():
        model(torch.arange(256).view(4, 64) if tokens is None else tokens)
    return amax


def write(folder, model, layout, ignore=("lm_head",), shards=1, calibration=None):
    model.save_pretrained(folder)
    tensors, amax = load_file(folder / "model.safetensors"), _calibrate(model, calibration)

    def scalar(magnitude, dtype):
        return _scale(torch.tensor(magnitude), dtype).bfloat16().reshape(layout.scalar_shape)

    for name, module in model.named_modules():
        if any(part in name for part in ignore):
            continue
        if f"{name}.k" in amax and layout.kv_names:
            for key, letter in zip(layout.kv_names, "kv", strict=True):
                tensors[f"{name}.{key}"] = scalar(amax[f"{name}.{letter}"], FP8)
        if isinstance(module, torch.nn.Linear):
            weight = module.weight.detach().float()
            scale = {
                "tensor": weight.abs().max().reshape(layout.scalar_shape),
                "channel": weight.abs().amax(1, keepdim=True),
                "block": torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0],
            }[layout.weights]
            tensors[f"{name}.{layout.scale_name}"] = scale = _scale(scale, layout.codes)
            tensors[f"{name}.weight"] = _codes(weight / _spread(scale, weight, layout.weights), layout.codes)
            if layout.inputs == "static":
                tensors[f"{name}.{layout.input_scale_name}"] = scalar(amax[name], layout.codes)
    save_tensors(folder, tensors, shards)
    if "quantization" in layout.config:
        (folder / "hf_quant_config.json").write_text(json.dumps(layout.config))
    else:
        edit_config(folder, lambda config: config.update(quantization_config=copy.deepcopy(layout.config)))
    return folder


def read_tensors(folder):
    files = [file for file in folder.glob("*.safetensors") if file.name.startswith("model")]
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def save_tensors(folder, tensors, shards=1):
    """With several shards, a weight and its scales lie in different ones."""
    tensors = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
    (folder / "model.safetensors").unlink()
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    places = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def edit_tensors(folder, edit):
    tensors = read_tensors(folder)
    edit(tensors)
    save_tensors(folder, tensors)


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def _rounded_input(x, layout, given):
    def dynamic(part, amax):
        scale = _scale(amax.clamp(max=layout.bound), layout.codes).clamp(min=1e-12)
        scale = scale.log2().ceil().exp2() if layout.power_of_two else scale
        return _codes(part / scale, layout.codes).float() * scale

    if layout.inputs == "static":
        return _codes(x / given, layout.codes).float() * given
    if layout.inputs == "tensor":
        return dynamic(x, x.abs().max())
    parts = x.split(BLOCK if layout.inputs == "group" else x.shape[-1], -1)
    return torch.cat([dynamic(part, part.abs().amax(-1, keepdim=True)) for part in parts], -1)


def dequantized(folder, layout, rebuild=lambda model: model):
    """A plain fp32 model that rounds where the checkpoint's scheme does."""
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    model, tensors = rebuild(model), {name: tensor.float() for name, tensor in read_tensors(folder).items()}
    names = {module: name for name, module in model.named_modules()}
    for module, name in names.items():
        if (scale := tensors.get(f"{name}.{layout.scale_name}")) is not None:
            tensors[f"{name}.weight"] *= _spread(scale, module.weight, layout.weights)
            given = tensors.get(f"{name}.{layout.input_scale_name}")
            module.register_forward_pre_hook(lambda _, args, given=given: _rounded_input(args[0], layout, given))
    model.load_state_dict(tensors, strict=False)

    def see(module, *pair):
        scales = [tensors.get(f"{names[module]}.{key}") for key in layout.kv_names]
        if not scales or scales[0] is None:
            return pair
        return [_codes(x / scale, FP8).float() * scale for x, scale in zip(pair, scales, strict=True)]

    _watch_attention(model, see)
    return model

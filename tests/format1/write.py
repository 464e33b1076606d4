"""Wrote the files beside it: run in an empty folder, with src/ and tests/ of commit 29aaa22 on PYTHONPATH."""

import pickle
from pathlib import Path

import torch
from support import checkpoints
from support.models import byte_tokenizer, save, tiny_decoder

import torchweld
from torchweld import nn, ops

torch.manual_seed(0)
torch.set_grad_enabled(False)


def layers():
    codes, scales = ops.quantize(torch.randn(8, 32), ops.Quant(torch.int8))
    blocks = (30 * torch.randn(8, 32)).to(torch.float8_e4m3fn), torch.rand(2, 1)
    norm = nn.RMSNorm(32)
    norm.weight.normal_()
    return torch.nn.ModuleList([
        norm,
        nn.QuantLinear.from_linear(torch.nn.Linear(32, 8)),
        nn.QuantLinear.from_linear(torch.nn.Linear(32, 8), input_scale=torch.tensor([0.02])),
        nn.QuantLinear(codes, scales, input_quant=ops.Quant(torch.int8, full_range=True)),
        nn.QuantLinear(*blocks, block_size=(4, 32)),
    ])  # fmt: skip


x, tokens, stored = torch.randn(3, 32), torch.tensor([[5, 9, 200, 31]]), layers()
torch.save({"layers": stored, "state": stored.state_dict(), "x": x, "y": [each(x) for each in stored]}, "layers.pt")

sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
original = tiny_decoder(**sizes, num_key_value_heads=1, tie_word_embeddings=True)
save("plain", original, byte_tokenizer())
checkpoints.write(Path("static"), original, checkpoints.LAYOUTS["ct_static_kv"])
for name, model in {"int8": torchweld.load("plain", "int8"), "kv": torchweld.load("static", fp8_cache=True)}.items():
    logits = model(tokens).logits
    torch.save({"model": model, "state": model.state_dict(), "tokens": tokens, "logits": logits}, f"model_{name}.pt")

params = torchweld.SamplingParams(
    temperature=0.7, top_p=0.9, top_k=5, seed=3, max_tokens=4, stop="x", stop_token_ids=[7]
)
outputs = torchweld.LLM("plain", backend=None).generate(["Hi", [5, 9]], params)
function = eval(compile("lambda x: ops.quantize(ops.rms_norm(x, None, 1e-6), ops.Quant())", "model.py", "eval"))
results = {"params": params, "outputs": outputs, "report": torchweld.explain(function, x)}
results["verification"] = torchweld.verify(function, x)
results["plain"] = [(each.prompt, each.prompt_token_ids, *vars(each.outputs[0]).values()) for each in outputs]
Path("results.pickle").write_bytes(pickle.dumps(results))

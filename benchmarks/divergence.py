"""The mean KL divergence of quantized checkpoints, compiled by torchweld, from their bf16 original.

python benchmarks/divergence.py ORIGINAL CHECKPOINT... --text FILE [--stock]
"""

import argparse
from pathlib import Path

import torch
import transformers

import torchweld


def log_probabilities(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model(tokens, use_cache=False).logits[0].float().log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--text", type=Path, required=True, help="its first 2,048 tokens are used")
    parser.add_argument("--stock", action="store_true", help="use transformers' own loader, and do not compile")
    parser.add_argument("--attention", help="with --stock, transformers' attention implementation, such as eager")
    arguments = parser.parse_args()
    original = torchweld.load(arguments.original, dtype="bfloat16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.original)
    tokens = torch.tensor([tokenizer.encode(arguments.text.read_text())[:2048]], device=original.device)
    expected = log_probabilities(original, tokens)
    for name in arguments.checkpoints:
        if arguments.stock:
            options = {"dtype": "bfloat16", "attn_implementation": arguments.attention}
            model = transformers.AutoModelForCausalLM.from_pretrained(name, **options).to(original.device)
        else:
            model = torch.compile(torchweld.load(name, dtype="bfloat16"), backend="torchweld", fullgraph=True)
        divergence = (expected.exp() * (expected - log_probabilities(model, tokens))).sum(-1).mean()
        print(f"{name}: {divergence:.4f}")


if __name__ == "__main__":
    main()

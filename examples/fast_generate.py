"""Makes a transformers model's own `generate` fast with one line, and takes that back."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchweld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--quant", help="such as fp8; by default the weights stay as they are")
parser.add_argument("--tokens", type=int, default=32)
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
chat = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)


def answer(title: str) -> None:
    start = time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=arguments.tokens)[0, inputs["input_ids"].shape[1] :].tolist()
    print(f"{title} ({time.perf_counter() - start:.2f} s): {tokenizer.decode(tokens, skip_special_tokens=True)}")


torchweld.optimize(model, quant=arguments.quant)
answer("optimized, with its compile")
answer("optimized")
torchweld.restore(model)
answer("restored")

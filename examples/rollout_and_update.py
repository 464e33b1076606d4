"""Teaches a model to answer "Yes" by REINFORCE. One copy of its weights both trains and generates."""

import argparse

import torch
from transformers import AutoModelForCausalLM

from torchweld import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=3)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
llm = LLM(model, max_model_len=256, seed=0)
chat = [{"role": "user", "content": "Will it rain tomorrow? Answer yes or no."}]

for step in range(arguments.steps):
    (rollout,) = llm.chat(chat, SamplingParams(n=8, max_tokens=2, ignore_eos=True, logprobs=0), use_tqdm=False)
    llm.sleep()  # its cache makes room for the gradients

    rewards = torch.tensor([float("Yes" in each.text) for each in rollout.outputs], device=device)
    tokens = torch.tensor([rollout.prompt_token_ids + each.token_ids for each in rollout.outputs], device=device)
    logits = model(tokens[:, :-1], logits_to_keep=2, use_cache=False).logits
    logprobs = logits.log_softmax(-1).gather(2, tokens[:, -2:, None]).sum((1, 2))
    (-(rewards - rewards.mean()) * logprobs).mean().backward()
    optimizer.step()
    optimizer.zero_grad()

    # The next call sees the new weights. An LLM with a quantized copy would take
    # llm.update_weights(model.named_parameters()) here.
    llm.wake_up()
    sampled = torch.tensor([each.cumulative_logprob for each in rollout.outputs], device=device)
    print(
        f"step {step}: reward {rewards.mean():.2f}, log-probabilities differ by {(logprobs - sampled).abs().max():.5f}"
    )

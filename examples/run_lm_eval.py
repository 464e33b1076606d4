"""Evaluates an optimized model with lm-eval, on two small tasks that need no download."""

import argparse

import datasets
import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM

import torchweld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--quant", help="such as fp8; by default the weights stay as they are")
parser.add_argument("--tasks", nargs="+", help="lm-eval's own, such as arc_easy")
arguments = parser.parse_args()

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}
QUESTIONS = datasets.Dataset.from_dict({"country": list(CAPITALS), "capital": list(CAPITALS.values())})
TASK = {
    "custom_dataset": lambda **_: datasets.DatasetDict(test=QUESTIONS),
    "test_split": "test",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_target": "capital",
}
CHOOSE = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": list(CAPITALS.values())}
WRITE = {
    "task": "write",
    "output_type": "generate_until",
    "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4, "do_sample": False},
    "process_results": lambda question, answers: {"acc": float(question["capital"] in answers[0])},
}
TASK["metric_list"] = [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
torchweld.optimize(model, quant=arguments.quant)

tasks = arguments.tasks or [TASK | CHOOSE, TASK | WRITE]
results = lm_eval.simple_evaluate(HFLM(model, batch_size=16), tasks=tasks, bootstrap_iters=0)["results"]
for task, scores in results.items():
    print(task, {name: score for name, score in scores.items() if name.endswith(",none") and "stderr" not in name})

"""Small models for tests."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.cases import norm_weight
from torchweld import nn, ops

CHAT_TEMPLATE = "{% for message in messages %}<user>{{ message.content }}{% endfor %}<bot>"


def quant_linear(inputs, outputs, input_scale=None, device="cpu"):
    linear = torch.nn.Linear(inputs, outputs, bias=False, device=device)
    torch.nn.init.normal_(linear.weight, std=inputs**-0.5)
    return nn.QuantLinear.from_linear(linear, input_scale=input_scale)


class ThreeNorms(torch.nn.Module):
    """Norm, FP8 linear, add + norm, FP8 linear, add + norm. The static scales saturate nothing."""

    def __init__(self, hidden, eps, dtype, device):
        super().__init__()
        self.norms = torch.nn.ModuleList(nn.RMSNorm(hidden, eps, dtype=dtype, device=device) for _ in range(3))
        for norm in self.norms:
            norm.weight.copy_(norm_weight(hidden, dtype, device))
        scales = [torch.tensor([scale], device=device) for scale in (0.031, 0.027)]
        self.linears = torch.nn.ModuleList(quant_linear(hidden, hidden, scale, device) for scale in scales)

    def forward(self, x):
        residual = torch.relu(x)
        y = self.norms[0](residual)
        for linear, norm in zip(self.linears, self.norms[1:], strict=True):
            y, residual = norm(ops.fp8_linear(y, linear.weight.t(), linear.weight_scale, linear.input_scale), residual)
        return y


def tiny_decoder(kind="llama", **overrides):
    sizes = {
        "vocab_size": 260,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **overrides})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight += 0.2 * torch.randn_like(weight)
    return model


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token for each byte, so most characters outside ASCII span several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<user>", "<bot>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template)


def save(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder

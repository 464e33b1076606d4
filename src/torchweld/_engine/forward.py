"""Calls a transformers model on a paged cache, for the logits of chosen tokens."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torchweld._compat import hf
from torchweld._hf import decoder, head
from torchweld._hf.attention import latent
from torchweld._hf.cache import PagedCache
from torchweld._hf.compiled_ends import CompiledEnds
from torchweld._hf.compiled_layers import CompiledLayers
from torchweld._hf.experts import unquantized


class Forward:
    def __init__(
        self,
        model: PreTrainedModel,
        cache: PagedCache,
        layers: CompiledLayers | None,
        replaces_matmuls: bool = False,
        ends: CompiledEnds | None = None,
    ) -> None:
        """With `replaces_matmuls`, unquantized experts and the head run on torchweld's ops too."""
        self.cache, self.device, self._model, self._layers = cache, model.device, model, layers
        self._with_experts = unquantized.switch(model) if replaces_matmuls else contextlib.nullcontext
        self._with_head = ends.in_use if ends else contextlib.nullcontext  # they cover the head
        if replaces_matmuls and not ends:
            self._with_head = lambda: head.on_the_op(model.get_output_embeddings())
        self._keywords = {"use_cache": True, hf.cache_keyword(model): cache}
        if decoder.accepts(model, "logits_to_keep"):
            self._keywords["logits_to_keep"] = 0
        self.has_latents = any(latent.EXPAND in vars(each) for each in latent.modules(model))
        self.varying: Sequence[int] = ()  # the sizes of the axes that a trace should leave open

    def __call__(self, tokens: Tensor, positions: Tensor, is_token: Tensor | None, wanted: Tensor) -> Tensor:
        """[wanted, vocabulary]. `wanted` counts the tokens row by row."""

        def choose(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return inputs[0].flatten(0, 1).index_select(0, wanted)[None], *inputs[1:]

        varying = self._varying_axes if self.varying else None
        with (
            self._layers.in_use(self.cache, varying) if self._layers else contextlib.nullcontext(),
            self._with_experts(),
            self._with_head(),
            self._model.get_output_embeddings().register_forward_pre_hook(choose),
        ):
            output = self._model(input_ids=tokens, position_ids=positions, attention_mask=is_token, **self._keywords)
        logits = output.logits.flatten(0, 1)
        if len(logits) != len(wanted):
            raise ValueError(
                f"LLM cannot run {type(self._model).__name__}: its logits do not come from its output head"
            )
        return logits

    def _varying_axes(self, tensor: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(tensor.shape) if size in self.varying]

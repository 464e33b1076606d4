"""`save_pretrained` for a model with quantized layers."""

from typing import Any, NoReturn

from transformers import PreTrainedModel


def attach(model: PreTrainedModel) -> PreTrainedModel:
    """Has `model.save_pretrained` deal with quantized layers."""
    model.save_pretrained = _refuse_to_save
    return model


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "a quantized model cannot be saved, because transformers would read its codes back without their scales; "
        "keep the checkpoint that it came from"
    )

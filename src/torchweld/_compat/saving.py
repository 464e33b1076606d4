"""How transformers' own `save_pretrained` shows itself to a layer. This does not import transformers."""

import inspect


import torch

WRITES_SCALES = "_torchweld_writes_scales"  # marks a model whose config describes its codes
REMEDY = """Call torchweld.quantize_(model, "fp8", ignore=["*"]), which changes no layer, and save again"""


def saves_adapter(model: torch.nn.Module) -> bool:
    """Whether `save_pretrained` writes a PEFT adapter alone."""
    return getattr(model, "_hf_peft_config_loaded", False)


class GuardsSaving:
    """For a layer that holds codes. It stops transformers from writing them as if they were weights."""

    @property
    def _tied_weights_keys(self) -> None:
        """`save_pretrained` asks each module for these before it writes a weight, even if it is given a state dict."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_qualname != "PreTrainedModel.save_pretrained":
            frame = frame.f_back
        if frame is not None and not (saves_adapter(model := frame.f_locals["self"]) or hasattr(model, WRITES_SCALES)):
            raise RuntimeError(
                f"no weights were saved: transformers would read the codes of {type(self).__name__} back without "
                f"their scales. {REMEDY}"
            )

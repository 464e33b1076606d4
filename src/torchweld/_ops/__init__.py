"""The ops under `torch.ops.torchweld`, by family. Importing this registers all of them."""

from torchweld._ops import (
    all_reduce,
    attention,
    experts,
    experts_sort,
    linear_family,
    lora,
    matmul,
    recurrent,
    registry,
    rope,
    router,
    rows,
)

FAMILIES = (
    rows.ROWS,
    attention.ATTENTION,
    all_reduce.ALL_REDUCE,
    rope.ROPE,
    rope.ROTATE,
    matmul.MATMUL,
    linear_family.LINEAR,
    lora.LORA,
    experts.EXPERTS,
    experts_sort.EXPERTS_SORT,
    router.ROUTER,
    recurrent.RECURRENT,
)

for _family in FAMILIES:
    registry.register(_family)

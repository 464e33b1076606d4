"""Random programs that rotate queries and keys, and write keys and values to caches that lie anywhere in memory."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from support import rotations
from support.cases import activations, norm_weight
from support.random_graphs import FP8, MEMORIES

BATCH, HEADS, KEY_HEADS, SLOTS, SIZE = 2, 4, 2, 6, 16

# What the graph makes of its two arguments, before it writes to them. Inductor drops copies that it finds needless.
CACHES = {
    "as given": lambda keys, values: (keys, values),
    "whole slices": lambda keys, values: (keys[:], values[:, :, :SLOTS]),
    "later slots": lambda keys, values: (keys[:, :, 1:], values[:, :, 1:]),
    "halves of one": lambda keys, values: (keys[:, :, : SLOTS // 2], keys[:, :, SLOTS // 2 :]),
    "copies": lambda keys, values: (keys.clone(), values.clone()),
    "times one": lambda keys, values: (keys * 1, values * 1),
    "copies of parts": lambda keys, values: ((both := torch.stack([keys, values]))[0].clone(), both[1].clone()),
    "new": lambda keys, values: (torch.zeros_like(keys), torch.zeros_like(values)),
}
# Each takes the projections, the caches, and a copy of the values from before the write. It gives more results.
ENDINGS = {
    "nothing": lambda qkv, keys, values, old: (),
    "read": lambda qkv, keys, values, old: (keys.float() * 2, values.float() * 2),
    "return": lambda qkv, keys, values, old: (keys, values),
    "read the old values": lambda qkv, keys, values, old: (values.float() - old.float(),),
    "clear a slot": lambda qkv, keys, values, old: (values[:, :, 0].zero_(), keys.float() * 2),
    "write the input": lambda qkv, keys, values, old: (qkv.mul_(0.5), values.float() * 2),
}


@dataclass(frozen=True)
class CacheProgram:
    memory: str = "own"  # of the caches
    caches: str = "as given"
    ending: str = "nothing"
    input_memory: str = "own"
    tokens: int = 2  # with one, each sequence writes to a row and a slot of its own
    layers: int = 1  # that write to the same caches
    is_normed: bool = False
    holds_codes: bool = False
    dtype: torch.dtype = torch.float32
    weight_dtype: torch.dtype = torch.float32
    dynamic: str = "none"
    spelling: str = "rotate half"
    width: int | None = None  # that is rotated, if not all
    rotates_first: bool = False  # before the heads are moved in front of the tokens
    write: str = "by index"

    def inputs(self, more_tokens=0, data=0, device="cpu"):
        torch.manual_seed(data)
        qkv = activations(BATCH, self.tokens, HEADS + 2 * KEY_HEADS, SIZE, dtype=self.dtype, device=device)
        caches = [activations(BATCH, KEY_HEADS, SLOTS, SIZE, dtype=self.dtype, device=device) for _ in "kv"]
        caches = [each.to(FP8).view(torch.uint8) if self.holds_codes else each for each in caches]
        angles = 9 * torch.rand(BATCH, 1, self.tokens, (self.width or SIZE) // 2, device=device)
        tables = rotations.SPELLINGS[self.spelling][1](
            angles.transpose(1, 2) if self.rotates_first else angles, self.dtype
        )
        return (
            *MEMORIES[self.memory](*caches),
            MEMORIES[self.input_memory](qkv, qkv)[1],
            norm_weight(SIZE, self.weight_dtype, device),
            torch.randperm(BATCH, device=device),
            torch.randperm(SLOTS // 2, device=device)[:2],
            *tables,
        )

    def fitted(self):
        def rotated(x, tables, weight):
            x = F.rms_norm(x, [SIZE], weight.to(x.dtype), 1e-2) if self.is_normed else x
            if self.rotates_first:
                return rotations.rotated(self.spelling, x, tables, self.width).transpose(1, 2)
            return rotations.rotated(self.spelling, x.transpose(1, 2), tables, self.width)

        def write(cache, new, unwritten, rows, slots):
            new = (new.float() / 0.02).clamp(-448, 448).to(FP8).view(torch.uint8) if self.holds_codes else new
            if self.write == "by slice":
                cache[:, :, 1 : 1 + self.tokens] = new
            elif self.write == "none":
                unwritten.append(new)
            elif self.tokens == 1:
                cache[rows, :, slots] = new[:, :, 0]
            else:
                cache.index_copy_(2, slots, new)

        def function(keys, values, qkv, weight, rows, slots, *tables):
            keys, values = CACHES[self.caches](keys, values)
            old, queries = values.clone(), []
            for layer in range(self.layers):
                q, k, v = (qkv * 2 if layer else qkv).split([HEADS, KEY_HEADS, KEY_HEADS], 2)
                queries.append(rotated(q, tables, weight))
                places = queries, rows, slots.flip(0) if layer else slots
                write(keys, rotated(k, tables, weight), *places)
                write(values, v.transpose(1, 2), *places)
            return *queries, *ENDINGS[self.ending](qkv, keys, values, old)

        return function


_DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])

CACHE_PROGRAMS = st.builds(
    CacheProgram,
    memory=st.sampled_from(["two of one", "own", "offsets", "first rows", *MEMORIES]),
    caches=st.sampled_from(["as given"] * 5 + [*CACHES]),
    ending=st.sampled_from(list(ENDINGS)),
    input_memory=st.sampled_from(["own", "offsets", "gaps"]),
    tokens=st.sampled_from([2, 1]),
    layers=st.sampled_from([1, 1, 1, 2]),
    is_normed=st.booleans(),
    holds_codes=st.booleans(),
    dtype=_DTYPES,
    weight_dtype=_DTYPES,
    spelling=st.sampled_from(list(rotations.SPELLINGS)),
    width=st.sampled_from([None, None, SIZE // 2]),
    rotates_first=st.booleans(),
    write=st.sampled_from(["by index", "by index", "by slice", "none"]),
)

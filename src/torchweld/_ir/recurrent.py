"""What the recurrent ops compute, and the table that tells them whose tokens a packed batch holds."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from torchweld._ir.specs import Op, T

TILE_TOKENS = 64  # of a prompt, that the chunked rule solves for at once
NO_SLOT = -1  # of padding, which keeps no state and gives zeros
LOG_ROWS = 3  # updates that a head's log holds. Applying more would cost more than the stores that they save.
L2_EPS = 1e-6  # under the root of a query's or a key's length


class Span(NamedTuple):
    """A row of the table, as int32s: a decode token, or a tile of a prompt's chunk."""

    first: int  # token of the batch
    tokens: int  # from that one to the end of the chunk; 0 leaves a tile unused
    position: int  # of the first, in its sequence. At 0, whatever the slot holds is ignored.
    slot: int
    before: int  # tokens of the chunk in earlier tiles
    logged: int = 0  # updates in the slot's log, which its state lacks. A tile must have none.
    defers: int = 0  # 1 if a decode token adds its update to the log, and leaves the state as it is


def log_row_size(key_size: int, value_size: int) -> int:
    """A key, a correction and a decay, which is padded so that each row starts on 32 bytes."""
    return key_size + value_size + 8


class SpanCounts(NamedTuple):
    """What the host must know to launch. The table has the decode tokens, and then the tiles."""

    decodes: int  # span i is token i; one that a tile covers too has no slot
    tiles: int
    chunks: int  # the tiles that start a chunk are among so many first ones


@dataclass(frozen=True)
class GatedDeltaOp(Op, Generic[T]):
    """Gated DeltaNet between its projections: a causal convolution, SiLU, the gated delta rule and a gated RMSNorm.

    Queries and keys have unit length, and are shared by neighbouring value heads. Each token does, for each head,

        S = S * exp(-exp(a_log) * softplus(a + dt_bias))
        S = S + k (sigmoid(b) * (v - S'k))'
        value = RMSNorm(S'q / sqrt(key size)) * silu(gate)

    Storing S is half of a decode token's traffic. So a token may log its update instead, for later ones to apply again.
    That changes no bit.
    """

    conv_states: T  # [slots, taps, channels]: a ring, with position p's input in row p % taps
    states: T  # [slots, value heads, key size, value size], in fp32
    logs: T  # [slots, value heads, LOG_ROWS, log_row_size], in fp32
    qkv: T  # [tokens, channels]: all queries, all keys, all values
    gate: T  # [tokens, value heads * value size]
    b: T  # [tokens, value heads]
    a: T
    conv_weight: T  # [channels, 1, taps]
    conv_bias: T | None
    a_log: T  # [value heads]
    dt_bias: T
    norm_weight: T  # [value size]
    spans: T  # [any, fields of Span]. The host has copied it there, and no kernel writes to it.
    counts: T  # the fields of SpanCounts, on the CPU
    eps: float
    dependent_launch: bool = True

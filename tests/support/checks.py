"""The numerical contract of docs/numbers.md, as assertions."""

import torch


def bits(tensor):
    return tensor.contiguous().view(
        {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    )


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(bits(actual), bits(expected))


def steps_apart(actual, expected):
    """How many representable values lie between two floats."""

    def rank(tensor):
        signed = bits(tensor).long()
        return torch.where(signed < 0, torch.iinfo(bits(tensor).dtype).min - signed, signed)

    return (rank(actual) - rank(expected)).abs() if actual.is_floating_point() else (actual.int() - expected).abs()


class Contract:
    """Compares a row op's outputs with eager code's. Codes are pooled until the block ends."""

    def __init__(self, fewest_codes=100_000):
        self.fewest_codes = fewest_codes
        self.codes = self.different = 0

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error is None and self.codes:
            assert self.codes >= self.fewest_codes
            assert self.different <= self.codes / 1000, f"{self.different} of {self.codes} codes differ"

    def check(self, outputs, expected, dtype):
        for name, actual in outputs.items():
            wanted = expected[name].to(actual.device)
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), name
            if name == "residual":
                assert_same_bits(actual, wanted)
            elif name == "codes":
                steps = steps_apart(actual, wanted)
                assert steps.max() <= 1
                self.codes += steps.numel()
                self.different += int(steps.count_nonzero())
            else:
                # A scale is held to one step. A value is rounded up to three times, and a bias or a GELU's
                # tail may cancel most of it, so it is also allowed a step at the size of a small value.
                step = max(torch.finfo(dtype).eps, 1e-6)
                rtol, atol = (step, 0) if name == "scales" else (3 * step, step / 8 + 1e-6)
                torch.testing.assert_close(actual, wanted, rtol=rtol, atol=atol)


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def saturated_share(codes):
    largest = {torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 224, torch.int8: 127}[codes.dtype]
    return float((codes.float().abs() >= largest).float().mean())


def typical_error(logits, expected):
    """The lower quartile of the tokens' relative errors, since one flipped code spoils the tokens after it."""
    logits, expected = (each.cpu().double().flatten(0, -2) for each in (logits, expected))
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.25))

"""The default run leaves out only what `support/sweeps.py` says."""

import pytest
from support import sweeps

pytest_plugins = ["pytester"]

TESTS = """
import pytest

@pytest.mark.sweep{arguments}
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("size", [[1], [2]], ids=str)
@pytest.mark.parametrize("name", "abc")
def test_swept(name, size, device): ...

@pytest.mark.parametrize("name", "ab")
def test_whole(name): ...
"""


def collected(pytester, arguments):
    pytester.makeini("[pytest]\nmarkers =\n sweep\n full\n gpu")
    return pytester.getitems(TESTS.format(arguments=arguments))


@pytest.mark.parametrize(
    ("arguments", "sample"), [("", ["a-[1]", "b-[2]", "c-[1]"]), ("(name=['c'])", ["c-[1]", "c-[2]"])]
)
def test_each_device_keeps_each_value(arguments, sample, pytester):
    sweeps.mark_unsampled(items := collected(pytester, arguments))
    kept = {item.callspec.id for item in items if not item.get_closest_marker("full")}
    assert kept == {"a", "b", *(f"{case}-{device}" for case in sample for device in ("cpu", "cuda"))}


def test_a_value_that_no_case_has_is_an_error(pytester):
    with pytest.raises(pytest.UsageError, match="test_swept has no case with name='d'"):
        sweeps.mark_unsampled(collected(pytester, "(name=['c', 'd'])"))

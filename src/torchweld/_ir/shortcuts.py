"""Replays an op's GPU work for arguments that are laid out like earlier ones.

Checking and binding its ops takes the host longer than a layer takes the GPU, even for a long prompt. All of that
depends only on the tensors' layouts and on the other arguments, so the calls that it ends in are recorded.
"""

import contextlib
import contextvars
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchweld._compat import OpOverload, TorchDispatchMode
from torchweld._ir.context import holding

_ALIGNMENT = 16  # the most that any choice asks of an address
_MOST_REMEMBERED = 4096
# Beside views and torchweld's ops. Anything else, such as an op's reference, may read values or take much memory.
_REPLAYABLE = {"new_empty", "new_empty_strided", "new_zeros", "clone", "_unsafe_view", "_scaled_mm"}

_Fill = Callable[[list[Tensor]], Any]  # makes arguments from the tensors so far


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any  # None for a kernel, which takes addresses
    is_view: bool = False


_recording: contextvars.ContextVar[list[_Call] | None] = contextvars.ContextVar("torchweld_recording", default=None)
_one_recorder = threading.RLock()  # PyTorch's modes save and restore flags that all threads share


def note_launch(launcher: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """A kernel has run, and `launcher` would run it again."""
    if (calls := _recording.get()) is not None:
        calls.append(_Call(launcher, arguments, {}, None))


def is_recording() -> bool:
    return _recording.get() is not None


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.is_replayable = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import it

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords, name = kwargs or {}, op.overloadpacket.__name__
        with holding(_recording, None):  # another op of ours is one call, whatever it launches
            result = op(*args, **keywords)
        is_known = (op.is_view and name != "as_strided") or name in _REPLAYABLE or op.namespace == "torchweld"
        self.is_replayable &= is_known and not any(isinstance(value, Tensor) for value in keywords.values())
        if self.is_replayable:
            self.calls.append(_Call(op, tuple(args), keywords, result, op.is_view))
        return result


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)


class _Shortcut:
    """Raises KeyError if a call reads a tensor that is neither an input nor the result of an earlier call."""

    def __init__(self, inputs: Sequence[Tensor], calls: Sequence[_Call], outputs: Any) -> None:
        self._origins: dict[int, int] = {}  # of views with their operand's address, which a kernel does not need
        for call in calls:
            if call.is_view and isinstance(call.result, Tensor):
                viewed = call.arguments[0]
                if call.result is not viewed and call.result.data_ptr() == viewed.data_ptr():
                    self._origins[id(call.result)] = self._key(viewed, True)
        self._places = {id(tensor): place for place, tensor in enumerate(inputs)}
        self._steps, count = [], len(inputs)
        for call in self._needed(calls, outputs):
            self._steps.append((call.function, self._fill(call.arguments, call.result is None), call.keywords))
            for tensor in _tensors(call.result):
                self._places[id(tensor)], count = count, count + 1
        self._outputs = self._fill(outputs, False)

    def _key(self, tensor: Tensor, as_address: bool) -> int:
        return self._origins.get(id(tensor), id(tensor)) if as_address else id(tensor)

    def _needed(self, calls: Sequence[_Call], outputs: Any) -> list[_Call]:
        read, needed = set(map(id, _tensors(outputs))), []
        for call in reversed(calls):
            if not call.is_view or not read.isdisjoint(map(id, _tensors(call.result))):
                read.update(self._key(tensor, call.result is None) for tensor in _tensors(call.arguments))
                needed.append(call)
        return needed[::-1]

    def _fill(self, value: Any, as_addresses: bool) -> _Fill:
        if isinstance(value, Tensor):
            place = self._places[self._key(value, as_addresses)]
            return (lambda tensors: tensors[place].data_ptr()) if as_addresses else operator.itemgetter(place)
        holders = [index for index, item in enumerate(value) if next(_tensors(item), None) is not None]
        fills = [(index, self._fill(value[index], as_addresses)) for index in holders]
        constants = [None if index in holders else item for index, item in enumerate(value)]
        kind = list if isinstance(value, list) else tuple

        def fill(tensors: list[Tensor]) -> Any:
            items = constants.copy()
            for index, inner in fills:
                items[index] = inner(tensors)
            return kind(items)

        return fill

    def __call__(self, tensors: list[Tensor]) -> Any:
        for function, fill, keywords in self._steps:
            tensors.extend(_tensors(function(*fill(tensors), **keywords)))
        return self._outputs(tensors)


def _signature(arguments: Sequence[Any], tensors: list[Tensor]) -> tuple[Hashable, ...]:
    """Adds the tensors among `arguments` to `tensors`."""
    signature: list[Hashable] = []
    for each in arguments:
        if isinstance(each, Tensor):
            tensors.append(each)
            signature.append((each.dtype, each.shape, each.stride(), each.get_device(), each.data_ptr() % _ALIGNMENT))
        else:
            signature.append(_signature(each, tensors) if isinstance(each, list) else each)
    return tuple(signature)


class Shortcuts:
    """Calls `run`. The second call with a signature is recorded, and later ones are replayed."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run
        self._known: dict[Hashable, _Shortcut | bool] = {}  # else whether a recording is yet to be tried

    def __call__(self, arguments: Sequence[Any], setting: Hashable) -> Any:
        """`setting` is whatever else the calls depend on."""
        tensors: list[Tensor] = []
        signature = setting, _signature(arguments, tensors)
        known = self._known.get(signature)
        if isinstance(known, _Shortcut):
            return known(tensors)
        # A tensor that comes twice would leave unclear which argument a call reads.
        if not known or len(set(map(id, tensors))) < len(tensors):
            outputs = self._run(*arguments)
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            self._known.setdefault(signature, True)
            return outputs
        self._known[signature] = False
        with _one_recorder, _Recorder() as recorder, holding(_recording, recorder.calls):
            outputs = self._run(*arguments)
        if recorder.is_replayable:
            with contextlib.suppress(KeyError):
                self._known[signature] = _Shortcut(tensors, recorder.calls, outputs)
        return outputs

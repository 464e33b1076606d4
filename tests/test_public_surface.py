"""Every public name, signature and flag. A line of public_surface.txt may gain optional parts, and may never go.

`python tests/test_public_surface.py` prints the file.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import torch
import typer

import torchweld
from torchweld._compiler import report as _report
from torchweld._compiler.backend import options
from torchweld._engine import outputs, scheduler
from torchweld._tools.cli import app
from torchweld._tools.verify import results

# Users get these as results, and never import them.
RESULTS = (_report.Report, _report.Remark, outputs.RequestOutput, outputs.Completion, outputs.Logprob, scheduler.Stats)
RESULTS += (results.Verification, results.Check, results.Language, results.Scores)


def signature(function):
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return re.sub(r"^\(self(, )?", "(", str(inspect.Signature(bare)))


def members(kind):
    own = {
        name: each
        for base in kind.__mro__
        if base.__module__.startswith("torchweld")
        for name, each in vars(base).items()
    }
    for name in sorted(name for name in own if not name.startswith("_")):
        if isinstance(own[name], property):
            yield f".{name}"
        elif inspect.isroutine(getattr(kind, name)):
            yield f".{name}{signature(getattr(kind, name))}"


def names(module):
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from names(value)
        else:
            yield path + signature(value)
            yield from (path + member for member in (members(value) if inspect.isclass(value) else ()))


def commands(command, path):
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(inner, f"{path} {name}")
    for parameter in command.params:
        yield f"{path} {' '.join([*parameter.opts, *parameter.secondary_opts])}" + (
            f" = {parameter.default}" if parameter.default is not None else ""
        )


def surface():
    yield from names(torchweld)
    for kind in RESULTS:
        yield from (f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
        yield from (kind.__name__ + member for member in members(kind))
    registered = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("torchweld::"))
    yield from (f"op {name}" for name in sorted(registered))
    yield from (f"fusion {name}" for name in sorted(_report.FUSIONS))
    yield from (f"option {name}" for name in sorted(options._OWN_OPTIONS))
    yield from commands(typer.main.get_command(app), "$ torchweld")


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == Path(__file__).with_name("public_surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")

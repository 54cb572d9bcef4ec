"""The signatures and docstrings of the Python API."""

import dataclasses
import inspect
import pkgutil


def described(*names):
    """A name is public, as `session` or `Options.from_text`, or else is `MODULE:NAME`."""
    return "\n\n".join(map(_section, names))


def _section(name):
    found = pkgutil.resolve_name(f"onnxweave.{name}" if ":" in name else f"onnxweave:{name}")
    assert found.__doc__, f"{name} has no docstring"
    title, text = name.rpartition(":")[2], inspect.cleandoc(found.__doc__)
    is_made_for_you = inspect.isclass(found) and (":" in name or issubclass(found, Exception))
    call = [f"`{_call(title, found)}`"] if callable(found) and not is_made_for_you else []
    return "\n\n".join([f"### `{title}`", *call, text])


def _call(title, function):
    """Without the annotations, which name private aliases and differ between Pythons."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    parameters = [
        p.replace(annotation=p.empty, default=made.get(p.name, p.default))
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return title.rpartition(".")[2] + str(inspect.Signature(parameters)).replace("'", '"')

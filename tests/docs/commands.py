"""The commands and their options, from Typer."""

import inspect

import typer

from onnxweave.cli import commands
from onnxweave_service import cli
from tests.docs.markdown import code, from_help, table

PROGRAMS = {"onnxweave": commands.app, "onnxweave-service": cli._app}
_OPTIMIZE, _SUBMIT = "onnxweave optimize", "onnxweave-service submit"
# The page that says more about an option.
_LINKS = {
    "--arch": "gpus.md#architectures",
    "--dim": "models.md#typical-sizes",
    "--dump": "../concepts/design.md#seeing-between-the-stages",
    "--file-name": "models.md#which-graphs-are-taken",
    "--matmul": "../concepts/matrix.md",
    "--output": "models.md#output-files",
    "--precision": "../concepts/precision.md",
    "--preemptible": "../concepts/preemption.md",
    "--provider-option": "estimate.md#provider-options",
    "--report": "report.md",
    "--strategy": "../concepts/weaving.md",
    "--target": "gpus.md",
    "--tf32": "../concepts/matrix.md#precision",
    "--tune-seconds": "../concepts/tuning.md",
    "--tuning-db": "measuring.md#the-tuning-database",
}


def commands_of(program):
    """Each command that does something, by the words that run it."""

    def leaves(name, command):
        for word, inner in getattr(command, "commands", {}).items():
            yield from leaves(f"{name} {word}", inner)
        if not hasattr(command, "commands"):
            yield name, command

    return dict(leaves(program, typer.main.get_command(PROGRAMS[program])))


def described(program):
    """An option that several commands share is described under the first of them."""
    sections, seen = [], set()
    optimize = {p.opts[0] for p in commands_of("onnxweave")[_OPTIMIZE].params}
    for name, command in commands_of(program).items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        options = [p for p in command.params if p.param_type_name == "option"]
        needed = [f"{p.opts[-1]} {_value(p)}" for p in options if p.required]
        usage = [name, *map(_value, arguments), *needed] + ["[OPTIONS]"] * bool(options)
        passed_on = [p for p in options if name == _SUBMIT and p.opts[0] in optimize]
        options = [p for p in options if p not in passed_on]
        rows = {p: (_spelling(p), _meaning(p)) for p in [*arguments, *options]}
        new = [row for row in rows.values() if row not in seen]
        shared = [p.opts[0] for p in options if rows[p] in seen]
        seen.update(new)
        sections += [f"### `{name}`", f"```\n{' '.join(usage)}\n```"]
        sections += [from_help(inspect.cleandoc(command.help))]
        sections += [table(["Option", "Meaning"], new)] if new else []
        sections += [f"As above, it takes {code(shared)}."] if shared else []
        if flags := code(p.opts[0] for p in passed_on):
            sections += [f"Like [`{_OPTIMIZE}`](#onnxweave-optimize), it takes {flags}."]
    return "\n\n".join(sections)


def _value(parameter):
    return parameter.metavar or parameter.name.upper()


def _spelling(parameter):
    if parameter.param_type_name == "argument":
        return f"`{_value(parameter)}`"
    text = ", ".join([*parameter.opts, *parameter.secondary_opts])
    text = f"`{text}`" if parameter.is_flag else f"`{text} {_value(parameter)}`"
    return f"[{text}]({link})" if (link := _LINKS.get(parameter.opts[0])) else text


def _meaning(parameter):
    assert parameter.help, f"{parameter.opts[0]} has no help text"
    default = parameter.default
    if isinstance(parameter.show_default, str):
        default = parameter.show_default
    elif isinstance(default, bool):
        default = parameter.opts[0] if default else None
    facts = (
        from_help(parameter.help),
        parameter.multiple and "Repeatable.",
        default is not None and f"Default: `{default}`.",
        parameter.envvar and f"Variable: `{parameter.envvar}`.",
    )
    return " ".join(filter(None, facts))

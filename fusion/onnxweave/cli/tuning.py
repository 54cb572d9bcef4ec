"""The commands that carry measurements from one machine to another."""

import json
from pathlib import Path
from typing import Annotated

import typer

from onnxweave.errors import InvalidInput
from onnxweave.outputs import check_writable, json_in, write_text

app = typer.Typer(help="Carry measurements between machines.", no_args_is_help=True)

TuningDb = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Where measurements are kept. Default: ONNXWEAVE_TUNING_DB, or your own database.",
    ),
]
Exported = Annotated[Path, typer.Argument(metavar="FILE.json", help="The exported measurements.")]


@app.command()
def export(file: Exported, tuning_db: TuningDb = None) -> None:
    """Write every measurement in the tuning database to a file."""
    from onnxweave.tuning import Database

    database = Database(tuning_db)
    check_writable(file, [database.path], "an earlier export", _is_export)
    if not (records := database.export()):
        raise InvalidInput(f"{database.path} holds no measurements: optimise on a GPU first")
    write_text(file, json.dumps(records, indent=1) + "\n")
    print(f"Records exported: {len(records)}.")


@app.command("import")
def import_(file: Exported, tuning_db: TuningDb = None) -> None:
    """Add exported measurements to the tuning database. Of two for one kernel, the later stays."""
    from onnxweave.tuning import Database

    try:
        records = json.loads(file.read_bytes())
    except OSError as error:
        raise InvalidInput(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, RecursionError):
        records = None
    if not isinstance(records, list):
        raise InvalidInput(f"{file} is not what `onnxweave tuning export` writes")
    print(f"Records imported: {Database(tuning_db).merge(records)} of {len(records)}.")


def _is_export(path: Path) -> bool:
    records = json_in(path)
    return isinstance(records, list) and all(
        isinstance(record, dict) and "gpu" in record for record in records
    )

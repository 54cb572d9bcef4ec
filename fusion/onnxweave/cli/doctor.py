"""The command that checks an installation."""

import typer

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def doctor() -> None:
    """Check the driver, GPU and libraries, and run a fused kernel.

    Each fault comes with its remedy. The exit status is 0 only if fused kernels run on a GPU.
    """
    from onnxweave.doctor import diagnose

    findings = diagnose()
    for finding in findings:  # Nothing is wrapped, so that a command can be copied.
        print(f"{'FAULT' if finding.is_fault else 'ok':6}{finding.part:17}", end="")
        print(*finding.found.split())
        for label, text in (("Remedy", finding.remedy), ("Note", finding.note)):
            if text:
                print(f"{'':23}{label}: {text}")
    if any(finding.is_fault for finding in findings):
        print("\nFused kernels cannot run on a GPU here until the faults are mended.")
        raise typer.Exit(1)
    print("\nFused kernels run on this GPU.")

from onnxweave.supervisor import supervise


def main() -> None:
    supervise("onnxweave")  # Before any library starts a thread.
    from onnxweave import cli

    cli.main()


if __name__ == "__main__":
    main()

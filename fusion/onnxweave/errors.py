"""The errors that onnxweave raises. Each message is written to be shown to a user as it is."""


class Error(Exception):
    """The base of all our errors. Raised itself when a check failed, or we did.

    `field` is the option at fault, by its name in `Options.from_text`, if just one is.
    """

    def __init__(self, *message: object, field: str | None = None) -> None:
        super().__init__(*message)
        self.field = field


class InvalidInput(Error):
    """The input or the call is wrong."""


class Unsupported(Error):
    """The input is valid, but cannot be handled safely in the way asked."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed, at a size that no limit had foreseen."""

"""The CUDA provider's options that are on or off."""

from onnxweave.errors import InvalidInput

_SPELLINGS = {"0": False, "1": True, "false": False, "true": True}


def is_on(name: str, value: object) -> bool:
    if (found := _SPELLINGS.get(str(value).lower())) is None:
        raise InvalidInput(f"the provider option {name} is 0 or 1, not {value!r}")
    return found

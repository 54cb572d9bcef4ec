"""What runs in a process whose system driver is ailing_driver.c."""

import os
import sys
import warnings
from unittest import mock

import onnxweave
from onnxweave.cuda import driver, libraries
from onnxweave.emulator import driver_library


def troubled(troubles, function, *arguments, **keywords):
    driver_library()
    driver.examine.cache_clear()
    with mock.patch.dict(os.environ, {name: str(value) for name, value in troubles.items()}):
        return function(*arguments, **keywords)


def opened_automatically(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        providers = onnxweave.session(model).get_providers()
    return providers, [str(warning.message) for warning in caught]


def optimised_and_asked_again(*arguments, **options):
    return onnxweave.optimize(*arguments, **options), onnxweave.gpu_obstacle()


def found_by_name(name, packages):
    """As ORT would look for it: before and after a user asks for the runtime library."""
    libraries.load_libraries.cache_clear()
    with mock.patch.object(sys, "path", [str(packages), *sys.path]):
        before = libraries.opens(name)
        onnxweave.runtime_library()
        return before, libraries.opens(name)

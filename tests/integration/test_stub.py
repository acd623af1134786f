"""meshattn/_C.pyi describes the module that was built."""

import inspect
import re
from collections.abc import Callable
from importlib.resources import files
from types import ModuleType
from typing import get_args, get_origin

from meshattn.ops import native

# How pybind11's signatures name each type.
SPELLINGS = {int: "int|SupportsInt", str: "str", tuple: "tuple", Callable: "object|handle"}


def conforms(value, annotation):
    origin, parts = get_origin(annotation), get_args(annotation)
    if not isinstance(value, origin or annotation):
        return False
    if origin is dict:
        return bool(value) and all(conforms(item, tuple[parts]) for item in value.items())
    if origin is tuple:
        return len(value) == len(parts) and all(map(conforms, value, parts))
    if origin is Callable:
        arguments = ", ".join(rf"\w+: [^,]*({SPELLINGS[get_origin(part) or part]})[^,]*" for part in parts[0])
        return bool(re.search(rf"\({arguments}\) -> {parts[1]}", value.__doc__))
    return True


def test_the_stub_has_every_name_with_its_type():
    stub = ModuleType("stub")
    exec(files("meshattn").joinpath("_C.pyi").read_text(), vars(stub))
    declared = inspect.get_annotations(stub)
    built = {name: value for name, value in vars(native.extension).items() if not name.startswith("_")}
    assert declared.keys() == built.keys()
    assert [name for name in built if not conforms(built[name], declared[name])] == []

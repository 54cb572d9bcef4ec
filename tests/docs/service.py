"""The service's settings, and what its OpenAPI document says."""

import json
from functools import cache
from types import SimpleNamespace

from pydantic import ByteSize

from onnxweave_service.api.app import create_app
from onnxweave_service.settings import PREFIX, Settings
from tests.docs.markdown import code, from_help, table


@cache
def openapi():
    return create_app(SimpleNamespace(settings=Settings.model_construct()), None).openapi()


def settings():
    rows = []
    for name, field in Settings.model_fields.items():
        assert field.description, f"the setting {name} has no description"
        default = None if field.default_factory else field.default  # That depends on the machine.
        if isinstance(default, ByteSize):
            default = default.human_readable(decimal=True).replace(".0", "")
        elif isinstance(default, bool):
            default = json.dumps(default)
        shown = "" if default in (None, ()) else f"`{default}`"
        rows.append((f"`{PREFIX}{name.upper()}`", shown, from_help(field.description)))
    return table(["Variable", "Default", "Meaning"], rows)


def variables():
    return {PREFIX + name.upper() for name in Settings.model_fields}


def routes():
    rows = [
        (f"`{method.upper()} {path}`", " ".join([route["description"], *_queries(route)]))
        for path, methods in openapi()["paths"].items()
        for method, route in methods.items()
    ]
    return table(["Route", "Meaning"], rows)


def submit_fields():
    body = openapi()["paths"]["/optimize"]["post"]["requestBody"]
    fields = body["content"]["multipart/form-data"]["schema"]["properties"]
    rows = [
        (f"`{name}`", _kind(field), from_help(field["description"]))
        for name, field in fields.items()
    ]
    return table(["Field", "Value", "Meaning"], rows)


def job_fields():
    return table(["Field", "Meaning"], _fields(openapi()["components"]["schemas"]["Envelope"]))


def _queries(route):
    """Those of a route that takes a form are its fields."""
    for query in () if "requestBody" in route else route.get("parameters", ()):
        if query["in"] == "query":
            schema = query["schema"]
            yield f"`{query['name']}`: " + (
                query.get("description")
                or ("Repeatable." if "items" in schema else None)
                or f"{schema['default']} by default, and at most {schema['maximum']:,.0f}."
            )


def _kind(field):
    single = field.get("items", field)
    kind = "file" if single.get("format") == "binary" else single["type"]
    if kind == "string":
        example = field["examples"][0]
        kind = f"`{example[0] if 'items' in field else example}`"
    return kind + ", repeatable" * ("items" in field)


def _fields(schema, prefix=""):
    """Inner fields that have a description get rows of their own. The others are only named."""
    for name, field in schema["properties"].items():
        inner, is_list = _referred(field)
        parts = inner.get("properties", {})
        described = {key: part for key, part in parts.items() if "description" in part}
        named = inner.get("enum") or [key for key in parts if key not in described]
        path = prefix + name + "[]" * is_list
        yield f"`{path}`", field["description"] + f" ({code(named)})" * bool(named)
        yield from _fields({"properties": described}, f"{path}.")


def _referred(field):
    """The schema that a field refers to, and whether the field is a list of those."""
    field = field.get("anyOf", [field])[0]
    name = field.get("items", field).get("$ref", "").rpartition("/")[2]
    return openapi()["components"]["schemas"].get(name, {}), bool(name) and "items" in field

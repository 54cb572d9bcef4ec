"""The service's settings, and what its OpenAPI document says."""

import json
import re
from functools import cache
from types import SimpleNamespace

from pydantic import ByteSize

from onnxweave_service.api.app import create_app
from onnxweave_service.settings import PREFIX, Settings
from tests.docs.markdown import from_help, listed, table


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
    rows = []
    for path, methods in openapi()["paths"].items():
        for method, route in methods.items():
            parameters = () if "requestBody" in route else route.get("parameters", ())
            queries = {p["name"]: _query(p) for p in parameters if p["in"] == "query"}
            meaning = route["description"] + _list("It takes", queries)
            rows.append((f"`{method.upper()} {path}`", meaning))
    return table(["Route", "Meaning"], rows)


def submit_fields():
    body = openapi()["paths"]["/optimize"]["post"]["requestBody"]
    rows = []
    for name, field in body["content"]["multipart/form-data"]["schema"]["properties"].items():
        single = field.get("items", field)
        value = "file" if single.get("format") == "binary" else single["type"]
        if value == "string":
            example = field["examples"][0]
            value = f"`{example[0] if 'items' in field else example}`"
        meaning = from_help(field["description"]) + " Repeatable." * ("items" in field)
        rows.append((f"`{name}`", value, meaning))
    return table(["Field", "Type or example", "Meaning"], rows)


def job_fields():
    schemas, rows = openapi()["components"]["schemas"], []
    for name, field in schemas["Envelope"]["properties"].items():
        kind = field.get("anyOf", [field])[0]
        inner = schemas.get(kind.get("items", kind).get("$ref", "").rpartition("/")[2], {})
        parts = {key: part.get("description") for key, part in inner.get("properties", {}).items()}
        details = _list("Each has" if "items" in kind else "It has", parts)
        details += _list("The values are", dict.fromkeys(inner.get("enum", ())))
        rows.append((f"`{name}`", field["description"] + details))
    return table(["Field", "Meaning"], rows)


def _query(parameter):
    schema = parameter["schema"]
    if "description" in parameter or "items" in schema:
        return parameter.get("description", "Repeatable.")
    return f"{schema['default']} by default, at most {schema['maximum']:,.0f}"


def _list(lead, remarks):
    """A sentence that names each, with its remark in brackets."""

    def named(name, remark):
        words = re.sub(r"^[A-Z][a-z]*\b", lambda word: word[0].lower(), remark or "").rstrip(".")
        return f"`{name}`" + f" ({words})" * bool(words)

    return f" {lead} {listed([named(*item) for item in remarks.items()])}." if remarks else ""

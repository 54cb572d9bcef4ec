"""Rewrites the parts of the reference that come from the code: python -m tests.docs.generate

A part lies between `<!-- generated: NAME ARGUMENTS -->` and `<!-- end -->`, and NAME is in `PARTS`.
"""

import re

from tests.docs import api, commands, service, tables
from tests.docs.manual import ROOT

PARTS = {
    "api": api.described,
    "commands": commands.described,
    "gpus": tables.gpus,
    "invocable": tables.invocable,
    "job-fields": service.job_fields,
    "model-limits": tables.model_limits,
    "operators": tables.operators,
    "ptx-limits": tables.ptx_limits,
    "routes": service.routes,
    "settings": service.settings,
    "submit-fields": service.submit_fields,
}
PART = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.S)
PAGES = sorted((ROOT / "docs" / "reference").glob("*.md"))


def regenerated(text):
    def part(match):
        name, *arguments = match[2].split()
        return f"{match[1]}{PARTS[name](*arguments)}\n{match[3]}"

    return PART.sub(part, text)


if __name__ == "__main__":
    for page in PAGES:
        old = page.read_text(encoding="utf-8")
        if (new := regenerated(old)) != old:
            page.write_text(new, encoding="utf-8")
            print(f"Rewrote {page.relative_to(ROOT)}")

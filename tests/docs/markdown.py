"""Writing Markdown."""

import re


def table(titles, rows):
    """A title that ends in a colon is that of a column of numbers."""
    rule = "".join("--:|" if title.endswith(":") else "---|" for title in titles)
    head, *body = (
        "| " + " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in row) + " |"
        for row in ([title.removesuffix(":") for title in titles], *rows)
    )
    return "\n".join([head, f"|{rule}", *body])


def listed(items):
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def code(names):
    return listed([f"`{name}`" for name in names])


def from_help(text):
    """Help is plain text. Flags, quoted values and names with a `_` or a dot become code."""
    names = r"--[\w-]*\w|\.\w+(?:\.\w+)*|\w+(?:[_.]\w+)+"
    return re.sub(rf'"(\w+)"|(?<![\w`])({names})', lambda m: f"`{m[1] or m[2]}`", text)

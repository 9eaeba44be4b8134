"""Put text from data, settings and folder names into Markdown, so that it is shown as it is and never as markup."""

import html
import re
from collections.abc import Sequence

_MARKUP = re.compile(
    r"""[\\`*\[\]~$]
    | (?<![^\W_])_ | _(?![^\W_])            # an underscore inside a word is no emphasis
    | (?<=\])\( | :(?=//) | (?<=www)\.      # a link's target, and addresses that GitHub makes into links
    | ^[#+-](?=[\s#+-])                     # a heading, a list or a rule
    """,
    re.VERBOSE | re.IGNORECASE,
)


def one_line(text: str) -> str:
    """Join the lines of the text, and spell out control characters, such as a terminal's escapes."""
    joined = " ".join(text.splitlines())
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in joined)


def escape(text: str) -> str:
    """Return Markdown that shows the text literally, on one line."""
    escaped = _MARKUP.sub(r"\\\g<0>", html.escape(one_line(text).strip(), quote=False))
    return re.sub(r"^(\d+)([.)]\s)", r"\1\\\2", escaped)  # a numbered list


def code(text: str) -> str:
    """Return a code span that holds the text, whatever backticks it has."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{one_line(text)}{padding}{fence}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return a table whose first row is the header. Each cell is one line of Markdown, as from `escape` or `code`."""
    head, *body = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])

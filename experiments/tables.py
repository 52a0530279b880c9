"""Markdown tables. Each goes into a page between its marks, `<!-- name -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable, Sequence


def short(x: float) -> str:
    return f"{x:.2e}".replace("e-0", "e-")


def table(head: str, rows: Iterable[Sequence[object]]) -> str:
    names, rows = head.split(" | "), list(rows)
    if not rows:
        return "Not yet run.\n"
    return "".join(f"| {' | '.join(map(str, r))} |\n" for r in [names, ["---"] * len(names), *rows])


def fill(page: str, tables: dict[str, str]) -> str:
    marks = r"(<!-- (\w+) -->\n)(.*?)(<!-- end -->)"
    return re.sub(marks, lambda m: m[1] + tables.get(m[2], m[3]) + m[4], page, flags=re.DOTALL)

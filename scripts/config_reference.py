"""Write docs/config-reference.md from the config's classes. A test checks that the page is current.

usage: uv run scripts/config_reference.py
"""

from itertools import groupby
from pathlib import Path

from shared.config.keys import documented_keys

PAGE = Path(__file__).parent.parent / "docs" / "config-reference.md"
INTRO = """# Config reference

Every key, with its default. `scripts/config_reference.py` writes this page from `src/shared/config/`.
`[[eval.env]]` takes the keys of `[[env]]`.
"""


def render():
    def table_of(entry):
        return entry[0].rpartition(".")[0]

    entries = [entry for entry in documented_keys() if not entry[0].startswith("eval.env.")]
    order = list(dict.fromkeys(map(table_of, entries)))
    lines = [INTRO]
    for table, rows in groupby(sorted(entries, key=lambda entry: order.index(table_of(entry))), table_of):
        title = f"`[[{table.replace('.N', '')}]]`" if table.endswith(".N") else f"`[{table}]`" if table else "Top level"
        lines += [f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, default, text in rows:
            default = default if default in ("required", "not set") else f"`{default}`"
            lines.append(f"| `{key.rpartition('.')[2]}` | {default} | {text} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

"""Write docs/api-reference.md and docs/command-reference.md from the code. A test checks that they are current.

usage: uv run scripts/api_reference.py
"""

import ast
import inspect
import itertools
from pathlib import Path

import tandem
from orchestrator.sandbox.sandbox import Outcome
from tandem.__main__ import make_parser

DOCS = Path(__file__).parent.parent / "docs"
API_INTRO = """# API reference

What `import tandem` gives. `scripts/api_reference.py` writes this page from the code, and
[the Python API](python-api.md) shows it in use.
"""
COMMAND_INTRO = """# Command reference

The subcommands of `tandem`. `scripts/api_reference.py` writes this page from the code. `rl`, `sft`, `trainer`,
`orchestrator` and `inference` take [only a config](configuration.md#commands).
"""
FIRST = ["train", "Run", "connect", "Client", "Reply", "Sample", "Sandbox", "Outcome", "Algorithm"]
# Other packages of Tandem call these, but they are no part of the promise to users.
INTERNAL = {
    "Algorithm": {"__init__", "open", "runner_for", "start", "why_untrainable", "assign_advantages", "keeps"}
    | {"samples_of", "token_advantages", "after_step"},
    "Client": {"__init__"},
    "Sandbox": {"transfer"},
}


def signature(node):
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix(", ")
    is_context = "asynccontextmanager" in map(ast.unparse, node.decorator_list)
    prefix = "async with " if is_context else "async " * isinstance(node, ast.AsyncFunctionDef)
    result = f" as {ast.unparse(node.returns.slice)}" if is_context else f" -> {ast.unparse(node.returns)}"
    if "property" in map(ast.unparse, node.decorator_list):
        return f"{node.name}: {ast.unparse(node.returns)}"
    return f"{prefix}{node.name}({arguments}){result}"


def members(node):
    """The declaration and the description of each public field and method."""
    for each, following in itertools.pairwise([*node.body, None]):
        if isinstance(each, ast.AnnAssign):
            is_described = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            declared = f"{each.target.id}: {ast.unparse(each.annotation)}"
            default = f" = {ast.unparse(each.value)}" if isinstance(each.value, ast.Constant) else ""
            name, entry = each.target.id, (declared + default, following.value.value if is_described else "")
        elif isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef):
            name, entry = each.name, (signature(each), ast.get_docstring(each) or "")
        else:
            continue
        if (name == "__init__" or not name.startswith("_")) and name not in INTERNAL.get(node.name, ()):
            yield entry


def api_section(name, public):
    [node] = ast.parse(inspect.getsource(public)).body
    yield f"## `{name}`\n"
    if not isinstance(node, ast.ClassDef):
        yield f"`{signature(node)}`\n\n{ast.get_docstring(node)}\n"
        return
    base = next((each.__name__ for each in public.__mro__[1:] if each.__name__ in tandem.__all__), None)
    is_algorithm = base and issubclass(public, tandem.Algorithm)  # each has a file, which says what it is
    yield f"{inspect.getdoc(inspect.getmodule(public) if is_algorithm else public)}\n" + (
        f"\nIt is a subclass of [`{base}`](#{base.lower()}).\n" if base else ""
    )
    if entries := [] if base else list(members(node)):
        yield from (f"- `{declared}`" + f"<br>{' '.join(text.split())}" * bool(text) for declared, text in entries)
        yield ""


def render_api():
    public = {name: getattr(tandem, name) for name in tandem.__all__} | {"Outcome": Outcome}
    rest = sorted(public.keys() - FIRST, key=lambda name: (name.endswith("Error"), name))
    return "\n".join([API_INTRO, *(part for name in FIRST + rest for part in api_section(name, public[name]))])


def command_section(name, command):
    yield f"## `tandem {name}`\n\n{command.description}\n"
    if command.epilog:
        yield f"{command.epilog}\n"
    if actions := [each for each in command._actions if each.dest != "help"]:
        yield "| Argument | Meaning |\n|---|---|"
    for action in actions:
        value = action.metavar or action.dest.upper()
        words = [*action.option_strings[-1:], *[value] * (action.nargs != 0), *["..."] * (action.nargs in ("+", "*"))]
        choices = f". One of {', '.join(f'`{each}`' for each in action.choices)}." if action.choices else ""
        assert action.help, f"tandem {name}: {action.dest} has no help"
        yield f"| `{' '.join(words)}` | {action.help[0].upper()}{action.help[1:] % vars(action)}{choices} |"
    yield from [""] * bool(actions)


def render_commands():
    [commands] = [each.choices for each in make_parser()._actions if each.dest == "command"]
    return "\n".join([COMMAND_INTRO, *(part for each in commands.items() for part in command_section(*each))])


PAGES = {DOCS / "api-reference.md": render_api, DOCS / "command-reference.md": render_commands}

if __name__ == "__main__":
    for page, render in PAGES.items():
        page.write_text(render(), encoding="utf-8")

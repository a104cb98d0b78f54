"""A contract for import-linter that also sees modules which are imported by their name, as `resolve` does."""

import ast
import graphlib
import re
from collections.abc import Iterator, Set
from pathlib import Path

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class NoCycle(Contract):
    """No module imports itself through others: at its top, within a function, or by a name in a string."""

    package = fields.StringField()
    ignore_names_in = fields.ListField(subfield=fields.StringField(), required=False)

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        modules = {self.package, *graph.find_descendants(self.package)}
        imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
        for module in modules - set(self.ignore_names_in or ()):
            imports[module] |= set(named_modules(_source(module), modules))
        try:
            graphlib.TopologicalSorter({module: each - {module} for module, each in imports.items()}).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(" -> ".join(check.metadata["cycle"]))


def named_modules(source: str, modules: Set[str]) -> Iterator[str]:
    """Those that a string names, as `a.b` or `a.b.attribute`.

    `f"a.{name}"` stands for the modules of `a` that other strings of the source name, or else for all of them.
    """
    nodes = ast.walk(ast.parse(source))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    first_words = {text.partition(".")[0] for text in texts}
    for text in texts:
        if not re.fullmatch(r"\w+\.[\w.]*", text):
            continue
        parent = text.rpartition(".")[0]
        if text.endswith("."):
            children = {module for module in modules if module.rpartition(".")[0] == parent}
            yield from {module for module in children if module.removeprefix(text) in first_words} or children
        elif text in modules:
            yield text
        elif parent in modules and "." in parent:  # `runner.check` in a message imports nothing
            yield parent


def _source(module: str) -> str:
    path = Path(*module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")

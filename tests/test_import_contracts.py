from pathlib import Path

import pytest
from grimp import ImportGraph

from tests.import_contracts import NoCycle


@pytest.mark.parametrize(
    ("source", "cycle"),
    [
        ("import_module('app.high')", {"app.high", "app.low"}),
        ("resolve('app.high.function')", {"app.high", "app.low"}),
        ("resolve(f'app.{name}.function')", {"app.high", "app.low"}),
        ("kind = 'other.Class'; resolve(f'app.{kind}')", set()),
        ("print('see app.high for more')", set()),
    ],
)
def test_a_cycle_through_a_modules_name_is_found(source, cycle):
    Path("app").mkdir()
    for name, text in {"__init__": "", "high": "import app.low", "low": source, "other": ""}.items():
        Path(f"app/{name}.py").write_text(text)
    graph = ImportGraph()
    for module in ("app", "app.other"):
        graph.add_module(module)
    graph.add_import(importer="app.high", imported="app.low")
    check = NoCycle("no cycle", {}, {"package": "app"}).check(graph, verbose=False)
    assert check.kept == (not cycle)
    assert set(check.metadata.get("cycle", ())) == cycle

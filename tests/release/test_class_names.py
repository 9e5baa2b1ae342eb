import ast
from collections import defaultdict

from tests.release.surface import ROOT, source_files


def test_no_two_classes_share_a_name():
    """So that a search, a traceback or a doc that names a class means one class."""
    places = defaultdict(list)
    for path in source_files():
        if "_pb2" in path.name:  # generated
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert len(places) > 100
    shared = [f"{name}: {', '.join(found)}" for name, found in places.items() if len(found) > 1]
    assert not shared, "\n".join(shared)

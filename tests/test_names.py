"""Rules for the names in the source."""

import ast
from collections import Counter

from tests.support.source import source_trees


def public_classes():
    tops = (node for tree in source_trees().values() for node in tree.body)
    return [node for node in tops if isinstance(node, ast.ClassDef) and node.name[0] != "_"]


def test_every_public_class_has_a_docstring():
    assert len(public_classes()) > 300
    assert [node.name for node in public_classes() if not ast.get_docstring(node)] == []


def test_a_class_name_is_used_once():
    counts = Counter(node.name for node in public_classes())
    assert [name for name, count in counts.items() if count > 1] == []

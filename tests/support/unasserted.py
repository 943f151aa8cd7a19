"""Finding calls of `orch` in the tests whose exit status nothing looks at."""

import ast

_RUNNERS = ("orch", "orch_process")
_CHECKS = ("status", "succeeded", "refused")


def unasserted_calls(source):
    """Yield each call whose outcome is neither checked at once, checked by name in its function, nor returned."""
    tree = ast.parse(source)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for call in ast.walk(tree):
        if not isinstance(call, ast.Call) or getattr(call.func, "id", None) not in _RUNNERS:
            continue
        parent = scope = parents[call]
        if getattr(parent, "attr", None) in _CHECKS or isinstance(parent, ast.Return | ast.Lambda):
            continue
        if isinstance(parent, ast.NamedExpr) and getattr(parents[parent], "attr", None) in _CHECKS:
            continue
        while not isinstance(scope, ast.FunctionDef):
            scope = parents[scope]
        target = parent.targets[0] if isinstance(parent, ast.Assign) else getattr(parent, "target", None)
        name = getattr(target, "id", None)
        later = [n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == name and n.lineno > call.lineno]
        rebound = min((n.lineno for n in later if isinstance(n.ctx, ast.Store)), default=scope.end_lineno + 1)
        if not any(n.lineno < rebound and getattr(parents[n], "attr", None) in _CHECKS for n in later):
            yield call

"""A digest of a function's source code, by which a resumed run detects an edited --extra_loss."""

import ast
import inspect
from pathlib import Path
from types import ModuleType

import xxhash

from stateplay_models.errors import UserError


def compute_source_digest(module: ModuleType, function_name: str) -> str:
    """Return a digest of the module's code, and of the module that defines the function if that is another one.

    Paths, comments, formatting and functions that `function_name` does not use have no effect on it.
    """
    module_path = getattr(module, "__file__", None)
    if not (module_path and module_path.endswith(".py")):
        raise UserError(
            f"--extra_loss {function_name}: {module.__name__} has no Python source, so a resumed run could not "
            "detect a change to it. Call it from a function in a .py file."
        )
    sources = [_read_normalized_source(Path(module_path), function_name)]

    function = inspect.unwrap(getattr(module, function_name))
    if inspect.isfunction(function):
        defining_path = Path(function.__code__.co_filename)
        if defining_path.is_file() and not defining_path.samefile(module_path):
            outermost_name = function.__code__.co_qualname.partition(".")[0]
            sources.append(_read_normalized_source(defining_path, outermost_name))
    return xxhash.xxh3_64_hexdigest("\n".join(sources).encode())


def _read_normalized_source(path: Path, function_name: str) -> str:
    """Return the file's top-level statements, without the plain functions that nothing else in the result names."""
    statements = ast.parse(path.read_bytes()).body
    used_names = {function_name}
    while True:
        used_statements = [statement for statement in statements if _is_used(statement, used_names)]
        nodes = [node for statement in used_statements for node in ast.walk(statement)]
        referenced_names = {node.id for node in nodes if isinstance(node, ast.Name)}
        if referenced_names <= used_names:
            return "\n".join(map(ast.unparse, used_statements))
        used_names |= referenced_names


def _is_used(statement: ast.stmt, used_names: set[str]) -> bool:
    """Any statement but the definition of an undecorated function may have side effects, and counts as used."""
    if isinstance(statement, ast.FunctionDef) and not statement.decorator_list:
        return statement.name in used_names
    return True

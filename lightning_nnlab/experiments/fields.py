"""Setting the fields of a config by their dotted names."""

from typing import Any


def assign(node: Any, path: list[str], value: Any, field: str) -> None:
    """Set a dotted field. `init_args` may be left out, and a list's item is named by index or by class."""
    key: Any = path[0]
    if isinstance(node, list):
        names = [item.get("class_path", "").split(".")[-1] if isinstance(item, dict) else "" for item in node]
        if names.count(key) == 1:
            key = names.index(key)
        elif key.isdecimal() and int(key) < len(node):
            key = int(key)
        else:
            raise ValueError(
                f"{field}: {key!r} must be an index below {len(node)}, or the class of just one item"
            )
    elif not isinstance(node, dict):
        raise ValueError(f"{field}: {key!r} cannot be set inside {node!r}")
    elif "class_path" in node and key not in ("class_path", "init_args", "dict_kwargs"):
        node = node.setdefault("init_args", {})
    current = node[key] if isinstance(node, list) else node.get(key)
    if path[1:]:
        node[key] = {} if current is None else current
        assign(node[key], path[1:], value, field)
    elif isinstance(value, dict) and "class_path" not in value and _is_section(current, field):
        for name, item in value.items():  # several fields that change together
            assign(current, name.split("."), item, f"{field}.{name}")
    else:
        node[key] = value


def _is_section(node: Any, field: str) -> bool:
    return isinstance(node, dict) and ("class_path" in node or field == "trainer")

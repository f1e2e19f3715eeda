"""Bounds what YAML would become, before anything is built from it."""

import yaml

from trimtab_core.errors import InvalidInputError

Loader = yaml.CSafeLoader


def check_yaml(text: str | bytes, *, depth: int, values: int, characters: int) -> None:
    """Each limit is counted with aliases expanded. Bad syntax raises `yaml.YAMLError`.

    The parser needs no stack, and the composer does: libyaml's would overflow it.
    """
    seen_values = seen_characters = 0
    # For each open collection: its anchor, the totals at its start, and its deepest level so far.
    opened: list[tuple[str | None, int, int]] = []
    deepest = [0]
    # Each anchor's values, characters and levels. One that is still open holds itself.
    anchors: dict[str | None, tuple[int, int, int]] = {}
    for event in yaml.parse(text, Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, first_value, first_character = opened.pop()
            reached = deepest.pop()
            deepest[-1] = max(deepest[-1], reached)
            size = seen_values - first_value, seen_characters - first_character
            anchors[anchor] = (*size, reached - len(opened))
            continue
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, seen_values, seen_characters))
            deepest.append(len(opened))
            anchors[event.anchor] = (0, 0, depth)
            added = (1, 0, 0)
        elif isinstance(event, yaml.ScalarEvent):
            added = anchors[event.anchor] = (1, len(event.value), 0)
        elif isinstance(event, yaml.AliasEvent):
            added = anchors.get(event.anchor, (0, 0, 0))
        else:
            continue
        seen_values, seen_characters = seen_values + added[0], seen_characters + added[1]
        deepest[-1] = max(deepest[-1], len(opened) + added[2])
        if deepest[-1] > depth:
            raise too_deep(depth)
        if seen_values > values or seen_characters > characters:
            raise InvalidInputError(
                f"the file is too large once its aliases are expanded: over {values:,} values or "
                f"{characters:,} characters"
            )


def too_deep(depth: int) -> InvalidInputError:
    return InvalidInputError(f"the file is nested more than {depth} deep")

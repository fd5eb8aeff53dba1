"""Reading a user's YAML file."""

from typing import Any

import yaml

from bronx_gnn.errors import BadInput
from bronx_gnn.storage.location import Location, size_of

_MAX_BYTES = 1 << 20


def read_yaml(path: Location) -> Any:
    try:
        if size_of(path) > _MAX_BYTES:
            raise BadInput(f"{path} is over a megabyte, which no settings file is. Check the path.")
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{path}, line {line}: {error.problem}. Correct the YAML.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise BadInput(f"{path} is not YAML text. Save it as UTF-8.") from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        # YAML lets the second of two equal keys win, which would drop a whole section without a word.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" appears twice', problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

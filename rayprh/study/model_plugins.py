"""Resolution and checking of predictors that a sweep names as FILE.py:CLASS."""

from collections.abc import Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

from pydantic import JsonValue

from rayprh.config import ModelSpec
from rayprh.plugins import Plugin, resolve_plugin
from rayprh.plugins.dependencies import compute_file_digest, is_user_file
from rayprh.plugins.plugin import Dependency
from rayprh.store import compute_cache_key
from rayprh.study.graph import Graph

# A study resolves each plugin once, so that all of its jobs have the same version of the file.
_plugins_by_graph: WeakKeyDictionary[Graph, dict[ModelSpec, Plugin]] = WeakKeyDictionary()


def _iterate_strings(value: JsonValue) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def resolve_predictor(spec: ModelSpec, directory: Path) -> Plugin:
    """Pin the class `spec.architecture`, and every file that a string in `spec.arguments` names.

    Raises:
        InputError: The plugin's file, relative to `directory`, cannot be read or imported.
    """
    plugin = resolve_plugin(spec.architecture, directory, instantiate=False)
    base_directories = (Path(plugin.path).parent, directory, Path())
    candidates = [base / text for text in _iterate_strings(spec.arguments) for base in base_directories]
    paths = dict.fromkeys(path.resolve() for path in candidates if is_user_file(path))
    if not paths:
        return plugin
    files = [Dependency(str(path), compute_file_digest(path)) for path in paths]
    digest = compute_cache_key([plugin.digest, *(file.digest for file in files)])
    return plugin.model_copy(update={"digest": digest, "dependencies": (*plugin.dependencies, *files)})


def resolve_model_plugin(spec: ModelSpec, graph: Graph) -> tuple[ModelSpec, Plugin | None]:
    """Return `spec` without the plugin's directory, which cache keys exclude, and the plugin, if any."""
    if not spec.is_plugin:
        return spec, None
    plugins = _plugins_by_graph.setdefault(graph, {})
    if spec not in plugins:
        plugins[spec] = resolve_predictor(spec, graph.directory)
    return spec.model_copy(update={"architecture": str(plugins[spec])}), plugins[spec]


def check_predictor(spec: ModelSpec, directory: Path = Path()) -> list[str]:
    """Return the protocol violations of the plugin `spec.architecture`, on synthetic inputs of 4 tokens.

    Raises:
        InputError: As `resolve_predictor`.
    """
    from rayprh.models import Architecture
    from rayprh.models.checker import list_plugin_violations

    architecture = Architecture(tokens=4, visual_dim=16, proprio_dim=2, action_dim=6, history=3, model=spec)
    return list_plugin_violations(resolve_predictor(spec, directory), architecture)

"""Finds a pipeline's examples, reads their own files, and checks what they wait for."""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from msgspec.structs import replace

from ci_toolkit.config.document import Document
from ci_toolkit.model.config import Example, Pipeline
from ci_toolkit.model.errors import InputError, nearest
from ci_toolkit.repo.globs import folders_matching


def find_examples(name: str, pipeline: Pipeline, root: Path) -> dict[str, Example]:
    """Each example's settings, by its folder from the root. `after` then names such folders too."""
    folders = folders_matching(pipeline.examples, root)
    if not folders:
        raise InputError(f"pipeline {name}: `examples` matches no folder in {root}. Correct it.")
    for pattern in pipeline.examples:
        if not pattern.startswith("!") and not folders_matching([pattern], root):
            raise InputError(
                f"pipeline {name}: {pattern!r} in `examples` matches no folder in {root}. "
                "Correct or remove it."
            )
    examples = {folder: _read(root / folder / pipeline.example_file, folders) for folder in folders}
    try:
        TopologicalSorter({folder: example.after for folder, example in examples.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        raise InputError(
            f"{root / cycle[0] / pipeline.example_file}: {' waits for '.join(cycle)}. "
            "Remove one of these from `after`."
        ) from error
    return examples


def _read(path: Path, folders: list[str]) -> Example:
    if not path.is_file():
        return Example()
    document = Document(path)
    example = document.convert(document.table, Example)

    def folder_of(name: str) -> str:
        found = [name] if name in folders else [f for f in folders if f.endswith(f"/{name}")]
        if len(found) != 1:
            advice = f"Choose among {', '.join(found)}." if found else nearest(name, folders)
            document.fail(("after",), f"{name!r} is not one example of this pipeline. {advice}")
        return found[0]

    return replace(example, after=tuple(folder_of(name.rstrip("/")) for name in example.after))

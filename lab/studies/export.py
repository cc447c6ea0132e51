"""Exports the results of a blind study."""

from pathlib import Path

from msgspec.structs import replace

from fabula.agents.validation import reraise_as_bad_input
from fabula.bus.errors import BadInput
from fabula.engine.files import write_private_file
from fabula.engine.runtime import open_runtime
from fabula.lab.studies.design import Design, load_study
from fabula.lab.studies.participants import ParticipantRegistry
from fabula.lab.studies.results import StudyResults, format_result_files
from fabula.lab.studies.stored_design import check_stored_labels, read_design
from fabula.scenarios import documents
lazy from fabula.lab.life.labels import get_key_path


async def study(path: str | Path, out: str | Path | None = None) -> StudyResults:
    """Return the progress of the study that the file `path` defines.

    If `out` is given, create that directory with the results as files for `rank`, `calibrate` or `life_labels`. A
    started study uses its stored design, not the file's. Raise BadInput if the file is invalid or `out` exists.
    """
    with reraise_as_bad_input():
        name = documents.load_document(Path(path), Design).name
    async with open_runtime() as runtime:
        store = runtime.store
        design = await read_design(store, name) or await check_stored_labels(store, load_study(Path(path)))
        results, tasks = await ParticipantRegistry(store, design).compute_results()
    if out is None:
        return results
    files = {Path(out, name): text.encode("utf-8-sig") for name, text in format_result_files(design, tasks).items()}
    if design.pairs:
        design = design if design.pair_key else design.apply_edit(load_study(Path(path)))
        if not design.pair_key:
            key_path = get_key_path(Path(design.design.pairs))
            raise BadInput(f"the key file {key_path} is missing; put it beside its sheet")
        files[get_key_path(Path(out, "pairs.csv"))] = design.pair_key
    try:
        Path(out).mkdir(mode=0o700)
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}; give a new directory") from None
    for file, content in files.items():
        write_private_file(file, [content])
    return replace(results, files=list(map(str, files)))

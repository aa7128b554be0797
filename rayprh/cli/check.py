"""`rayprh check`."""

from pathlib import Path
from typing import Annotated

import typer

from rayprh.cli.options import DEFAULT_OUTPUT, Output, Overrides, Storage, open_study


def check(
    target: Annotated[str, typer.Argument(help="FILE.py:CLASS, an environment, an encoder, or a sweep.")],
    overrides: Overrides = None,
    storage: Storage = None,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Test a sweep, or an environment, encoder, predictor or solver against its protocol.

    For a predictor, --set gives its settings, such as model.arguments.size=4.
    """
    from rayprh.config.loading import PRESETS
    from rayprh.study.component_checks import check_component
    from rayprh.study.preflight import run_preflight_checks
    from rayprh.study.status import StudyStatus

    if target.lower() in PRESETS or Path(target).suffix.lower() in (".yaml", ".yml"):
        study = open_study(target, None, overrides, storage, output)
        run_preflight_checks(StudyStatus(study))
        print(f"{study.sweep.name} is a valid sweep of {len(study.jobs)} jobs")
    else:
        print(check_component(target, overrides or ()))

"""Transfer a job's run directory from the head node to the submitter, as a ZIP file in the store."""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rayprh import tables
from rayprh.engine.publishing import PUBLICATION_FILE, REPORT_ENTRIES, archive_superseded_report
from rayprh.store.filesystem import FileSystem


@dataclass(frozen=True)
class ReportArchive:
    """The file `reports/NAME.zip` of a store."""

    filesystem: FileSystem
    name: str

    @property
    def _path(self) -> str:
        return f"reports/{self.name}.zip"

    def clear(self) -> None:
        """Clear the archive of an earlier job."""
        self.filesystem.write(self._path, b"")

    def upload_report(self, run_directory: Path) -> None:
        """Upload `run_directory`."""
        with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(run_directory.rglob("*")):
                archive.write(path, path.relative_to(run_directory))
        self.filesystem.write(self._path, data.getvalue())

    def download_report(self, run_directory: Path) -> bool:
        """Download into `run_directory`, and return whether the job uploaded a report.

        An earlier report is copied to `history/` first, and the user's own files are preserved.
        """
        if not (data := self.filesystem.read(self._path)):
            return False
        has_earlier_report = any((run_directory / name).exists() for name in REPORT_ENTRIES)
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = archive.namelist()
            publication = json.loads(archive.read(PUBLICATION_FILE)) if PUBLICATION_FILE in names else {}
            archive_superseded_report(run_directory, publication)
            for schema in tables.SCHEMAS.values():
                (run_directory / "data" / schema.file_name).unlink(missing_ok=True)
            if has_earlier_report:  # The build below replaces them, and removes the earlier run's own files.
                names = [name for name in names if PurePosixPath(name).parts[0] not in REPORT_ENTRIES[1:]]
            archive.extractall(run_directory, names)
        if has_earlier_report:
            from rayprh.report import build_report

            build_report(run_directory)
        return True

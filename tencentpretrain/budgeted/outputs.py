"""The files that `train` leaves besides those of its `pretrain` step."""

import logging
import shutil
from pathlib import Path

from tencentpretrain.checkpoint.state import STATE_FILE, read_state
from tencentpretrain.config import groups
from tencentpretrain.config.settings import Settings
from tencentpretrain.config.tools import ReportConfig
from tencentpretrain.errors import InputError
from tencentpretrain.files import ledger
from tencentpretrain.files.atomic import check_output, write_atomically
from tencentpretrain.tools.convert import convert_to_huggingface
from tencentpretrain.tools.report import write_report

logger = logging.getLogger(__name__)


class Outputs:
    """Names the files after --output_model_path, and makes the last three from a finished run."""

    def __init__(self, output: str | Path) -> None:
        self.model = Path(output)
        self.report, self.export = Path(f"{output}.html"), Path(f"{output}.hf")
        self.state, folder = Path(f"{output}.state"), Path(f"{output}.plan")
        self.tokenizer, self.dataset, self.plan = folder / "tokenizer.json", folder / "dataset.pt", folder / "plan.json"

    @property
    def has_state(self) -> bool:
        """Whether a run has saved itself here."""
        return (self.state / STATE_FILE).exists()

    def check(self) -> None:
        """Fail before the work if a file cannot or must not be written."""
        for path in (*self._existing(), self.model, self.report, self.export / "config.json", self.plan):
            check_output(path, create=False)

    def clear(self, deletes: bool) -> None:
        """Take an earlier result away, so that none of it passes for the new run's."""
        for path in self._existing():
            if deletes:
                path.unlink()
            else:
                ledger.aside_of(self.model).take(path)

    def finish(self) -> dict[Path, str]:
        """Write the best checkpoint, the report and the export. Return why any of them could not be made."""
        best = Path(f"{self.model}-best")
        with ledger.own_files():
            progress = read_state(self.state).progress
            if progress.best_score is None:
                best = Path(f"{self.model}-{progress.checkpoints[-1]}")
            with best.open("rb") as source, write_atomically(self.model) as copy:
                shutil.copyfileobj(source, copy)
            report = Settings([ReportConfig], {"run_paths": self.model, "output_path": self.report})
            export = Settings(groups.EXPORT, {"input_model_path": self.model, "output_model_path": self.export})
            faults = {}
            for path, write, settings in (
                (self.report, write_report, report),
                (self.export, convert_to_huggingface, export),
            ):
                try:
                    write(settings)
                except InputError as error:  # The model is worth having without them.
                    faults[path] = str(error).removeprefix(f"{self.model}: ")
        return faults

    def _existing(self) -> list[Path]:
        own = (self.model, self.report, *sorted(self.export.rglob("*")), self.tokenizer, self.dataset, self.plan)
        return [path for path in own if path.is_file()]

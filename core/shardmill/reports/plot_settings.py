"""The parameters of `plot` that all kinds share."""

from dataclasses import dataclass
from pathlib import Path

from shardmill.errors import UsageError
from shardmill.settings import Settings, option


@dataclass(frozen=True, kw_only=True)
class PlotSettings(Settings):
    sample: str | None = option(
        None, "The sample to draw: its key or, if no key is spelled so, its position.", metavar="KEY_OR_INDEX"
    )
    out: Path = option("plot.png", "The picture to write: .png, .svg or .pdf.")

    def check(self) -> None:
        if self.out.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError(f"--out {self.out}: give a name that ends in .png, .svg or .pdf.")
        if not self.out.parent.is_dir():
            raise UsageError(f"--out {self.out}: there is no folder {self.out.parent}. Make it first.")

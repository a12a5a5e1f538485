"""Temperature and power, where they can be read without privileges."""

import shutil
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

from quantledger.errors import BadInput, StageFailed

HWMON = Path("/sys/class/hwmon")
_EVERY_SECONDS = 2
_GPU_QUERY = ("--query-gpu=temperature.gpu,power.draw", "--format=csv,noheader,nounits")


class Sensors:
    """Keeps the highest reading of any one sensor, from a thread that mostly sleeps."""

    def __init__(self, max_celsius: float | None, max_watts: float | None) -> None:
        self._limits = {"celsius": max_celsius, "watts": max_watts}
        self.peaks: dict[str, float] = {}
        self._gpu_tool = shutil.which("nvidia-smi")
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_reading, daemon=True)

    def __enter__(self) -> Self:
        self._read()
        for unit, limit in self._limits.items():
            if limit is not None and unit not in self.peaks:
                raise BadInput(f"max_{unit} is set, but this machine shows no sensor for it.")
        if self.peaks:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def check(self) -> None:
        for unit, limit in self._limits.items():
            if limit is not None and self.peaks[unit] > limit:
                raise StageFailed(
                    f"The sweep was halted: a sensor read {self.peaks[unit]:g} {unit},"
                    f" and max_{unit} is {limit:g}."
                )

    def _keep_reading(self) -> None:
        while not self._done.wait(_EVERY_SECONDS):
            self._read()

    def _read(self) -> None:
        for unit, pattern, scale in (
            ("celsius", "*/temp*_input", 1e3),
            ("watts", "*/power*_input", 1e6),
            ("watts", "*/power*_average", 1e6),
        ):
            for path in HWMON.glob(pattern):
                with suppress(OSError):  # the device is asleep, or the file is root's
                    self._note(unit, path.read_text(), scale)
        if self._gpu_tool:
            with suppress(OSError, subprocess.SubprocessError):
                table = subprocess.check_output([self._gpu_tool, *_GPU_QUERY], text=True, timeout=5)
                for row in table.splitlines():
                    for unit, text in zip(("celsius", "watts"), row.split(","), strict=False):
                        self._note(unit, text, 1)

    def _note(self, unit: str, text: str, scale: float) -> None:
        with suppress(ValueError):  # [N/A]
            self.peaks[unit] = max(self.peaks.get(unit, 0), float(text) / scale)

"""A progress bar that appears only if the work turns out to be long."""

import contextlib
import threading
import time
from typing import Any

PATIENCE = 5.0  # seconds before a bar appears unasked


class Progress(contextlib.AbstractContextManager["Progress"]):
    """Counts the `total` fits of a batch, or without a total the steps of a single fit.

    `show` forces the bar or hides it.
    """

    def __init__(self, total: int | None, show: bool | None) -> None:
        self.total, self.show, self.count = total, show, 0
        self.due = time.monotonic() + (0 if show else PATIENCE)
        self.bar: Any = None
        self.lock = threading.Lock()

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def step(self, finished: int, loglik: float) -> None:
        """The host took a step, after which so many fits were finished."""
        if self.total is None:
            self._advance(1, f"W = {loglik:.8g}")
        else:
            self._advance(finished, "")

    def block(self, fits: int) -> None:
        """A compiled loop ran so many fits."""
        if self.total is not None:
            self._advance(fits, "")

    def _advance(self, count: int, remark: str) -> None:
        if self.show is False:
            return
        with self.lock:
            self.count += count
            if self.bar is None and time.monotonic() >= self.due:
                from tqdm import tqdm

                unit = "step" if self.total is None else "fit"
                self.bar = tqdm(total=self.total, unit=unit, leave=bool(self.show), miniters=0)
            if self.bar is not None:
                done = min(self.count, self.total or self.count)
                if done < self.count:
                    remark = f"{self.count - done} further runs of hard fits"
                self.bar.set_postfix_str(remark, refresh=False)
                self.bar.update(done - self.bar.n)


SILENT = Progress(None, show=False)

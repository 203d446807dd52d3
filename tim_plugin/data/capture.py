"""Writes capture files. docs/api.md describes the format."""

import errno
import gzip
import json
import math
import os
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import ByteSize

from tim_plugin.data.capture_budget import Share, base64_bytes, fit, held_bytes, thinning
from tim_plugin.data.image_check import RowImages
from tim_plugin.data.images import as_base64
from tim_plugin.data.passthrough import turn_starts
from tim_plugin.data.rollouts import Rollouts, Rows
from tim_plugin.data.route_codec import encode_routes
from tim_plugin.data.trajectory import Trajectory
from tim_plugin.errors import TimError, describe
from tim_plugin.log import logger

# A row with images is of format 2. Any other is of format 1, which earlier releases read too.
FORMAT = 1
IMAGES_FORMAT = 2
# How long training waits for the disk to take the previous capture, and at the end of the run for the last.
_PATIENCE_SECONDS = 0.1
_CLOSE_SECONDS = 30.0


def capture_record(
    trajectory: Trajectory, trainer_log_probs: Sequence[float] | None = None, **facts: object
) -> dict[str, object]:
    """Returns one line of a capture file. Facts that are None are left out."""

    def sampled(values: Sequence[float]) -> list[float | None]:
        # JSON has no NaN, so null under the mask stands for a value that is not finite.
        return [v if m and math.isfinite(v) else None for m, v in zip(trajectory.mask, values, strict=True)]

    record = {
        "format": FORMAT,
        "token_ids": list(trajectory.token_ids),
        "mask": list(trajectory.mask),
        "rollout_log_probs": sampled(trajectory.rollout_log_probs),
        "trainer_log_probs": None if trainer_log_probs is None else sampled(trainer_log_probs),
        "turns": turn_starts(trajectory.mask),
        "weight_versions": trajectory.weight_versions,
        "routes": None if trajectory.routes is None else encode_routes(trajectory.routes),
        **facts,
    }
    return {key: value for key, value in record.items() if value is not None}


class ImageKeys:
    """The keys of a file's rows that hold images. Each image is written with the first row that has it."""

    def __init__(self, files: Mapping[str, bytes], budget: float = math.inf) -> None:
        self._files = files
        self._room = budget
        self._written: set[str] = set()

    def of(self, images: RowImages | None) -> dict[str, Any]:
        """A row gets all of its images or none, since it cannot be rescored with some."""
        if images is None:
            return {}
        new = [digest for digest in dict.fromkeys(images.digests) if digest not in self._written]
        data = {}
        if all(digest in self._files for digest in new):
            size = sum(base64_bytes(len(self._files[digest])) for digest in new)
            if size <= self._room:
                data = {digest: as_base64(self._files[digest]) for digest in new}
                self._room -= size
                self._written.update(new)
        return {
            "format": IMAGES_FORMAT,
            "images": images.digests,
            "image_options": images.options or None,
            "image_difference": images.difference and asdict(images.difference),
            "image_data": data or None,
        }


def write_capture(path: Path, records: Iterable[dict[str, object]], mode: int = 0o666) -> None:
    """Write a file that appears whole or not at all, gzipped if its name ends in .gz. The umask applies to `mode`."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.touch(mode)
        with partial.open("wb") as file:
            with gzip.GzipFile(path.name, "wb", 6, file) if path.suffix == ".gz" else nullcontext(file) as sink:
                for record in records:
                    sink.write(json.dumps(record, allow_nan=False, separators=(",", ":")).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


class CaptureWriter:
    """One file a step, written on a thread, so that no failure and no stalled disk reaches training.

    `write_rows` thins out what it writes to keep within `step_bytes` and `total_bytes`. Nothing is ever deleted.
    """

    def __init__(
        self,
        directory: str | Path,
        prefix: str = "step",
        step_bytes: int | None = None,
        total_bytes: int | None = None,
    ) -> None:
        self.directory = Path(directory).expanduser().absolute()
        self.failures = 0
        self._prefix = prefix
        self._step_bytes = step_bytes
        self._total_bytes = total_bytes
        self._held = self._passed_over = 0
        self._said: set[object] = set()
        # In every name, so that a resumed run, or another one in the same folder, overwrites nothing.
        self._run = f"{time.strftime('%Y%m%dT%H%M%S')}-{secrets.token_hex(3)}"
        self._thread: threading.Thread | None = None
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            probe = self.directory / f".{self._run}.partial"
            probe.touch()
            probe.unlink()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise TimError(
                    f"cannot write to tim.capture.dir {str(self.directory)!r}: {error.strerror}. "
                    "Choose another folder, or set ++tim.capture.dir=null"
                ) from None
            logger.warning("%s is full. Captures are skipped until there is room.", self.directory)
        self._measure_folder()

    def path(self, step: int) -> Path:
        return self.directory / f"{self._prefix}-{step:07d}-{self._run}.jsonl"

    def write(self, step: int, records: Iterable[dict[str, object]]) -> None:
        """`records` is consumed on the thread, so a generator's cost and errors stay there too."""
        if not self.wait(_PATIENCE_SECONDS):
            self.fail(step, "the previous capture is still being written")
            return
        self._thread = threading.Thread(target=self._write, args=(step, records), daemon=True)
        self._thread.start()

    def write_rows(
        self,
        step: int,
        rollouts: Rollouts,
        trainer: Rows | None,
        rows: list[int],
        extras: Mapping[int, Mapping[str, object]] | None = None,
        /,
        in_batch_order: bool = False,
        **facts: object,
    ) -> None:
        """Writes some rows of a batch, with the `trainer`'s log-probs. `extras` has further keys for single rows.

        The last of `rows` are the first to be left out.
        """
        if not (share := self._share(step, rollouts, rows)):
            return
        try:
            if rollouts.load_routes and share.routed:
                loaded = rollouts.load_routes(share.routed)
            else:
                loaded = ()
            routes = dict(zip(share.routed, loaded, strict=True))
            sizes = rollouts.load_kept_sizes(share.rows) if rollouts.load_kept_sizes else ()
            kept_sizes = {row: own.tolist() for row, own in zip(share.rows, sizes, strict=False) if own is not None}
            advantages = dict(zip(share.rows, rollouts.mean_advantages(share.rows), strict=True))
        except Exception as error:
            self.fail(step, f"{type(error).__name__}: {error}")
            return

        def records() -> Iterator[dict[str, object]]:
            image_keys = self._image_keys(rollouts, share)
            for row in sorted(share.rows) if in_batch_order else share.rows:
                yield capture_record(
                    rollouts.trajectory(row, routes.get(row)),
                    None if trainer is None else rollouts.spread(row, trainer[row]),
                    id=rollouts.ids[row],
                    step=step,
                    trainer_version=rollouts.trainer_version,
                    advantage=advantages[row] if math.isfinite(advantages[row]) else None,
                    routes_omitted=True if rollouts.load_routes and row not in routes else None,
                    kept_sizes=kept_sizes.get(row),
                    **image_keys.of(rollouts.images(row)),
                    **facts,
                    **(extras or {}).get(row, {}),
                )

        self.write(step, records())

    def wait(self, seconds: float = _CLOSE_SECONDS) -> bool:
        """Returns whether the last capture was finished within `seconds`."""
        if self._thread:
            self._thread.join(seconds)
        return not (self._thread and self._thread.is_alive())

    def _image_keys(self, rollouts: Rollouts, share: Share) -> ImageKeys:
        """The rows are worth writing without their images too."""
        digests = [digest for row in share.rows if (images := rollouts.images(row)) for digest in images.digests]
        files: Mapping[str, bytes] = {}
        if digests and rollouts.load_images and share.image_bytes > 0:
            try:
                files = rollouts.load_images(list(dict.fromkeys(digests)), share.image_bytes)
            except Exception as error:
                self._say_once("images", f"A capture is written without its images: {describe(error)}.")
        return ImageKeys(files, share.image_bytes)

    def _share(self, step: int, rollouts: Rollouts, rows: list[int]) -> Share | None:
        with_routes, every = thinning(self._held, self._total_bytes)
        if every > 1 or (rollouts.load_routes and not with_routes):
            self._say_once(
                every,
                f"{self.directory} holds {_size(self._held)} of captures, and tim.capture.total_bytes is "
                f"{_size(self._total_bytes)}. From step {step}, "
                + (
                    f"one capture in {every} is written, with no routes"
                    if every > 1
                    else "captures are written without routes"
                )
                + ". Nothing is deleted: move some away, or raise the budget.",
            )
        self._passed_over = self._passed_over + 1 if self._passed_over + 1 < every else 0
        if self._passed_over:
            return None
        share = fit(rollouts, rows, self._step_bytes, with_routes)
        lacks_routes = bool(rollouts.load_routes) and with_routes and len(share.routed) < len(share.rows)
        if (lacks_rows := len(share.rows) < len(rows)) or lacks_routes:
            routes = f", and routes for {len(share.routed)}" if lacks_routes else ""
            self._say_once(
                "rows" if lacks_rows else "routes",
                f"The capture of step {step} has {len(share.rows)} of {len(rows)} rows{routes}, to fit "
                f"tim.capture.step_bytes, which is {_size(self._step_bytes)}. Later captures are reduced in the same "
                "way.",
            )
        return share

    def _say_once(self, kind: object, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger.warning("%s", message)

    def _measure_folder(self) -> None:
        """Measures it again each time, since other runs may add captures and the user may move some away."""
        if self._total_bytes is not None:
            with suppress(OSError):
                self._held = sum(held_bytes(self.directory))

    def _write(self, step: int, records: Iterable[dict[str, object]]) -> None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            write_capture(self.path(step), records)
        except Exception as error:
            self.fail(step, f"{type(error).__name__}: {error}")
        self._measure_folder()

    def fail(self, step: int, reason: str) -> None:
        self.failures += 1
        logger.warning(
            "The capture of step %d was not written to %s: %s. Training goes on.", step, self.directory, reason
        )


def _size(size: int | None) -> str:
    return ByteSize(size or 0).human_readable(decimal=True)

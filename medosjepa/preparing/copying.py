"""Making a plan's copies on all cores, beside any number of other commands that do the same.

The commands never talk to each other. Whoever holds a copy's lock makes it, and the others go on to
the next video and come back later. A killed command's locks fall free, so others take over.
"""

import math
import threading
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import cv2

from medosjepa.archive.store import mark_prepared_folder
from medosjepa.archive.transcode import NothingToCopy, write_copy
from medosjepa.core.interrupts import stop_requests
from medosjepa.core.observer import Observer
from medosjepa.core.storage.files import PARTIAL_PREFIX, ensure_folder
from medosjepa.preparing.plan import Job, Plan, without_frames
from medosjepa.video.frames import UnreadableSource
from medosjepa.video.source_reading import unchanged

_MAX_THREADS = 15  # for one video; a decoder adds a spare, and FFmpeg advises against more than 16


class _Taken(Exception):
    """Another command is making this copy."""


@dataclass(slots=True)
class _Task:
    job: Job
    work: float  # in CPU-seconds, roughly
    visits: int = 0  # how often it was found taken
    frames_read: int = 0

    @property
    def work_done(self) -> float:
        return self.work * min(self.frames_read / max(self.job.frames, 1), 0.99)


def make_copies(plan: Plan, jobs: list[Job], processes: int, observer: Observer) -> set[str]:
    """Return once each job has its copy, or its entry in `plan.failures`.

    Threads suffice, because decoding, scaling and encoding all release the GIL.

    Args:
        processes: how many commands are expected to share the jobs.

    Returns:
        The names of the copies that this command made.
    """
    tasks = (_Task(job, max(job.cost()[0], 1e-6)) for job in jobs)
    queue = deque(sorted(tasks, key=lambda task: -task.work))
    total = sum(task.work for task in queue)
    finished = 0.0  # the work of the tasks that have ended
    running: dict[Future[bool], _Task] = {}
    made = set()
    has_waited = False
    executor = ThreadPoolExecutor(plan.cores)
    # Every core has its own frames, and OpenCV's threads would only spin beside them.
    opencv_threads = cv2.getNumThreads()
    cv2.setNumThreads(0)  # not 1, which in a forked process waits for threads that are gone
    with stop_requests(observer.note) as stopped:
        try:
            while queue or running:
                done = finished + sum(task.work_done for task in running.values())
                while queue and len(running) < plan.cores:
                    task = queue.popleft()
                    # A video gets threads in proportion to its part of the remaining work.
                    # Otherwise a long one would go on alone while the other cores are idle.
                    share = processes * task.work / max(total - done, task.work)
                    threads = min(math.ceil(plan.cores * share), plan.cores, _MAX_THREADS)
                    running[executor.submit(_copy, plan, task, threads, stopped, observer)] = task
                ended = wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done
                if stopped.is_set():
                    raise KeyboardInterrupt(
                        "The finished copies are kept. Run the same command to go on."
                    )
                for future in ended:
                    task = running.pop(future)
                    try:
                        if future.result():  # an error such as a full disk stops every job
                            made.add(task.job.name)
                    except UnreadableSource as error:
                        plan.failures[task.job.source.name] = without_frames(error)
                    except _Taken:
                        task.visits += 1
                        queue.append(task)
                        if task.visits > 1 and not has_waited:
                            has_waited = True
                            observer.note("Waiting for the copies that other commands are making.")
                        continue
                    finished += task.work
                detail = f"{len(jobs) - len(queue) - len(running)} of {len(jobs)} videos"
                observer.progress("Preparing", done, total, detail)
        finally:
            stopped.set()
            executor.shutdown()
            cv2.setNumThreads(opencv_threads)
    return made


def _copy(
    plan: Plan, task: _Task, threads: int, stopped: threading.Event, observer: Observer
) -> bool:
    """Make one copy unless it exists, and tell whether this call made it."""
    job = task.job
    # Trying a held lock takes a second, so on the first visit a partial copy counts as taken.
    if not task.visits and (plan.root / f"{PARTIAL_PREFIX}{job.name}").exists():
        raise _Taken

    def on_frame() -> None:
        if stopped.is_set():
            raise KeyboardInterrupt
        task.frames_read += 1

    def fill(partial: Path) -> None:
        plan.refuse_if_known_empty(job)  # another command may have found that meanwhile
        try:
            # Another video under this name would be copied without its own masks.
            with unchanged(job.source, job.fingerprint):
                write_copy(
                    partial,
                    job.source,
                    job.fingerprint,
                    job.edits,
                    on_frame,
                    observer.warn,
                    threads,
                )
        except NothingToCopy as error:
            plan.remember_empty(job, error)
            raise
        mark_prepared_folder(plan.root)

    def give_way(_: str) -> None:
        raise _Taken

    return ensure_folder(plan.root / job.name, fill, give_way, stopped)

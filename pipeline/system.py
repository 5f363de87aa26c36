"""All that Linux, macOS and Windows do differently.

No other module asks which of them it runs on.
"""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

IGNORES_CASE = sys.platform in ("darwin", "win32")  # in file names, as their disks come
CAN_REMOVE_OPEN_FILES = sys.platform != "win32"
_OF_A_FILE_BROWSER = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|desktop\.ini")
_AT_FDCWD = -100  # tells renameat2 that relative paths start at the working folder
_EXCHANGE = 2  # the flag is the same for Linux's renameat2 and macOS's renamex_np
_WINDOWS_RENAME_PAUSES = (0.1, 0.4, 1.5, 3)  # seconds between tries
_WINDOWS_LONGEST_PATH = 259  # characters, unless long paths are turned on


# Files.


def try_lock(file: IO[Any], shared: bool) -> bool:
    """Locks a file, or returns False if another holder is in the way.

    The lock ends when the file is closed, or with the process.
    """
    import portalocker

    mode = portalocker.LOCK_SH if shared else portalocker.LOCK_EX
    try:
        portalocker.lock(file, mode | portalocker.LOCK_NB)
    except portalocker.AlreadyLocked:
        return False
    return True


def remove_unless_open(path: Path) -> None:
    """Removes a file if it can. Windows keeps one that any process has open or mapped."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        if CAN_REMOVE_OPEN_FILES:
            raise


def view_of(file: io.BufferedReader, offset: int, count: int) -> memoryview:
    """Returns `count` bytes of a file from `offset` on, which the caller may change.

    They are mapped copy-on-write, so the file itself never changes. On Windows they are read
    instead, as a mapped file cannot be removed there.
    """
    if not CAN_REMOVE_OPEN_FILES:
        return copy_of(file, offset, count)
    lead = offset % mmap.ALLOCATIONGRANULARITY  # a mapping must start at a multiple of that
    pages = mmap.mmap(file.fileno(), lead + count, offset=offset - lead, access=mmap.ACCESS_COPY)
    return memoryview(pages)[lead:]


def copy_of(file: io.BufferedReader, offset: int, count: int) -> memoryview:
    """Reads `count` bytes of a file from `offset` on into new memory."""
    copy = memoryview(bytearray(count))
    file.seek(offset)
    if file.readinto(copy) < count:
        raise ValueError("it is cut off")
    return copy


def write_at(file: io.FileIO, pieces: list[memoryview], offset: int) -> int:
    """Writes the pieces in order at `offset`, perhaps not all, and returns the bytes written."""
    if hasattr(os, "pwritev"):
        return os.pwritev(file.fileno(), pieces, offset)
    file.seek(offset)
    return file.write(pieces[0])


def start_flush(file: io.FileIO, offset: int, count: int) -> None:
    """Advises Linux to start writing those pages out, so that little is left for `flush`."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), offset, count, os.POSIX_FADV_DONTNEED)


def flush(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, has reached the disk."""
    if sys.platform == "win32" and path.is_dir():
        return  # it cannot be opened, and NTFS journals its names
    mode = os.O_RDWR if sys.platform == "win32" else os.O_RDONLY
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync stops at the drive's own cache
            import fcntl

            with suppress(OSError):  # a network's disk does not have it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically, and returns whether it could. Windows and NFS cannot."""
    if sys.platform == "win32":
        return False
    libc = ctypes.CDLL(None)
    first_name = os.fsencode(first)
    second_name = os.fsencode(second)
    if hasattr(libc, "renameat2"):  # Linux
        return libc.renameat2(_AT_FDCWD, first_name, _AT_FDCWD, second_name, _EXCHANGE) == 0
    if hasattr(libc, "renamex_np"):  # macOS
        return libc.renamex_np(first_name, second_name, _EXCHANGE) == 0
    return False


def rename(path: Path, target: Path) -> None:
    """Renames a file or a folder, and on Windows tries a few times.

    There a virus scanner or the indexer holds a new file for a moment, and with it its folder.
    """
    if sys.platform == "win32":
        for pause in _WINDOWS_RENAME_PAUSES:
            with suppress(PermissionError):
                path.rename(target)
                return
            time.sleep(pause)
    path.rename(target)


def link(source: Path, path: Path) -> None:
    """Gives a file a second name: by a symbolic link, a hard one, or else a copy.

    On Windows a symbolic link needs a privilege, and a hard one the same drive.
    """
    for make in (os.symlink, os.link):
        with suppress(OSError):
            return make(source, path)
    shutil.copyfile(source, path)


def changed_ns(path: Path, status: os.stat_result) -> int:
    """Returns when a file last changed, given its `stat()`.

    Unlike the modification time, no copy or archive sets that back.
    """
    if sys.platform == "win32":  # whose st_ctime is the time of creation
        import msvcrt

        get_information = ctypes.windll.kernel32.GetFileInformationByHandleEx
        basic_info_class = 0
        basic_info = (ctypes.c_int64 * 5)()  # created, read, written, changed, and the attributes
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            if not get_information(handle, basic_info_class, basic_info, len(bytes(basic_info))):
                raise ctypes.WinError()
        changed_ticks = basic_info[3]
        ticks_before_1970 = 116_444_736_000_000_000
        ns_per_tick = 100
        return (changed_ticks - ticks_before_1970) * ns_per_tick
    return status.st_ctime_ns


# Names.


def listing(folder: Path, pattern: str | None = None) -> list[Path]:
    """Lists a folder, or what a pattern matches in it, in the same order on every system.

    What Finder and Explorer leave in a folder for themselves is left out.
    """
    # Not glob("*"), which would take a folder that we may not read for an empty one.
    paths = folder.glob(pattern) if pattern else folder.iterdir()
    kept = [path for path in paths if not _OF_A_FILE_BROWSER.fullmatch(path.name)]
    return sorted(kept, key=lambda path: path.parts)


def lies_in(path: Path, folder: Path) -> bool:
    """Whether a path is the folder or lies inside it. Both must be resolved.

    The disk is asked too, as it may take two spellings for one name.
    """
    if path.is_relative_to(folder):
        return True
    if not folder.exists():
        return False
    return any(step.exists() and step.samefile(folder) for step in (path, *path.parents))


def forbidden_in(name: str) -> str | None:
    """Returns the first character of a name that no file's name can hold on this system."""
    if sys.platform != "win32":
        return None
    match = re.search(r'[<>:"|?*]', name)
    return match[0] if match else None


@cache
def longest_path() -> int | None:
    """Returns the most characters that a path may have, if there is a limit that people meet."""
    if sys.platform == "win32":
        import winreg

        settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
            if winreg.QueryValueEx(key, "LongPathsEnabled")[0]:
                return None
        return _WINDOWS_LONGEST_PATH
    return None


def split_words(text: str) -> list[str]:
    """Splits text as a shell would. Where a backslash parts folders, it escapes nothing."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.commenters = ""
    if sys.platform == "win32":
        words.escape = ""
    return list(words)


def cache_folder() -> Path:
    """Returns the default cache. XDG_CACHE_HOME holds on every system, as it does for the Hub's."""
    import platformdirs

    if home := os.environ.get("XDG_CACHE_HOME"):
        return Path(home, "quantkiln")
    return platformdirs.user_cache_path("quantkiln", appauthor=False)


# Memory.


def total_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def peak_memory() -> int:
    """Returns the most memory that this process has held, in bytes.

    Only on Linux does it start anew with `reset_peak_memory`.
    """
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # which is in bytes there
    match = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return int(match[1]) * 1024 if match else 0


def reset_peak_memory() -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_bytes(b"5")  # the code that resets VmHWM


# Processes.


@contextmanager
def own_process(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program that ends with this block, or with this process, and so do all that it starts.

    A watcher ends them when its standard input closes, which happens even if we are killed.
    """
    since = time.time()
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
    with process:
        # The watcher is this very file, run as a script.
        watcher = [sys.executable, "-P", __file__, str(process.pid), str(since)]
        try:
            with subprocess.Popen(watcher, stdin=subprocess.PIPE, start_new_session=True):
                yield process
        finally:
            _end_with_descendants(process.pid, since)  # the watcher may not have got so far


def _end_with_descendants(pid: int, since: float) -> None:
    """Kills a process and all that it has started.

    The process was started after `since`, in a session of its own.
    """
    if sys.platform != "win32":
        # PermissionError is macOS's answer when all have ended.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        return
    import psutil

    # Windows has no sessions, so there we go by parents. The list grows as it is walked.
    family = []
    for process in psutil.process_iter(["ppid"]):
        if pid in (process.pid, process.info["ppid"]):
            family.append(process)
    ended = []
    for member in family:
        with suppress(psutil.Error):
            # An older process is not ours: it is the child of one that had the same pid before.
            if member.create_time() >= since - 1:
                family += member.children()
                member.kill()
                ended.append(member)
    psutil.wait_procs(ended, timeout=30)  # their files are open until then


if __name__ == "__main__":  # the watcher of `own_process`
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdin.buffer.read()
    _end_with_descendants(int(sys.argv[1]), float(sys.argv[2]))

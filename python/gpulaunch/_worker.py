"""What a worker runs for a function: python -m gpulaunch._worker NAME. The name is for ps."""

import linecache
import os
import pickle
import sys
import traceback
from pathlib import Path

from gpulaunch import _files


def main() -> None:
    directory = Path(os.environ.pop(_files.DIRECTORY_VARIABLE))
    if not directory.is_dir():
        raise FileNotFoundError(
            f"this node cannot see {directory}. Call gpulaunch from a directory that the nodes share"
        )
    # Before the function can change these variables.
    result_file = _files.result_file(directory, int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"]))
    sys.path[:], sys.argv[:], cells = pickle.loads((directory / _files.CONTEXT).read_bytes())
    linecache.cache.update(cells)
    # Before 3.13, Python's own reads only real files.
    if cells and sys.excepthook is sys.__excepthook__:
        sys.excepthook = traceback.print_exception
    function, arguments = pickle.loads((directory / _files.CALL).read_bytes())
    try:
        result = function(*arguments)
    except SystemExit as ending:
        if ending.code:
            raise
        result = None
    result_file.write_bytes(_files.pickled(result, "the result"))


if __name__ == "__main__":
    main()

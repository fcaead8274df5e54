"""python -m gpulaunch is the gpulaunch command, with this interpreter for the workers."""

import os
import signal
import sys

from gpulaunch._program import find_program, with_this_python

if __name__ == "__main__":
    # Python ignores these, which a program would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        program = find_program()
    except FileNotFoundError as error:
        print(f"gpulaunch: {error}", file=sys.stderr)
        sys.exit(127)
    os.execve(program, [program, *sys.argv[1:]], with_this_python(os.environ))

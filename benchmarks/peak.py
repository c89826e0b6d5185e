"""Run a command, and then print its peak memory in bytes on a line of its own.

On Linux a process starts with its parent's peak. So a benchmark that holds a model asks this small one.
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    subprocess.run(sys.argv[1:], check=True)
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))

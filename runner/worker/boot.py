"""The worker's entry point: `python boot.py TASK FDS`, under any interpreter. runner/launching.py starts it.

It loads this package from its own files. Putting the package's parent on the path would bring along the rest of
the supervisor's site-packages, whose torch is not the vendor's.
"""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.util.spec_from_file_location("runner", here.parent / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["runner"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["runner"])

    from runner.worker import fork_server, main

    task, inherited, *arguments = sys.argv[1:]
    fds = [int(fd) for fd in inherited.split(",")]
    if task == "warm":
        fork_server.serve(fds[0], preload=arguments[0].split(), import_paths=arguments[1:])
    else:
        main.main(events_fd=fds[0], task=task, job_fd=fds[1])

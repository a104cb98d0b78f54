"""The worker's entry point: `python boot.py EVENTS_FD TASK JOB_FD`, under any interpreter.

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

    channel, task, *arguments = sys.argv[1:]
    if task == "warm":
        fork_server.serve(int(channel), arguments[0].split(), arguments[1:])
    else:
        main.main(int(channel), task, int(arguments[0]))

"""A real tracking server that dies under a job."""

from pathlib import Path

from tests.processes import status_of, wait_for
from tests.support import command, finish, read_result, start

WAITING = """
import pathlib, time, torch
def make():
    while not pathlib.Path("go").exists():
        time.sleep(0.1)
    return torch.nn.Linear(4, 3)
"""


def test_the_job_finishes_and_sync_completes_the_same_run(server, tmp_path):
    def runs():
        experiment = server.client.get_experiment_by_name(tmp_path.name)
        return [run.info.run_id for run in server.client.search_runs([experiment.experiment_id])] if experiment else []

    Path("waiting.py").write_text(WAITING)
    server.start()
    job = start(
        "model=custom", "model.factory=waiting.make", "model.input_shape=[4]", "mode=train", "hydra.run.dir=out"
    )
    [run] = wait_for(runs)
    wait_for(lambda: server.client.list_artifacts(run))
    server.kill()
    Path("go").touch()
    done, result = finish(job), read_result()
    assert (done.returncode, result["evidence"], len(result["losses"])) == (0, "matched", 12)
    assert "python -m runner sync" in done.stderr

    server.start()
    assert command("sync", "out").stdout == "Recorded 1 job; MLflow had 0.\n"
    assert (runs(), status_of(read_result(), server.client), read_result()["warnings"]) == ([run], "FINISHED", [])
    assert [point.value for point in server.client.get_metric_history(run, "loss")] == result["losses"]

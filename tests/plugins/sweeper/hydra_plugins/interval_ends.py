"""A sweeper that chooses its own trials, as Optuna's does. It tries the two ends of an interval, one batch for each."""

import json
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper


class OptunaSweeper(Sweeper):
    def __init__(self, n_trials):
        pass

    def setup(self, *, hydra_context, task_function, config):
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments):
        [varied] = [each for each in OverridesParser.create().parse_overrides(arguments) if each.is_interval_sweep()]
        fixed, returned = [each for each in arguments if each != varied.input_line], []
        for number, value in enumerate((varied.value().start, varied.value().end)):
            [job] = self.launcher.launch([[*fixed, f"{varied.key_or_group}={value}"]], initial_job_idx=number)
            returned.append(job.return_value)
        Path("returned.json").write_text(json.dumps(returned))


NODE = {"_target_": f"{__name__}.OptunaSweeper", "n_trials": 5}  # more than it runs, as with Optuna's grid sampler
ConfigStore.instance().store("interval_ends", NODE, group="hydra/sweeper")

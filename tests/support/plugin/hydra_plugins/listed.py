import json
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper


class Listed(Sweeper):
    """A sweeper that launches the trials it is given, having had Hydra compose them as Ax does."""

    def __init__(self, batch):
        self.batch = [list(overrides) for overrides in batch]

    def setup(self, *, hydra_context, task_function, config):
        self.hydra_context, self.config = hydra_context, config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context, task_function, config
        )

    def sweep(self, arguments):
        batch = [[*arguments, *overrides] for overrides in self.batch]
        self.validate_batch_is_legal(batch)
        told = [each.return_value for each in self.launcher.launch(batch, 0)]
        Path("told.json").write_text(json.dumps(told))

"""Hydra's source of users' YAML files, reading them as all other text is read."""

import io
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from runner.files import read_text


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own refuses UTF-16, and overlooks a header behind a byte order mark. Its registry wants the same name."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        if not file.is_file():
            return super().load_config(config_path)
        stream = io.StringIO(text := read_text(file))
        stream.name = str(file)  # for a syntax error's message
        return ConfigResult(self.provider, self.full_path(), OmegaConf.load(stream), self._get_header_dict(text))


def register() -> None:
    SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource

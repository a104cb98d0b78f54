"""Files from Hugging Face's hub, through its usual cache."""

from __future__ import annotations

from pathlib import Path

from runner.errors import InvalidInput, describe


def download(repository: str, name: str, advice: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download  # a vendor's environment needs it for downloads alone

        return Path(hf_hub_download(repository, name))
    except Exception as error:
        raise InvalidInput(f"cannot get {name} of {repository} ({describe(error)}). {advice}") from error

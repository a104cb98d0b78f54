"""MLSDK's contexts on one board.

No example of PFN's returns to an earlier context, or invalidates one that is not current, so either may fail.
"""

from __future__ import annotations

import logging
from typing import Any

from runner.errors import describe

log = logging.getLogger(__name__)


class Contexts:
    def __init__(self, api: Any, board: Any) -> None:
        self._api, self._board = api, board
        self._current: Any = None
        self._can_return = True

    def new(self) -> Any:
        self._leave()
        self._api.Context.switch_context(context := self._api.Context(self._board))
        self._current = context
        return context

    def enter(self, context: Any) -> bool:
        """False if the SDK does not return to it. The host then has the tensors that it held."""
        if context is not self._current and self._can_return:
            self._leave()
            try:
                self._api.Context.switch_context(context)
                self._current = context
            except Exception as error:
                self._can_return = False
                log.warning(f"MLSDK does not return to an earlier context ({describe(error)}), so programs load anew.")
        return context is self._current

    def free(self, context: Any) -> None:
        if hasattr(context, "invalidate") and self.enter(context):
            self._current = None
            context.invalidate()

    def _leave(self) -> None:
        if self._current is not None:
            self._current.synchronize()

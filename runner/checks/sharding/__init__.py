"""The checks of a step that runs on several ranks. `parity` needs nothing further, since it is given whole tensors.

`agreement` is the check `sharding`. `layers` and `update` are the checks of those names, with every rank taking part.
"""

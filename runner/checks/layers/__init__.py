"""`layers`: each layer by itself, on the inputs and incoming gradients that the device really had.

A tap is a tensor that enters or leaves a module. `survey` finds the taps, `program` makes a step that returns their
values and gradients, and `replay` repeats the step on the host, replacing each tapped tensor by the device's.
"""

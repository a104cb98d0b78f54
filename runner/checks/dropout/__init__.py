"""`randomness`: what the other checks switch off.

`draws` tests each random operator, and `slope` tests the program that trains.
"""

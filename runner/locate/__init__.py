"""`locate=true`: the smallest module that is wrong by itself, found using only the Device interface."""

"""`locate=true`: the smallest module that is wrong by itself, found through the Device interface alone."""

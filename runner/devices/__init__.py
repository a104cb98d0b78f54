"""One module for each kind of device. None is imported until a job asks for it."""

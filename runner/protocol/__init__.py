"""What crosses between the supervisor and the worker, as plain data. Nothing here needs torch."""

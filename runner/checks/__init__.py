"""The checks. Each must be able to fail; where one could not, it is reported as not run."""

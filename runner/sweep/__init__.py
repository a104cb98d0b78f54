"""Many jobs under one of Hydra's launchers: naming them, resuming them, and summing them up."""

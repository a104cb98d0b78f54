"""What a job does with its step: infer or train. No mode asks which device it has."""

name: check

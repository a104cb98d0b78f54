name: infer

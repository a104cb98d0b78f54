_target_: runner.datasets.text.Text
path: null
text: null
vocab: null # by default that of model.hub_id

_types_:
  text: str
  vocab: path
_libraries_: [tokenizers]

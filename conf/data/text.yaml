_target_: runner.datasets.text.Text
path: null
text: null
column: null # of a table; by default `text`
vocab: null # by default that of model.hub_id

_types_:
  text: str
  column: str
  vocab: path
_libraries_: [tokenizers]

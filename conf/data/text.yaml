_target_: runner.datasets.text.Text
path: null
text: null
vocab: null # by default that of model.hub_id

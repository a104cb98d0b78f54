_target_: runner.datasets.bert_records.BertRecords
path: ???
workers: 1

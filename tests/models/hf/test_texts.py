"""`data=text`: tables are read by their headings, and only what a job reads is tokenized."""

import csv
import dataclasses
import itertools
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import processors

from runner.data import DataRequest, Feed
from runner.datasets import corpus
from runner.datasets.bert_text import SPECIAL
from runner.datasets.text import Text
from runner.errors import InvalidInput
from runner.model import InputSpec, TextSpec, TokenSpec
from runner.storage.checkpoint import IN_BLOCKS, METADATA_KEY
from runner.tasks.tokenizers import ByteTokenizer
from tests.models.hf.support import WORDS, saved, tiny
from tests.support import passes, run_job

TEXTS = ['He said "hi", twice.', "two\nlines; naïve", "007"]
RECORDS = [{"id": number, "text": text, "label": number % 2} for number, text in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
SIZES = {"vocabulary_size": 300, "sequence_length": 32}


def request(task="causal_lm", *, training=False, examples=None, **tokens):
    if task == "bert_pretraining":
        inputs = InputSpec(text=TextSpec(12, 3, 30, ""))
    else:
        inputs = InputSpec(task=task, tokens=TokenSpec("any", **{**SIZES, **tokens}))
    return DataRequest(inputs, training, 2, 1, 0, examples=examples)


def write(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in content))
    else:
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, content[0], dialect="excel" if path.suffix == ".csv" else "excel-tab")
            writer.writeheader()
            writer.writerows(content)
    return name


def decoded(dataset, key="input_ids"):
    """Each byte is a token, and padding is 0 or less."""
    tokens = (dataset.example(index)[key] for index in range(len(dataset)))
    return [bytes(each[each > 0].tolist()).decode() for each in tokens]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tsv", "parquet"])
def test_each_format_gives_the_texts_and_their_labels(suffix):
    dataset = Text(request("text_classification"), write(f"texts.{suffix}", RECORDS))
    assert decoded(pickle.loads(pickle.dumps(dataset))) == TEXTS
    assert (dataset.classes, dataset.labels, dataset.classes_are_numbers) == (["0", "1"], [0, 1, 0], True)
    assert decoded(Text(request(), ".")) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", 'sep=;\nOur texts\n\nid; Text \n1;a, b\n;\n2;"""c"" d";\n', None),
        ("a.csv", 'text\n"a, b"\n"""c"" d"\n', None),
        ("a.tsv", 'sentence\tlabel\na, b\t1\n"c" d\t0\n', "sentence"),
        ("a.tsv", 'a, b\n"c" d\n', None),
        ("a.tsv", 'id,text\n1,"a, b"\n2,"""c"" d"\n', None),
        ("a.csv", 'Exported,today\nid,text\n1,"a, b"\n2,"""c"" d"\n', None),
        ("a.json", '{"body": "a, b"}\n\n{"body": null}\n{"id": 1, "body": "\\"c\\" d"}', "body"),
    ],
)
def test_tables_as_people_save_them(name, content, column):
    assert decoded(Text(request(), write(name, content), column=column)) == ["a, b", '"c" d']


def test_two_stray_quotes_do_not_join_rows():
    assert decoded(Text(request(), write("a.tsv", 'text\tid\n"a\t1\nb"\t2\n'))) == ['"a', 'b"']


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'source\ttarget\n"a ""b""."\t"c ""d""."\ne\tf\n'),
        ("a.tsv", 'a "b".\tc "d".\ne\tf\n'),
        ("a.txt", 'a "b".\tc "d".\ne\tf\n'),
        ("a.jsonl", [{"target": 'c "d".', "text": 'a "b".', "source": "web"}, {"source": "e", "target": "f"}]),
    ],
)
def test_pairs(name, content):
    dataset = Text(request("seq2seq"), write(name, content))
    assert (decoded(dataset), decoded(dataset, "labels")) == (['a "b".', "e"], ['c "d".', "f"])


@pytest.mark.parametrize(
    ("task", "name", "content", "complaint"),
    [
        ("causal_lm", "a.tsv", "sentence\tlabel\nA film.\t1\n", "data.column: it has 'label', 'sentence'"),
        ("causal_lm", "a.tsv", "A film.\t1\n", "line 1 has 2 columns, and none is headed text"),
        ("causal_lm", "a.tsv", 'text\n"a ""b"""\n"c\n', "line 2 is quoted as by a spreadsheet"),
        ("causal_lm", "a.csv", "A film.,1\n", "no column 'text'"),
        ("causal_lm", "a.csv", "text,text\na,b\n", "2 columns named 'text'"),
        ("causal_lm", "a.csv", "text,label\nYes, fine,1\n", "line 2 has 3 columns"),
        ("causal_lm", "a.csv", 'id,text\n1,"Yes\n2,No\n', "line 2: a cell begins with a quote"),
        ("causal_lm", "a.jsonl", [{"text": "a"}, {"txt": "b"}], "line 2 has no column 'text'"),
        ("causal_lm", "a.jsonl", [{"text": 1}], "line 1: text must be text, not 1"),
        ("causal_lm", "a.json", '[\n{"text": "a"}\n]', "one whole object on each line"),
        ("causal_lm", "a.jsonl", [{"text": "cut \ud83d"}], "half of a surrogate pair"),
        ("causal_lm", "a.parquet", "text", "as Parquet"),
        ("causal_lm", "a.jsonl", [{"messages": [{"from": "human"}]}], "a list of roles"),
        ("causal_lm", "a.csv", [{"messages": CHAT}], "a list of roles"),
        ("causal_lm", "a.jsonl", [{"messages": CHAT}], "need a chat template"),
        ("seq2seq", "a.tsv", "source\ttarget\nYes.\tJa.\tCC-BY\n", "line 2 has 3 columns"),
        ("seq2seq", "a.tsv", "Yes.\tJa.\tCC-BY\n", "none is headed source and target"),
        ("seq2seq", "a.csv", "text,summary\na,b\n", "no targets"),
        ("text_classification", "a.jsonl", [{"text": "a", "label": [1, 2]}], "label must be one class"),
        ("text_classification", "a.csv", "text,label\na,3.8\n", "label must be one class"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(task, name, content, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        Text(request(task, training=True), write(name, content))


def test_a_folder_of_plain_texts_and_tables():
    write("books/a.txt", "a book")
    write("books/metadata.csv", "file,author\na.txt,unknown\n")
    assert decoded(Text(request(), "books")) == ["a book"]
    write("books/more.jsonl", RECORDS)
    with pytest.raises(InvalidInput, match=r"set data\.column=text"):
        Text(request(), "books")
    Path("books/metadata.csv").unlink()
    assert decoded(Text(request(), "books", column="text")) == TEXTS


def test_rows_without_a_label_are_left_out(caplog):
    dataset = Text(request("text_classification"), write("a.csv", "text,label\na,10.0\nb,\nc,2\n"))
    assert (decoded(dataset), dataset.classes, dataset.labels) == (["a", "c"], ["2", "10"], [1, 0])
    assert "1 texts have no label" in caplog.text


def test_only_parquet_needs_pyarrow(monkeypatch):
    keys = (*tiny("llama"), "device=cpu", "data=text", f"data.path={write('a.parquet', RECORDS)}")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    result = run_job(*keys)
    assert result.exit_code == 3
    assert "pip install pyarrow" in result.message


def test_a_classifier_learns_the_labels_of_a_table():
    for split, animal in (("train", "cat"), ("val", "dog")):
        texts = itertools.product(("good", "bad"), (f"the {animal}", "a tree"))
        write(f"reviews/{split}/a.csv", [{"review": f"{word} {rest}", "label": word} for word, rest in texts])
    keys = (*saved("AutoModelForMaskedLM", "bert"), "model.task=text_classification", "device=cpu", "data=text")
    keys += ("data.path=reviews", "data.column=review")
    trained = passes(*keys, "mode=train", "mode.epochs=20", "optimizer.lr=0.01", "mode.min_accuracy=0.9")
    assert [(each["input"], each["top5"][0]["label"]) for each in trained.predictions[::2]] == [
        ("good the dog", "good"),
        ("bad the dog", "bad"),
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("task", "new_tokens", "expected"),
    [("causal_lm", 0, "[END] a the cat on sat"), ("generation", 4, "[END] a the cat on")],
)
def test_messages_go_through_the_chat_template(suffix, task, new_tokens, expected):
    saved("AutoModelForCausalLM", "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained("saved")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("[END] $A", None, [("[END]", 3)])
    tokenizer.chat_template = (
        "[END] {% for m in messages %}{{ 'a' if m.role == 'user' else 'on' }} {{ m.content }} {% endfor %}"
        "{{ 'on' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained("saved")
    dataset = Text(request(task, source="saved", new_tokens=new_tokens), write(f"a.{suffix}", [{"messages": CHAT}]))
    assert " ".join(WORDS[token] for token in dataset.example(0)["input_ids"] if token) == expected


@pytest.fixture
def lines(monkeypatch):
    """A corpus of about 100 blocks, in which no two lines are the same."""
    monkeypatch.setattr(corpus, "BLOCK", 100)
    texts = [f"{number:03} " * (1 + number % 11) for number in range(400)]
    write("corpus.txt", "\n\n".join(texts))
    write("vocab.txt", "\n".join([*SPECIAL, *"0123456789", *(f"##{digit}" for digit in range(10))]))
    return texts


@pytest.mark.parametrize("task", ["causal_lm", "masked_lm", "text_classification"])
@pytest.mark.parametrize("name", ["corpus.txt", "corpus.csv", "one_line.txt"])
@pytest.mark.parametrize("training", [False, True])
def test_only_what_the_job_reads_is_tokenized(lines, monkeypatch, task, name, training):
    write("corpus.csv", [{"text": text, "label": len(text) % 3} for text in lines])
    write("one_line.txt", "".join(lines))
    seen, encode = set(), ByteTokenizer.encode
    monkeypatch.setattr(
        ByteTokenizer, "encode", lambda self, text, **keys: seen.add(text) or encode(self, text, **keys)
    )
    Text(request(task, training=training, examples=4), name)
    assert 0 < sum(map(len, seen)) < 300


@pytest.mark.usefixtures("lines")
@pytest.mark.parametrize("task", ["causal_lm", "masked_lm", "bert_pretraining"])
@pytest.mark.parametrize("training", [False, True])
def test_batches_do_not_depend_on_how_many_the_job_reads(task, training):
    keys = {"vocab": "vocab.txt"} if task == "bert_pretraining" else {}
    part, whole = (Text(request(task, training=training, examples=n), "corpus.txt", **keys) for n in (40, None))
    assert len(part) < len(whole) / 4
    batches = [list(itertools.islice(Feed(each, 2, training=training).source().open(), 20)) for each in (part, whole)]
    torch.testing.assert_close(*batches, rtol=0, atol=0)


def test_a_pass_holds_each_text_once_and_starts_all_over_the_corpus(lines):
    dataset = Text(request(training=True, sequence_length=64), "corpus.txt")
    texts = decoded(dataset)
    order = [texts[index] for index in dataset.shuffled(np.random.RandomState(0))]
    assert sorted(order) == lines
    assert {int(text[:3]) // 100 for text in order[:20]} == {0, 1, 2, 3}


TRAINING = (*tiny("llama"), "device=cpu", "mode=train", "optimizer.lr=0.01", "data=text", "data.path=corpus.txt")


@pytest.mark.usefixtures("lines")
def test_a_resumed_run_may_read_more_than_the_first():
    start, whole = (passes(*TRAINING, f"mode.steps={steps}") for steps in (4, 16))
    assert start.provenance["data"]["examples"] < whole.provenance["data"]["examples"] < 100
    assert passes(*TRAINING, "mode.steps=16", f"mode.resume={start.folder}").losses == whole.losses


@pytest.mark.usefixtures("lines")
def test_a_checkpoint_from_before_blocks_keeps_its_order(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "BLOCK", 2**40)
        resumed, whole = (passes(*TRAINING, f"mode.steps={steps}") for steps in (4, 12))
    with safetensors.safe_open(file := resumed.folder / "checkpoint/state.safetensors", "pt") as opened:
        stored = json.loads(opened.metadata()[METADATA_KEY])
    del stored["course"][IN_BLOCKS]
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(tensors, file, {METADATA_KEY: json.dumps(stored)})
    for steps in (8, 12):  # the second goes on from a checkpoint that this version has written
        resumed = passes(*TRAINING, f"mode.steps={steps}", f"mode.resume={resumed.folder}")
    assert resumed.losses == whole.losses


def test_without_blocks_a_pass_is_one_permutation_of_the_corpus(lines):
    dataset = Text(dataclasses.replace(request(training=True, sequence_length=64), in_blocks=False), "corpus.txt")
    assert decoded(dataset) == lines
    assert list(dataset.shuffled(np.random.RandomState(0))) == np.random.RandomState(0).permutation(400).tolist()

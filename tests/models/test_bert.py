"""BERT against transformers, and its data."""

import contextlib
import gzip
import itertools
import struct
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.data import DataRequest, Feed
from runner.datasets import tfrecord
from runner.datasets.bert_records import BertRecords
from runner.datasets.bert_text import SPECIAL
from runner.datasets.text import Text
from runner.errors import InvalidInput
from runner.model import InputSpec, TextSpec
from tests.support import matches, passes, run_job

SMALL = ("model=bert_tiny", "model.hidden=16", "model.sequence_length=12", "model.mask_tokens=3", "batch_size=4")
RECORDS = (*SMALL, "data=bert_records", "data.path=records")
REQUEST = DataRequest(InputSpec(text=TextSpec(12, 3, 30522, "")), True, 4, 1, 0)
WORDS = [*SPECIAL, "the", "cat", "sat", "dog", "##s", "."]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return b"".join(part + struct.pack("<I", tfrecord.masked_crc(part)) for part in (length, payload))


def features(number):
    generator, real, masks = np.random.RandomState(number), 8 + number % 5, 1 + number % 3
    return {
        "input_ids": [1000 + number, *generator.randint(1, 30522, real - 1).tolist(), *[0] * (12 - real)],
        "input_mask": [1] * real + [0] * (12 - real),
        "segment_ids": [0] * 4 + [1] * (real - 4) + [0] * (12 - real),
        "masked_lm_positions": [2, 5, 6][:masks] + [0] * (3 - masks),
        "masked_lm_ids": [7, 300, 20000][:masks] + [0] * (3 - masks),
        "next_sentence_labels": [number % 2],
    }


def record(number, **changed):
    lists = {
        name: field(3, field(1, b"".join(map(varint, ints)))) for name, ints in (features(number) | changed).items()
    }
    lists["masked_lm_weights"] = field(2, field(1, struct.pack("<f", 1)))
    return framed(
        field(1, b"".join(field(1, field(1, name.encode()) + field(2, kind)) for name, kind in lists.items()))
    )


def write_records(*counts):
    Path("records").mkdir()
    numbers = itertools.count()
    for file, count in enumerate(counts):
        Path(f"records/{file:02}.tfrecord").write_bytes(b"".join(record(next(numbers)) for _ in range(count)))


def loss_by_transformers(model, count):
    batch = {name: torch.tensor([features(number)[name] for number in range(count)]) for name in features(0)}
    labels = torch.full((count, 12), -100).scatter(1, batch["masked_lm_positions"], batch["masked_lm_ids"])
    labels[:, 0] = -100
    inputs = (batch[name] for name in ("input_ids", "input_mask", "segment_ids"))
    return model.eval()(*inputs, labels=labels, next_sentence_label=batch["next_sentence_labels"]).loss.item()


@pytest.mark.parametrize("batch_size", [7, 4])
def test_the_loss_is_that_of_transformers_whatever_the_batch_size(batch_size):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    oracle = transformers.BertForPreTraining(transformers.BertConfig(**sizes, initializer_range=0.5))
    old_style = {name.replace("Norm.weight", "Norm.gamma"): x.clone() for name, x in oracle.state_dict().items()}
    safetensors.torch.save_file(old_style, "theirs.safetensors")
    write_records(3, 4)
    result = matches(*RECORDS, "model.checkpoint=theirs.safetensors", f"batch_size={batch_size}")
    assert result.metrics["loss"] == pytest.approx(loss_by_transformers(oracle, 7), rel=1e-5)
    assert [prediction["input"] for prediction in result.predictions[:2]] == [
        f"00.tfrecord:{n} (token 2)" for n in (0, 1)
    ]
    assert len(result.predictions) == 13


@pytest.mark.parametrize("exporter", ["fx2onnx", "legacy"])
@pytest.mark.slow
def test_it_pretrains_with_parity_and_transformers_loads_the_weights(exporter):
    write_records(8)
    trained = matches(*RECORDS[1:], "experiment=bert_pretrain", "optimizer.lr=0.02", f"mode.exporter={exporter}")
    oracle, loading = transformers.BertForPreTraining.from_pretrained(
        trained.folder / "transformers", output_loading_info=True
    )
    assert not any(loading.values())
    own = passes(*RECORDS, "device=cpu", f"model.checkpoint={trained.folder}/weights.safetensors").metrics["loss"]
    assert own == pytest.approx(loss_by_transformers(oracle, 8), rel=1e-5)
    assert own < trained.losses[0] - 1


def test_the_default_data_needs_no_files_and_a_longer_sequence_starts_from_a_shorters_weights():
    short = passes(*SMALL, "device=cpu", "mode=train", "mode.repeat_batch=false", "optimizer.lr=0.01")
    longer = ("model.sequence_length=512", "model.mask_tokens=76", "batch_size=1", "mode.steps=2")
    passes(*SMALL, *longer, "device=cpu", "mode=train", f"model.checkpoint={short.folder}/weights.safetensors")


def test_swapped_rows_fail_top5():
    result = run_job(*SMALL, "device=faulty", "device.fault=swapped", "mode.steps=1")
    assert (result.checks["parity"].passed, result.checks["top5"].value) == (False, 2)


def test_the_checksum_is_crc32c():
    unmasked = (tfrecord.masked_crc(b"123456789") - 0xA282EAD8) & 0xFFFFFFFF
    assert (unmasked << 15 | unmasked >> 17) & 0xFFFFFFFF == 0xE3069283  # the algorithm's published check value


def test_records_need_their_extra(monkeypatch):
    write_records(2)
    tfrecord._crc32c.cache_clear()
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    result = run_job(*RECORDS, "device=cpu")
    assert result.exit_code == 3
    assert "pip install google-crc32c" in result.message


@pytest.mark.parametrize("path", ["records", "records/*.tfrecord"])
def test_each_pass_has_each_record_once_whatever_the_workers(path):
    write_records(0, *[2] * 11, 0, 2)
    Path("records/00.index").write_text("0 100")

    def passes_of(**options):
        batches = Feed(BertRecords(REQUEST, path), 4, training=True, **options).source().open()
        return (
            torch.cat([batch["input_ids"][:, 0] - 1000 for batch in itertools.islice(batches, 12)]).view(2, 24).tolist()
        )

    first, second = passes_of(workers=3)
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second
    assert [first, second] == passes_of(workers=0) != passes_of(seed=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (record(0, input_ids=[1] * 16), "offset 0: it has 16 input_ids, but model.sequence_length=12"),
        (record(0, masked_lm_positions=[1] * 5), "it has 5 masked_lm_positions, but model.mask_tokens=3"),
        (record(0) + record(1, input_ids=[40000] * 12), f"offset {len(record(0))}: its input_ids reach 40000"),
        (record(0) + record(1)[:-6] + b"damage", f"offset {len(record(0))}: its content does not have its checksum"),
        (record(0) + record(1)[:-1], f"offset {len(record(0))}: the file ends within it"),
        (framed(b"\x0a\x7f"), "no tf.train.Example"),
        (framed(b""), "it has no input_ids"),
        (gzip.compress(record(0))[:-9], "ended before"),
        (gzip.compress(bytes(1 << 20)), "offset 0: its length lacks"),
        (b"plain text, and no records", "its length lacks its checksum"),
    ],
    ids=itertools.count(),
)
def test_a_record_that_does_not_fit_is_refused_before_compiling(content, message):
    Path("records").write_bytes(content)
    result = run_job(*RECORDS)
    assert (result.verdict, result.stage, result.evidence) == ("invalid", "data", None)
    assert str(Path("records").absolute()) in result.message
    assert message in result.message


@settings(max_examples=200)
@given(st.integers(0, 300), st.integers(0, 3), st.binary(max_size=4))
def test_any_bytes_with_a_right_checksum_give_an_example_or_a_clear_error(at, removed, inserted):
    payload = record(0)[12:-4]
    Path("records").write_bytes(framed(payload[:at] + inserted + payload[at + removed :]))
    with contextlib.suppress(InvalidInput):
        assert BertRecords(REQUEST, "records").example(0)["input_ids"].shape == (12,)


@settings(max_examples=200)
@given(st.sampled_from([bytes, gzip.compress]), st.integers(0, 200), st.integers(0, 3), st.binary(max_size=4))
def test_any_damage_to_a_file_gives_its_examples_or_a_clear_error(pack, at, removed, inserted):
    whole, damaged = pack(record(0) + record(1)), Path(f"{uuid.uuid4()}.tfrecord")
    Path("whole").write_bytes(whole)
    damaged.write_bytes(whole[:at] + inserted + whole[at + removed :])
    expected = BertRecords(REQUEST, "whole").batch([0, 1])
    try:
        torch.testing.assert_close(BertRecords(REQUEST, str(damaged)).batch([0, 1]), expected)
    except InvalidInput as error:
        assert damaged.name in str(error)  # noqa: PT017


def test_gzipped_records_are_the_plain_ones():
    for name, pack in (("plain", bytes), ("packed", gzip.compress)):
        Path(name).write_bytes(pack(b"".join(map(record, range(3)))))
    torch.testing.assert_close(*(BertRecords(REQUEST, name).batch([2, 0, 1]) for name in ("plain", "packed")))


@pytest.fixture
def vocab():
    Path("vocab.txt").write_text(" \r\n".join(WORDS) + "\n")
    return (*SMALL, "data=text", "data.vocab=vocab.txt")


def test_masks_in_a_sentence_are_filled_beside_the_reference(vocab):
    result = matches(*vocab, "data.text=The [MASK] sat, the [MASK]s.")
    assert [p["input"][-9:] for p in result.predictions] == ["(token 2)", "(token 6)"]
    assert result.predictions[0]["top5"][0]["index"] == result.predictions[0]["reference_top5"][0]["index"]
    assert result.checks["top5"].passed is True
    assert "loss" not in result.metrics


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.text=the cat", "has 0 of [MASK]"),
        (f"data.text={'the ' * 20}[MASK]", "has 23 tokens"),
        ("seed=0", "either"),
    ],
)
def test_text_that_does_not_fit_is_refused(vocab, override, message):
    assert message in run_job(*vocab, override).message


@pytest.mark.usefixtures("vocab")
def test_a_corpus_gives_pairs_that_are_labelled_1_if_random():
    Path("corpus.txt").write_bytes(("the cat\rcat sat\r\r" * 60 + "dog dog\r\ndog dogs\r\n \r\n" * 60).encode("utf-16"))
    text = Text(REQUEST, path="corpus.txt", vocab="vocab.txt")
    mixed = []
    for example in map(text.example, range(len(text))):
        used = example["masked_lm_positions"] > 0
        whole = example["input_ids"].index_put([example["masked_lm_positions"][used]], example["masked_lm_ids"][used])
        words = [WORDS[token] for token in whole[example["input_mask"] == 1]]
        assert (words[0], words[3], words[-1], used.sum()) == ("[CLS]", "[SEP]", "[SEP]", 1)
        assert example["segment_ids"][: len(words)].tolist() == [0] * 4 + [1] * (len(words) - 4)
        if "cat" in words and "dog" in words:
            mixed.append(int(example["next_sentence_labels"]))
    assert (len(text), set(mixed)) == (120, {1})
    assert 15 < len(mixed) < 45

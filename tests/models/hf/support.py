from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [
    "[PAD]",
    "[UNK]",
    "[MASK]",
    "[END]",
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "under",
    "mat",
    "tree",
    "good",
    "bad",
    "naïve",
    "猫",
]
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def tiny(name, *more):
    return "model=hf", f"model.name={name}", "model.shrink=true", "batch_size=2", *more


def altered(change, arithmetic="fp32"):
    keys = ("device._target_=tests.plugins.language.Altered", f"+device.change={change}")
    return "device=simulated", f"device.arithmetic={arithmetic}", *keys


def saved(auto, model_type, change=lambda model: model, **config):
    """The keys of a job whose model is a folder with a tokenizer, as a user saves one."""
    transformers.set_seed(0)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "mask_token": "[MASK]", "eos_token": "[END]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained("saved")
    ids = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 3, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(model_type, **SMALL, **ids, **config)
    change(getattr(transformers, auto).from_config(config)).save_pretrained("saved")
    return "model=hf", f"model.name={Path('saved').absolute()}", "model.sequence_length=8", "batch_size=2"

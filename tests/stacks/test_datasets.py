"""Data sets from `datasets`. The state_dict of a streaming one leaves out the shuffle buffer."""

import datasets
import pytest
import tokenizers
import transformers
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data_order.loop import inexact_saves, plain_script, play, stopped_again_and_again, warnings_in

STREAMS = {
    "in order": lambda stream: stream,
    "shuffled": lambda stream: stream.shuffle(seed=0, buffer_size=12),
    "mapped in batches": lambda stream: stream.map(lambda rows: {"id": rows["id"][::-1]}, batched=True, batch_size=7),
    "interleaved": lambda stream: datasets.interleave_datasets([stream.take(25), stream.skip(25)], [0.5, 0.5], seed=0),
}


def job(name, make_loader, *, set_epoch):
    def script(loop):
        stream = STREAMS[name](datasets.Dataset.from_dict({"id": range(40)}).to_iterable_dataset(num_shards=4))
        loader = make_loader(stream)
        for epoch in loop.epochs(3 if getattr(loader, "num_workers", 0) == 0 else 2):
            if set_epoch:
                stream.set_epoch(epoch)
            for batch in loop.batches(loader):
                loop.step(batch["id"])

    return script


@pytest.mark.parametrize("set_epoch", [True, False])
@pytest.mark.parametrize("name", STREAMS)
def test_stream_resumes_exactly_from_every_save_and_after_repeated_stops(name, set_epoch, caplog):
    script = job(name, lambda stream: StatefulDataLoader(stream, batch_size=2), set_epoch=set_epoch)
    assert inexact_saves(script) == []
    assert stopped_again_and_again(script) == play(script).log
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    "make_loader", [lambda stream: stream, lambda stream: DataLoader(stream, 4)], ids=["none", "plain"]
)
@pytest.mark.parametrize("set_epoch", [True, False])
def test_shuffled_stream_resumes_exactly_without_a_stateful_loader(make_loader, set_epoch, caplog):
    script = job("shuffled", make_loader, set_epoch=set_epoch)
    assert inexact_saves(script, only=range(0, len(play(script).saves), 5)) == []
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("name", ["in order", "shuffled"])
def test_stream_with_workers_resumes_exactly(name, caplog):
    script = job(name, lambda stream: StatefulDataLoader(stream, batch_size=2, num_workers=2), set_epoch=True)
    assert inexact_saves(script, only=[0, 9, 17, 18, 19, 20, 38]) == []
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_masked_language_modelling_with_a_seeded_collator_resumes_exactly(kind, caplog):
    def make_loader():
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("pmabc")}, "p"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="p", mask_token="m")
        rows = datasets.Dataset.from_dict({"text": ["a b c " * n for n in range(1, 7)]})
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=1)
        data = rows.with_transform(lambda batch: tokenizer(batch["text"]))
        return kind(data, 2, shuffle=True, collate_fn=lambda samples: collator(samples)["input_ids"])

    assert inexact_saves(plain_script(make_loader)) == []
    assert warnings_in(caplog) == []

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from mesh.errors import InputError
from planner.frontend.models import open_model
from support.decoders import small_config


@pytest.fixture
def batches_of(tmp_path):
    def make(content, model="tiny", **job):
        (tmp_path / "text.txt").write_bytes(content)
        model = open_model(model)
        return model.batches(model.graph(batch=2, seq=3, **job), text=tmp_path / "text.txt", seed=0)

    return make


@pytest.fixture
def word_model(folder_with):
    """Its tokenizer truncates and pads, as some saved ones do."""
    folder = folder_with(small_config("llama"))
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "one": 1, "two": 2, "three": 3, "far": 37}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=5)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def letters(rows):
    return [bytes(row.tolist()).decode() for row in rows]


def test_rows_follow_each_other_and_wrap_around(batches_of):
    batches = batches_of(b"abcdefgh")
    for step, tokens, labels in [(1, "gha bcd", "hab cde"), (0, "abc def", "bcd efg"), (4, "abc def", "bcd efg")]:
        assert letters(batches(step)["tokens"]) == tokens.split()
        assert letters(batches(step)["labels"]) == labels.split()
    assert letters(batches_of(b"a")(5)["labels"]) == ["aaa", "aaa"]


def test_line_ends_and_a_byte_order_mark_change_nothing(batches_of):
    assert batches_of("\ufeffé\r\nb\r\n".encode())(0)["tokens"].ravel().tolist() == list("é\nb\né".encode()[:6])


def test_a_tokenizer_reads_the_whole_text(batches_of, word_model):
    assert batches_of(b"three one\ntwo two", word_model)(0)["tokens"].tolist() == [[3, 1, 2], [2, 3, 1]]


def test_a_long_text_is_cut_only_between_lines(batches_of, word_model):
    content = b" " * 999_998 + b"three one\ntwo"
    assert batches_of(content, word_model)(0)["tokens"].tolist() == [[3, 1, 2], [3, 1, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "no text"), (b"\xef\xbb\xbf\r\n", "no text"), ("é".encode("utf-16"), "not UTF-8"), (b"far", "token 37")],
)
def test_bad_text_is_refused(batches_of, word_model, content, message):
    with pytest.raises(InputError, match=message):
        batches_of(content, word_model)


def test_bytes_need_a_large_enough_vocabulary(batches_of, folder_with):
    with pytest.raises(InputError, match="no tokenizer.json.*token 97.*vocab_size is 37"):
        batches_of(b"a", folder_with(small_config("llama")))


def test_a_broken_tokenizer_and_an_absent_text_are_refused(batches_of, word_model):
    (word_model / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="tokenizer.json is not a working tokenizer"):
        batches_of(b"one", word_model)
    model = open_model("tiny")
    with pytest.raises(InputError, match="Cannot read .*absent.txt"):
        model.batches(model.graph(batch=1), text=word_model / "absent.txt")


def test_a_batch_holds_the_inputs_of_its_graph(batches_of):
    assert batches_of(b"abc", forward_only=True)(0).keys() == {"tokens"}
    assert batches_of(b"abc", padded=True)(0)["attention_mask"].tolist() == [[1, 1, 1]] * 2


def test_random_tokens_depend_on_the_seed_and_the_step_alone():
    model = open_model("tiny")
    first, again, other = (model.batches(model.graph(batch=32), text=None, seed=seed) for seed in (1, 1, 2))
    batch = first(7)
    assert set(batch["tokens"].ravel()) == set(range(256))
    assert np.array_equal(batch["tokens"][:, 1:], batch["labels"][:, :-1])
    assert not np.array_equal(batch["tokens"], again(6)["tokens"])
    assert np.array_equal(batch["tokens"], again(7)["tokens"])
    assert not np.array_equal(batch["tokens"], other(7)["tokens"])

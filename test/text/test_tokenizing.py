"""`Tokenizer` and `tokenize`, against the `tokenizers` library itself."""

import json
import os
import pickle

import numpy as np
import pytest
from graphs import check, indexed, notes, pull, run_script
from text_samples import texts, trained

import spdl_nodes as sn
from spdl_nodes.text import Tokenizer

pytest.importorskip("tokenizers")

TEXTS = texts(40, seed=1)


def ids(node):
    return [each.tolist() for each in node]


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_ids_are_the_librarys_whatever_settings_the_file_has(kind, tmp_path):
    reference, saved = trained(kind), trained(kind)
    saved.enable_truncation(4)
    saved.enable_padding(length=30)
    if kind == "bpe":
        saved.model.dropout = 0.5
    saved.save(str(path := tmp_path / "tokenizer.json"))
    wanted = [reference.encode(text).ids for text in TEXTS]
    for source in (path, str(path), tmp_path, saved, pickle.loads(pickle.dumps(Tokenizer(path)))):
        assert ids(indexed(TEXTS).tokenize(source)) == wanted
    assert saved.truncation["max_length"] == 4 and saved.padding["length"] == 30


def test_special_tokens_and_max_length():
    source, text = trained("wordpiece"), "the a the a"
    plain = source.encode(text, add_special_tokens=False).ids
    assert Tokenizer(source)(text).tolist() == [2, *plain, 3]
    assert Tokenizer(source, add_special_tokens=False)(text).tolist() == plain
    assert Tokenizer(source, max_length=4)(text).tolist() == [2, *plain[:2], 3]
    with pytest.raises(ValueError, match="2 special tokens"):
        Tokenizer(source, max_length=2)
    assert 3 in Tokenizer(trained("bpe"))("a</s>")
    spelt = pickle.loads(pickle.dumps(Tokenizer(trained("bpe"), split_special_tokens=True)))
    assert 3 not in spelt("a</s>") and spelt.decode(spelt("a</s>")) == "a</s>"


def test_a_folder_names_its_special_tokens(tmp_path):
    trained("bpe").save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(LookupError, match="token_id"):
        _ = Tokenizer(tmp_path).eos_id
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 9, "pad_token_id": 0}))
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.eos_id, tokenizer.pad_id, tokenizer.token_id("[CLS]")) == (3, 0, 2)
    assert tokenizer.vocab_size == trained("bpe").get_vocab_size()


def test_a_hub_name_is_read_from_the_hubs_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--us--tiny"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, kind in (("main", "a" * 40, "bpe"), ("old", "b" * 40, "unigram")):
        (repository / "refs" / revision).write_text(commit)
        (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
        trained(kind).save(str(snapshot / "tokenizer.json"))
        (snapshot / "config.json").write_text('{"eos_token_id": 3}')
    assert ids(indexed(["a row"]).tokenize("us/tiny")) == [trained("bpe").encode("a row").ids]
    old = Tokenizer("us/tiny", revision="old")
    assert old("a row").tolist() == trained("unigram").encode("a row").ids and old.eos_id == 3
    with pytest.raises(FileNotFoundError) as caught:
        Tokenizer("us/missing")
    assert "hub name" in notes(caught)


def test_tokenizers_of_transformers():
    transformers = pytest.importorskip("transformers")
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained("wordpiece"), eos_token="</s>", pad_token="[PAD]"
    )
    for source in (fast, transformers.ByT5Tokenizer()):
        wanted = source(TEXTS)["input_ids"]
        source(TEXTS, truncation=True, max_length=5, padding=True)
        tokenizer = Tokenizer(source)
        assert ids(indexed(TEXTS).tokenize(tokenizer)) == wanted
        assert (tokenizer.eos_id, tokenizer.pad_id) == (source.eos_token_id, 0)


def test_what_is_no_tokenizer_is_explained(tmp_path):
    (tmp_path / "vocab.txt").write_text("a\nb\n")
    for source, error, text in [
        (tmp_path, FileNotFoundError, "has no tokenizer.json"),
        (tmp_path / "vocab.txt", sn.FormatError, "AutoTokenizer"),
        ("missing.json", FileNotFoundError, "no tokenizer file"),
        ("./missing", FileNotFoundError, "no tokenizer file"),
        (str.split, TypeError, "use .map"),
    ]:
        with pytest.raises(error, match=text):
            Tokenizer(source)


def test_bytes_and_whitespace():
    tokenizer = Tokenizer("bytes")
    assert ids(indexed(["é", b"\xff", ""]).tokenize(tokenizer)) == [[195, 169], [255], []]
    assert (
        tokenizer.decode([195, 169, tokenizer.eos_id]) == "é<eos>" and tokenizer.vocab_size == 258
    )
    assert list(indexed([" a\tb\n"]).tokenize("whitespace")) == [["a", "b"]]
    words = Tokenizer("whitespace", vocab={"a": 4, "?": 0}, unknown="?", max_length=2)
    assert words("a b a").tolist() == [4, 0] and words.decode([4, 0]) == "a ?"
    with pytest.raises(KeyError, match="'b' is not in vocab"):
        Tokenizer("whitespace", vocab=["a"])("a b")
    with pytest.raises(ValueError, match="twice"):
        Tokenizer("whitespace", vocab=["a", "a"])


def test_ids_span_int64_in_arrays_of_their_own():
    vocab = {"least": -(2**63), "minus": -1, "zero": 0, "wide": 2**32 + 5, "most": 2**63 - 1}
    words = Tokenizer("whitespace", vocab={**vocab, "beyond": 2**63})
    for text, wanted in ((" ".join(vocab), list(vocab.values())), ("", [])):
        found = words(text)
        assert found.tolist() == wanted and found.dtype == np.int64
        assert found.flags.writeable and found.flags.aligned
    with pytest.raises(OverflowError):
        words("zero beyond")


def test_fields_of_items():
    item = {"q": "a", "text": "b"}
    node = indexed([item]).tokenize("bytes").tokenize("bytes", key="q", into="q")
    assert list(node) == [{"tokens": np.array([98]), "q": np.array([97])}]
    assert item == {"q": "a", "text": "b"}
    assert list(indexed([(1, "a")]).tokenize("bytes", key=1)) == [(1, np.array([97]))]
    with pytest.raises(ValueError, match="into="):
        list(indexed([item]).tokenize("bytes").tokenize("bytes", key="q"))


@pytest.mark.parametrize(
    ("bad", "error", "text"),
    [
        ({"text": None}, TypeError, "got None"),
        ({"body": "a"}, KeyError, "among \\['body'\\]"),
        (["a", "b"], TypeError, "before .batch"),
        ("a\ud83d", ValueError, "surrogate"),
        (b"\xff", UnicodeDecodeError, "utf-8"),
    ],
    ids=["null", "field", "list", "surrogate", "bytes"],
)
def test_one_bad_item_in_a_batch_is_named_or_skipped(bad, error, text):
    tokenizer, data = Tokenizer(trained("bpe")), indexed([*TEXTS[:25], bad, *TEXTS[25:]])
    wanted, got = ids(tokenizer.encode_batch(TEXTS)), []
    with pytest.raises(error, match=text) as caught, data.tokenize(tokenizer) as node:
        for each in node:
            got.append(each.tolist())
    assert got == wanted[:25] and "stage 'tokenize', at position 25" in notes(caught)
    node = data.tokenize(tokenizer, on_error="skip")
    assert ids(node) == wanted and [each.position for each in node.failures()] == [25]


def test_texts_go_to_the_tokenizer_in_batches(monkeypatch):
    sizes, encode = [], Tokenizer.encode_batch
    monkeypatch.setattr(
        Tokenizer, "encode_batch", lambda s, t: sizes.append(len(t)) or encode(s, t)
    )
    assert len(list(indexed(TEXTS * 25).tokenize(trained("bpe")))) == sum(sizes) == 1000
    assert max(sizes) > 10


def test_an_indexed_input_stays_indexed_and_resumes_on_any_backend():
    node = indexed(TEXTS[:8]).tokenize(trained("unigram")).shuffle().shard(0, 2)
    assert len(node) == 4
    check(node, backends=("thread", "process"))


def test_a_state_is_refused_by_another_tokenizer():
    node = indexed(TEXTS).tokenize(trained("bpe")).pack(8)
    pull(node, 2)
    indexed(TEXTS).tokenize(trained("bpe"), workers=0).pack(8).load_state_dict(node.state_dict())
    with pytest.raises(sn.StateMismatch, match="tokenizer="):
        indexed(TEXTS).tokenize(trained("unigram")).pack(8).load_state_dict(node.state_dict())


def test_the_librarys_pool_is_off_only_while_workers_take_its_place(monkeypatch):
    monkeypatch.delenv(switch := "TOKENIZERS_PARALLELISM", raising=False)
    first, second = (indexed(TEXTS).tokenize(trained("bpe")) for _ in range(2))
    pull(first, 1), pull(second, 1)
    first.close()
    assert os.environ[switch] == "false"
    second.close()
    assert switch not in os.environ
    monkeypatch.setenv(switch, "true")
    assert {os.environ[switch] for _ in first} == {"true"} == {os.environ[switch]}


def test_a_forked_child_can_tokenize_and_torch_is_not_imported(tmp_path):
    trained("bpe").save(str(tmp_path / "tokenizer.json"))
    output = run_script(
        f"""
        import os, signal
        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        import spdl_nodes.text._work
        tokenizer = spdl_nodes.text.Tokenizer({str(tmp_path)!r})
        tokenizer.encode_batch(["a row"] * 64)
        if not os.fork():
            signal.alarm(20)
            os._exit(len(tokenizer.encode_batch(["a row"] * 64)))
        print(os.waitstatus_to_exitcode(os.wait()[1]), "torch" in sys.modules)
    """,
        fresh=True,
    )
    assert output.split() == ["64", "False"]

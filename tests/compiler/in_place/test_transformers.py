"""Hugging Face's own code, unchanged, on tiny models with random weights."""

import copy

import pytest
import torch

import compilespec
from support.launching import spec

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::compilespec.SpecWarning")


def compiled_and_eager(model):
    eager = copy.deepcopy(model.eval())
    return compilespec.compile(model, spec("onnxruntime"), strict=True), eager


def generate_alike(models, *inputs, **options):
    found = []
    for model in models:
        torch.manual_seed(0)
        found.append(model.generate(*inputs, max_new_tokens=4, **options))
    return torch.equal(*found)


@pytest.mark.slow
def test_generate_greedy_sampled_and_with_beams():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=64,
        n_embd=16,
        n_layer=1,
        n_head=2,
        initializer_range=0.5,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
    )
    models = compiled_and_eager(transformers.GPT2LMHeadModel(config))
    prompts = [torch.randint(2, 64, (1, length)) for length in range(1, 21)]
    assert all(generate_alike(models, each, attention_mask=torch.ones_like(each)) for each in prompts)
    assert compilespec.report_of(models[0])["graphs"].actual <= 4
    assert generate_alike(models, prompts[4], do_sample=True) and generate_alike(
        models, prompts[4], num_beams=2
    )
    assert compilespec.report_of(models[0])["graphs"].status == "confirmed"


@pytest.mark.slow
def test_an_encoder_that_generate_calls_by_itself():
    torch.manual_seed(0)
    sizes = {
        f"{part}_{key}": size
        for part in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(
        vocab_size=64,
        num_mel_bins=4,
        d_model=16,
        max_source_positions=8,
        init_std=0.5,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    models = compiled_and_eager(transformers.WhisperForConditionalGeneration(config))
    clip = torch.randn(1, 4, 16)
    assert generate_alike(models, clip)
    with torch.profiler.profile() as profile:
        models[0].generate(clip, max_new_tokens=2)
    assert not {"aten::conv1d", "aten::linear"} & {each.key for each in profile.key_averages()}


def test_from_a_running_pipeline_to_an_int8_build(tmp_path):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.3,
    )
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    pipe = transformers.pipeline(
        "text-classification", transformers.BertForSequenceClassification(config).eval(), tokenizer=tokenizer
    )
    texts = ["a good film", "bad", "a bad bad film", "good film", "film"]
    with compilespec.record(pipe.model, tmp_path / "calls"):
        expected = [each["score"] for each in pipe(texts, batch_size=2)]

    compilespec.compile(pipe.model, spec("onnxruntime"), strict=True)
    assert [each["score"] for each in pipe(texts, batch_size=2)] == pytest.approx(expected, abs=1e-5)

    int8 = spec("onnxruntime", quantization={"weights": "int8"})
    compilespec.build(int8, pipe.model, tmp_path / "built", batches=tmp_path / "calls", strict=True)
    compilespec.compile(pipe.model, tmp_path / "built", strict=True)
    found = [each["score"] for each in pipe(texts, batch_size=3)]
    assert found == pytest.approx(expected, abs=0.02) and found != pytest.approx(expected, abs=1e-6)

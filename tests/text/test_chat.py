"""Conversations with tiny models, against onnxruntime with no cache."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import glinfer
from glinfer.errors import InputError, ModelError, UnsupportedError
from glinfer_text import Chat, ContextLengthError, _decoder
from support import decoders
from support.decoders import greedy_answer, greedy_tokens, make_decoder, prompt_of, write_folder, write_json
from support.models import make_model, noise

HELLO = [{"role": "user", "content": "hello"}]


def opened(folder, **keywords):
    return Chat(folder, **{"backend": "numpy", "max_tokens": 5, **keywords})


def assert_turn(chat, text, layout="optimum", count=5):
    before = list(chat.messages)
    answer = "".join(chat.send(text))
    assert answer == greedy_answer(layout, before, text, count)
    assert chat.messages == [*before, {"role": "user", "content": text}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize("backend", ["numpy", "gl", "wgpu", "webgl2"], indirect=True)
@pytest.mark.parametrize("layout", ["optimum", "genai"])
def test_turns_match_onnxruntime_and_keep_the_cache(tmp_path, layout, backend):
    with opened(write_folder(tmp_path, layout), backend=backend, host_fallback=False, system="be brief") as chat:
        assert chat.device.backend == backend
        assert_turn(chat, "hello", layout)
        first = chat.usage
        assert (first.cached_tokens, first.prompt_tokens) == (0, len(prompt_of(chat.messages[:2])))
        assert_turn(chat, "un café", layout)
        assert chat.usage.cached_tokens >= first.prompt_tokens
        chat.messages[3]["content"] = "un thé"
        assert_turn(chat, "more", layout)
        assert first.prompt_tokens < chat.usage.cached_tokens < len(prompt_of(chat.messages[:4]))


@pytest.fixture
def runs(monkeypatch):
    """The number of tokens and the shape of the logits, in each run of a session."""
    seen, run = [], glinfer.InferenceSession.run

    def watched(session, names, feeds, **keywords):
        results = run(session, names, feeds, **keywords)
        seen.append((feeds["input_ids"].shape[1], results[0].shape[:2]))
        return results

    monkeypatch.setattr(glinfer.InferenceSession, "run", watched)
    return seen


@pytest.mark.parametrize("layout", ["optimum", "genai"])
def test_a_long_prompt_goes_in_chunks_with_the_logits_of_one_position(tmp_path, layout, runs, monkeypatch):
    monkeypatch.setattr(_decoder, "CHUNK", 4)
    assert_turn(opened(write_folder(tmp_path, layout), max_tokens=2), "hello", layout, 2)
    assert runs == [(4, (1, 1)), (4, (1, 1)), (1, (1, 1)), (1, (1, 1))]


def test_the_same_question_again_computes_one_token_of_it(folder):
    chat = opened(folder)
    for _ in range(2):
        chat.messages.clear()
        assert_turn(chat, "hello")
    assert chat.usage.prompt_tokens == 1


def test_an_answer_that_is_left_is_kept_as_far_as_it_got(folder):
    chat = opened(folder)
    chat.send("never read")
    left = chat.send("hello")
    piece = next(left)
    assert chat.messages == [*HELLO, {"role": "assistant", "content": piece}]
    assert_turn(chat, "go on")
    assert list(left) == []


@pytest.mark.parametrize("file", ["generation_config.json", "config.json", "genai_config.json"])
def test_stop_tokens_come_from_the_models_files(folder, file):
    tokens = greedy_tokens("optimum", prompt_of(HELLO), 5)
    stop = next(token for token in tokens if token != tokens[0])
    settings = {"eos_token_id": [1, stop]}
    write_json(folder / file, {"model": settings} if "genai" in file else settings)
    assert "".join(opened(folder).send("hello")) == decoders.decode(tokens[: tokens.index(stop)])


def test_a_seed_repeats_a_sample(folder):
    write_json(folder / "generation_config.json", {"do_sample": True, "temperature": 9.0, "max_new_tokens": 12})
    answers = ["".join(opened(folder, seed=seed, max_tokens=None).send("hello")) for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]
    assert_turn(opened(folder, temperature=0), "hello")


def test_past_the_context_length_the_conversation_is_kept(tmp_path):
    chat = opened(write_folder(tmp_path, "genai", context=12), max_tokens=None)
    with pytest.raises(ContextLengthError, match=r"has 13 tokens.*context length is 12"):
        chat.send("very long")
    assert chat.messages == []
    with pytest.raises(ContextLengthError, match="cut off"):
        list(chat.send("hello"))
    assert chat.messages == [*HELLO, {"role": "assistant", "content": greedy_answer("genai", [], "hello", 4, 12)}]


def test_a_model_with_no_template_continues_raw_text(folder):
    write_json(folder / "tokenizer_config.json", {})
    with pytest.raises(ModelError, match=r"no chat template.*--raw"):
        opened(folder)
    chat = opened(folder, raw=True)
    with pytest.raises(InputError, match="no text"):
        chat.send("")
    assert "".join(chat.send("once")) == decoders.decode(greedy_tokens("optimum", decoders.encode("once"), 5))


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", ModelError, "unsafe"),
        ("{{ messages.clear() }}", ModelError, "unsafe"),
        ("{% include 'tokenizer.json' %}", ModelError, "failed"),
        ("{% if %}", ModelError, "not valid"),
        ("{{ raise_exception('no system role') }}", InputError, "refuses the conversation: no system role"),
    ],
)
def test_a_template_is_sandboxed(folder, template, error, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(error, match=message):
        opened(folder).send("hello")


def test_a_template_has_what_transformers_gives_it(folder):
    template = """{% for m in messages %}
        {% generation %}{{ (m.content | tojson)[1:-1] + strftime_now('x') }}{% endgeneration %}
        {% break %}{% endfor %}"""
    write_json(folder / "tokenizer_config.json", {"chat_template": [{"name": "default", "template": template}]})
    assert "".join(opened(folder).send("é")) == decoders.decode(greedy_tokens("optimum", decoders.encode("éx"), 5))


def test_genai_gives_the_names_and_the_head_size(tmp_path):
    names = {"input_ids": "ids", "logits": "scores", decoders.PASTS[0]: "k0", "present.0.key": "new_k0"}
    model = decoders.renamed(make_decoder("genai"), names)
    model.graph.input[-1].type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    write_folder(tmp_path, "genai", model=model)
    with pytest.raises(ModelError, match="no input input_ids"):
        opened(tmp_path)
    decoder = {
        "inputs": {"input_ids": "ids", "past_key_names": "k%d"},
        "outputs": {"logits": "scores", "present_key_names": "new_k%d"},
    }
    write_json(tmp_path / "genai_config.json", {"model": {"decoder": decoder | {"num_hidden_layers": 1}}})
    with pytest.raises(ModelError, match="gives the sizes of"):
        opened(tmp_path)
    write_json(tmp_path / "config.json", {"hidden_size": decoders.WIDTH, "num_attention_heads": decoders.HEADS})
    assert_turn(opened(tmp_path), "hello", "genai")


def with_input(name, element, shape):
    model = make_decoder()
    model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
    return model


def test_a_recurrent_state_is_carried_but_never_cut(tmp_path):
    model = with_input("past_conv.0", TensorProto.FLOAT, ["batch", 4, 3])
    model.graph.node.append(helper.make_node("Exp", ["past_conv.0"], ["present_conv.0"]))
    model.graph.output.add(name="present_conv.0")
    chat = opened(write_folder(tmp_path, model=model), max_tokens=1)
    assert_turn(chat, "hello", count=1)
    np.testing.assert_array_equal(chat._decoder._cached[1]["past_conv.0"], np.ones((1, 4, 3)))
    chat.messages.clear()
    assert_turn(chat, "help", count=1)
    assert chat.usage.cached_tokens == 0


def test_a_merged_decoder_reads_its_cache_one_token_at_a_time(tmp_path, runs):
    model = with_input("use_cache_branch", TensorProto.BOOL, [1])
    graph = model.graph
    branch = onnx.compose.add_prefix_graph(graph, "in ", rename_inputs=False, rename_initializers=False)
    branch = helper.make_graph(branch.node, "branch", [], branch.output)
    del graph.node[:]
    outputs = [output.name for output in graph.output]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], outputs, then_branch=branch, else_branch=branch))
    chat = opened(write_folder(tmp_path, model=model))
    assert_turn(chat, "hello")
    assert_turn(chat, "more")
    assert runs[0] == (9, (1, 1)) and set(runs[1:]) == {(1, (1, 1))}


def fixed(position, axis):
    model = make_decoder()
    model.graph.input[position].type.tensor_type.shape.dim[axis].dim_value = 8
    return model


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (make_model("y = Relu(x)", {"x": noise(2)}), ModelError, "not a text decoder: it has no input input_ids"),
        (with_input("encoder_hidden_states", 1, [1]), ModelError, "also takes encoder_hidden_states"),
        (
            decoders.renamed(make_model("y = Neg(input_ids)", {"input_ids": noise(2)}), {"y": "logits"}),
            ModelError,
            "not a decoder with a key-value cache",
        ),
        (fixed(0, 1), UnsupportedError, "exactly 8 tokens"),
        (fixed(-1, 2), UnsupportedError, "fixed shape"),
    ],
    ids=["no decoder", "encoder and decoder", "no cache", "fixed length", "fixed cache"],
)
def test_a_model_that_cannot_chat_says_why(tmp_path, model, error, message):
    with pytest.raises(error, match=message):
        opened(write_folder(tmp_path, model=model))


@pytest.mark.parametrize(("text", "message"), [(None, "strings"), (b"hello", "strings"), ("caf\udce9", "UTF-8")])
def test_a_bad_message_leaves_the_chat_usable(folder, text, message):
    chat = opened(folder)
    with pytest.raises(InputError, match=message):
        chat.send(text)
    assert_turn(chat, "hello")

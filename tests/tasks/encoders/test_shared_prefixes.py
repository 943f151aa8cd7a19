import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tasks.encoders.models import causal
from tasks.encoders.models.causal import clip_tokens
from tests.support.checkpoints import embedder_of

TOKENIZER = open_clip.SimpleTokenizer(context_length=24)
WORDS = ["a", "of", "Dog", "dog's", "t_shirt", "007", "&amp;", "é", "Ã©", "'", "<end_of_text>", "!", "\t", " ", "."]


@pytest.fixture(scope="module")
def towers(tmp_path_factory, tiny_clip):
    embedder = embedder_of(tmp_path_factory.mktemp("sweep"), encoder="open_clip", name=tiny_clip)
    return embedder.encoder.text_tower, open_clip.create_model(f"local-dir:{tiny_clip}").eval()


@given(st.lists(st.one_of(st.sampled_from(WORDS), st.text(max_size=4)), max_size=30), st.sampled_from(["", " "]))
def test_tokens_are_the_librarys(words, space):
    (tokens,), (padded,) = clip_tokens(TOKENIZER, [space.join(words)]), TOKENIZER([space.join(words)])
    assert list(tokens) == padded[: padded.argmax() + 1].tolist()


@given(
    st.lists(st.lists(st.sampled_from(WORDS[:4]), max_size=25).map(" ".join), min_size=1, max_size=30),
    st.integers(1, 200),
)
def test_features_are_those_of_padded_prompts(towers, prompts, most_nodes):
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(causal, "_TREE_NODES", most_nodes)
        np.testing.assert_allclose(towers[0](prompts), towers[1].encode_text(TOKENIZER(prompts)), atol=1e-4)


def test_each_prefix_is_computed_once():
    (tree,) = causal._trees(clip_tokens(TOKENIZER, [f"a {a} {o}" for a in ("dry", "wet") for o in ("cat", "dog")]))
    assert len(tree) == 2 + 2 + 4 * 2

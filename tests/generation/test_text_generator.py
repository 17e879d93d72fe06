import pytest
import torch

from t2t_mtl.generation.text_generator import GeneratedText, TextGenerator
from t2t_mtl.kernels.packed import PackedTensor
from t2t_mtl.kernels.selection import create_dynamic_backend
from t2t_mtl.pretrained.tokenizer_loading import load_tokenizer
from t2t_mtl.ragged import RaggedArray
from tests.support.tokenizers import write_source

MAX_LENGTH = 12


class ScriptedDecoder:
    """Generates the tokens of one text, whatever its input."""

    start_token_id = 0

    def __init__(self, tokenizer, text):
        self.eos_token_id = tokenizer.eos_token_id
        self.step_count = 0
        token_ids = torch.from_numpy(tokenizer.encode_continuations([text]).values).long()
        self._logits = torch.nn.functional.one_hot(token_ids, tokenizer.vocabulary_size).float()

    def create_decode_state(self, encoded, *, beam_count, max_length):
        return self

    def compute_next_logits(self, token_ids):
        self.step_count += 1
        return self._logits[None, self.step_count - 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" cat\n\n", GeneratedText("cat", is_finished=True)),
        (" cat\n dog\n\n", GeneratedText("cat\n dog", is_finished=True)),
        ("\n\n", GeneratedText("", is_finished=True)),
        ("", GeneratedText(" ".join(["dog"] * MAX_LENGTH), is_finished=False)),
    ],
)
def test_generation_ends_at_the_stop_text(text, expected, tmp_path):
    tokenizer = load_tokenizer(write_source(tmp_path, "gpt2"))
    decoder = ScriptedDecoder(tokenizer, text + " dog" * MAX_LENGTH)
    prompts = PackedTensor.from_ragged(
        RaggedArray.from_lists([[3]]), create_dynamic_backend(torch.device("cpu"))
    )
    assert TextGenerator(decoder, tokenizer, "\n\n").generate_greedily(prompts, MAX_LENGTH) == [expected]
    assert (decoder.step_count < MAX_LENGTH) == expected.is_finished

import json
import shutil

from orchestrator.data.tokenizer import Tokenizer
from shared.config import ModelConfig
from tests.support.models import BOS, VOCAB


def test_padding_and_truncation_in_the_tokenizers_file_have_no_effect(tmp_path, model_of):
    path = shutil.copytree(model_of("llama"), tmp_path / "model") / "tokenizer.json"
    settings = json.loads(path.read_text())
    settings["truncation"] = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": VOCAB[0]}
    settings["padding"] = padding | {"pad_to_multiple_of": None}
    path.write_text(json.dumps(settings))
    path.with_name("chat_template.jinja").unlink()  # or trying the template would have turned both off
    tokenizer, a = Tokenizer(ModelConfig(name=str(path.parent))), VOCAB.index("a")
    assert tokenizer.encode(["a", "aaaaa"]) == [[a], [a] * 5]
    assert tokenizer.encode(["aaaaa"], with_bos=True) == [[BOS, *[a] * 5]]

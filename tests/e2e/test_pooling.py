"""The arithmetic of embedders, rerankers and classifiers against transformers, and their files."""

import json

import gguf_files
import harness
import peft
import pooling_models as models
import pytest
import torch
from harness import Server
from pooling_models import (
    CONTEXT,
    HIDDEN,
    assert_like,
    pooled,
    pooling_module,
    random_inputs,
    run,
    write,
    write_modules,
)
from safetensors.torch import load_file, save_file
from tokenizer_families import PROSE, train
from tokenizers import Tokenizer
from torch.nn.functional import layer_norm, linear, normalize
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM
from transformers import AutoModelForSequenceClassification as Classifier

INPUTS = random_inputs()
# A few tokens of KV, so that a GPU's server starts at once.
SMALL = ["--kv-cache-tokens", 4096]
QUERY = "When is the ferry?"
DOCUMENTS = [text[: 20 + 9 * i] for i, text in enumerate(PROSE[:8])]


def embed(server, inputs=INPUTS, **fields):
    reply = server.post("/v1/embeddings", {"input": inputs, **fields})
    return [item["embedding"] for item in reply["data"]]


def embeddings(folder, *flags, **options):
    with Server(folder, *SMALL, *flags, **options) as server:
        return embed(server)


def classify(folder, *flags, inputs=INPUTS):
    with Server(folder, *SMALL, *flags) as server:
        return server.post("/classify", {"input": inputs})["data"]


def unit_vectors(pooling, inputs=INPUTS):
    return lambda model: [normalize(pooled(model, ids, pooling), dim=0) for ids in inputs]


def logits(model):
    return [run(model, ids).logits[0].float() for ids in INPUTS]


def inspect(folder, *flags):
    return harness.pagoda("inspect", folder, "--device", "cpu", *flags)


@pytest.mark.parametrize("family", models.ENCODERS)
def test_an_encoder_embeds_packed_alone_unfused_and_in_stages(family, tmp_path):
    model = write(tmp_path, family)
    write_modules(tmp_path, pooling_module("mean_tokens"), ("Normalize",))
    with Server(tmp_path, "--max-num-batched-tokens", 1024) as server:
        assert_like(embed(server), model, unit_vectors("MEAN"))
        assert server.metric("vllm:iteration_tokens_total_count") == 1
        assert server.metric("vllm:iteration_tokens_total_sum") == sum(map(len, INPUTS))
    # Most inputs are longer than these steps, and than a KV cache, of which an encoder takes none.
    flags = ["--max-num-batched-tokens", 8, "--kv-cache-tokens", 32, "--disable-fusion"]
    staged = embeddings(tmp_path, *flags, device=f"{harness.DEVICE},{harness.DEVICE}")
    assert_like(staged, model, unit_vectors("MEAN"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {}),
        ("xlm-roberta", {"problem_type": "multi_label_classification"}),
        ("modernbert", {"problem_type": "regression"}),
        ("modernbert", {"hidden_activation": "silu", "classifier_activation": "silu"}),
        (
            "modernbert",
            {"classifier_pooling": "mean"}
            | dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True),
        ),
        ("qwen3", {}),
    ],
)
def test_classes(family, changes, tmp_path):
    labels = {0: "no", 1: "maybe", 2: "yes"}
    model = write(tmp_path, family, Classifier, id2label=labels, **changes)
    activation = {
        "multi_label_classification": torch.sigmoid,
        "regression": lambda row: row,
    }.get(changes.get("problem_type"), lambda row: row.softmax(0))
    data = classify(tmp_path)
    assert_like([item["probs"] for item in data], model, lambda m: [*map(activation, logits(m))])
    assert all(item["label"] == labels[item["probs"].index(max(item["probs"]))] for item in data)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert"])
def test_a_reranker_reads_pairs_with_their_token_types(family, tmp_path):
    model = write(tmp_path, family, Classifier, num_labels=1)
    with Server(tmp_path) as server:
        data = server.post("/v1/score", {"queries": QUERY, "documents": DOCUMENTS})["data"]

    def score(model, document):
        pair = models.tokenizer_of(family).encode(QUERY, document)
        types = {"token_type_ids": pair.type_ids} if family == "bert" else {}
        return run(model, pair.ids, **types).logits[0].float().sigmoid()

    assert_like(
        [[item["score"]] for item in data], model, lambda m: [score(m, d) for d in DOCUMENTS]
    )


def test_a_decoder_embeds_in_chunks_and_from_the_prefix_cache(tmp_path):
    model = write(tmp_path, "qwen3")
    write_modules(tmp_path, pooling_module("lasttoken"), ("Normalize",))
    with Server(tmp_path, *SMALL, "--max-num-batched-tokens", 48) as server:
        for _ in range(2):
            assert_like(embed(server), model, unit_vectors("LAST"))
        assert server.metric("vllm:prefix_cache_hits_total") > CONTEXT


@pytest.mark.parametrize("pooling", ["CLS", "MEAN", "MAX"])
def test_a_decoder_pools_rows_of_several_steps_and_never_from_the_cache(pooling, tmp_path):
    model = write(tmp_path, "qwen3", AutoModelForCausalLM).model
    config = json.dumps({"pooling_type": pooling})
    flags = ["--runner", "pooling", "--pooler-config", config, "--max-num-batched-tokens", 48]
    with Server(tmp_path, *SMALL, *flags) as server:
        for _ in range(2):
            assert_like(embed(server), model, unit_vectors(pooling))


@pytest.mark.parametrize("tied", [False, True])
def test_a_decoder_scores_by_two_of_its_tokens(tied, tmp_path):
    model = write(tmp_path, "qwen3", AutoModelForCausalLM, tie_word_embeddings=tied)
    no, yes = 40, 700
    flags = ["--pooler-config.use_activation", "false"]
    if tied:
        write_modules(tmp_path, ("LogitScore", {"true_token_id": yes, "false_token_id": no}))
    else:
        overrides = {
            "architectures": ["Qwen3ForSequenceClassification"],
            "classifier_from_token": [*map(models.tokenizer_of("qwen3").id_to_token, [no, yes])],
            "is_original_qwen3_reranker": True,
        }
        flags += ["--hf-overrides", json.dumps(overrides)]
    scores = [item["probs"] for item in classify(tmp_path, *flags)]
    assert_like(scores, model, lambda m: [rows[-1, [yes]] - rows[-1, [no]] for rows in logits(m)])


def test_qwen3s_reranker_is_asked_in_its_own_words(tmp_path):
    model = write(tmp_path, "qwen3", AutoModelForCausalLM, max_position_embeddings=400)
    tokenizer = Tokenizer.from_str(json.dumps(train("qwen")))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("A chat")
    no, yes = map(tokenizer.token_to_id, "ny")

    def halves(instruction, document):
        return (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            f"<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {QUERY}\n",
            f"<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        )

    def score(model, instruction, document):
        rows = run(model, tokenizer.encode("".join(halves(instruction, document))).ids).logits[0]
        return (rows[-1, [yes]] - rows[-1, [no]]).float()

    usual = "Given a web search query, retrieve relevant passages that answer the query"
    flags = ["--hf-overrides", '{"classifier_from_token": ["n", "y"]}', "--kv-cache-tokens", 1024]
    with Server(tmp_path, *flags, "--pooler-config.use_activation", "false") as server:
        query, document = halves(usual, DOCUMENTS[0])
        written = {"queries": query, "documents": document}
        assert "own prompt" in server.request("POST", "/score", written).error(400)["message"]
        plain = {"queries": QUERY, "documents": DOCUMENTS[:2]}
        bodies = [plain, plain | {"instruction": "Sort"}, written | {"add_special_tokens": False}]
        found = [[item["score"]] for body in bodies for item in server.post("/score", body)["data"]]
    cases = [(words, text) for words in (usual, "Sort") for text in DOCUMENTS[:2]]
    assert_like(found, model, lambda m: [score(m, *case) for case in [*cases, cases[0]]])


def test_dense_modules_a_prompt_that_is_not_pooled_and_the_longest_input(tmp_path):
    model = write(tmp_path, "bert")
    first = {"linear.weight": torch.randn(37, HIDDEN) / 8, "linear.bias": torch.randn(37)}
    norm = {"norm.weight": torch.randn(37), "norm.bias": torch.randn(37)}
    second = {"linear.weight": torch.randn(10, 37) / 6}
    plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    write_modules(
        tmp_path,
        pooling_module("mean_tokens", include_prompt=False),
        ("Dense", {"out_features": 37}, first),
        ("LayerNorm", {"dimension": 37}, norm),
        ("Dropout", {}),
        ("Dense", {"out_features": 10} | plain, second),
    )
    whole = {"prompts": {"query": "ask this: ", "document": None}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(whole))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 100}')
    tokenizer = models.tokenizer_of("bert")

    def compute(model, text):
        rows = run(model, tokenizer.encode("ask this: " + text).ids).last_hidden_state[0].float()
        vector = linear(rows[len(tokenizer.encode("ask this: ")) - 1 :].mean(0), *first.values())
        return linear(layer_norm(vector.tanh(), [37], *norm.values()), *second.values())

    with Server(tmp_path) as server:
        assert_like(embed(server, DOCUMENTS), model, lambda m: [compute(m, d) for d in DOCUMENTS])
        assert_like(
            embed(server, DOCUMENTS, dimensions=6, use_activation=True),
            model,
            lambda m: [normalize(compute(m, d)[:6], dim=0) for d in DOCUMENTS],
        )
        assert server.get("/v1/models")["data"][0]["max_model_len"] == 100
    assert "longest sequence  150 tokens" in inspect(tmp_path, "--max-model-len", 150).stdout


def test_a_masked_language_model_with_tensorflows_names_embeds_its_first_token(tmp_path):
    model = write(tmp_path, "bert", AutoModelForMaskedLM).bert
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in tensors.items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    assert_like(embeddings(tmp_path), model, unit_vectors("CLS"))


def test_modernberts_first_configurations(tmp_path):
    thetas = {"global_rope_theta": 500.0, "local_rope_theta": 20.0, "global_attn_every_n_layers": 2}
    model = write(tmp_path, "modernbert", **thetas)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    (tmp_path / "config.json").write_text(json.dumps(config | thetas))
    assert_like(embeddings(tmp_path), model, unit_vectors("CLS"))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_an_encoder_takes_an_adapter(family, tmp_path):
    model = write(tmp_path, family)
    targets = r".*layers?\.\d+\..*(query|value|dense|Wqkv|Wi|Wo)"
    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with Server(tmp_path, "--lora-modules", f"tuned={tmp_path / 'adapter'}") as server:
        assert_like(embed(server, model="tuned"), adapted, unit_vectors("CLS"))


def test_a_gguf_file_says_how_its_decoder_is_pooled(random_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(random_model, dtype=torch.float32)
    metadata, tensors = gguf_files.convert(model, random_model, gguf_files.Format.F32)
    path = gguf_files.write(tmp_path / "m.gguf", metadata | {"llama.pooling_type": 1}, tensors)
    inputs = [[token % 500 for token in ids] for ids in INPUTS]
    with Server(path, *SMALL) as server:
        assert_like(embed(server, inputs), model.model, unit_vectors("MEAN", inputs))


def test_flags_change_a_classifier(tmp_path):
    model = write(tmp_path, "bert", Classifier, num_labels=1)
    data = classify(tmp_path, "--pooler-config", '{"logit_mean": -0.5, "logit_sigma": 0.5}')
    scores = [item["probs"] for item in data]
    assert_like(scores, model, lambda m: [(2 * row + 1).sigmoid() for row in logits(m)])
    assert_like(embeddings(tmp_path, "--convert", "embed"), model.bert, unit_vectors("CLS"))


def test_in_deterministic_mode_an_embedding_does_not_depend_on_its_neighbours(tmp_path):
    write(tmp_path, "bert")
    with Server(tmp_path, "--deterministic", "--pooler-config.pooling_type", "MEAN") as server:
        assert embed(server) == [embed(server, [ids])[0] for ids in INPUTS]


def test_an_input_that_gives_nan_fails_alone(tmp_path):
    model = write(tmp_path, "bert")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][0] = torch.nan
    save_file({name: t.clone() for name, t in tensors.items()}, tmp_path / "model.safetensors")
    with Server(tmp_path) as server:
        server.request("POST", "/v1/embeddings", {"input": [[5, 0, 6]]}).error(500)
        assert_like(embed(server), model, unit_vectors("CLS"))


@pytest.mark.parametrize("family", models.FAMILIES)
def test_inspect_and_dummy_weights(family, tmp_path):
    model = write(tmp_path, family, Classifier, num_labels=3)
    report = inspect(tmp_path).stdout
    assert f"parameters        {model.num_parameters()}\n" in report
    assert ", to 3 labels, through a softmax\n" in report
    assert ("it needs no KV cache" in report) == (family in models.ENCODERS)
    assert f"longest sequence  {CONTEXT} tokens" in report
    (tmp_path / "model.safetensors").unlink()
    data = classify(tmp_path, "--load-format", "dummy")
    assert len({tuple(item["probs"]) for item in data}) == len(INPUTS)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    write(folder, "bert")
    return folder


MEAN = pooling_module("mean_tokens")


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("config", "modules", "flags", "message"),
    [
        ({"position_embedding_type": "relative_key"}, [], [], "position_embedding_type"),
        ({"hidden_act": "relu"}, [], [], "hidden_act"),
        ({"is_decoder": True}, [], [], "is_decoder is not supported"),
        ({"num_attention_heads": 16}, [], [], "the size of a head"),
        ({"architectures": ["BertForTokenClassification"]}, [], [], "a result for each token"),
        ({"classifier_from_token": ["a", "b"]}, [], [], "cannot score by its tokens"),
        ({"classifier_from_token": ["a", "no such"]}, [], [], "not one of the model's tokens"),
        ({}, [pooling_module("weightedmean_tokens")], [], "not weightedmean"),
        ({}, [("Pooling", {"pooling_mode": ["cls", "mean"]})], [], "not several"),
        ({}, [MEAN, ("LSTM", {})], [], "LSTM: this kind of module is not supported"),
        ({}, [MEAN, ("Normalize",), ("Dense", {})], [], "Dense: it is not supported in this place"),
        ({}, [MEAN, ("Dense", {"out_features": 8})], [], "2_Dense/model.safetensors"),
        ({}, [MEAN], ["--convert", "classify"], "the model's modules give embeddings"),
        ({}, [], ["--convert", "classify"], "classifier.weight"),
        ({}, [], ["--runner", "generate"], "a bert model only pools"),
        ({}, [], ["--pooler-config.pooling_type", "ALL"], "CLS, MEAN, MAX or LAST, not ALL"),
        ({}, [], ["--pooler-config.dimensions", 65], "dimensions"),
        (
            {},
            [],
            ["--pooler-config.enable_chunked_processing", "true"],
            "enable_chunked_processing",
        ),
        ({}, [], ["--max-model-len", 201, "--allow-long-max-model-len"], "has 200 positions"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(config, modules, flags, message, bert, tmp_path):
    folder = harness.model_variant(bert, tmp_path, config=config)
    if modules:
        write_modules(folder, *modules)
    result = inspect(folder, *flags)
    assert result.returncode != 0 and message in result.stderr


@pytest.mark.host_only
def test_a_module_cannot_lie_outside_the_model(bert, tmp_path):
    folder = harness.model_variant(bert, tmp_path)
    write_modules(folder, MEAN)
    listed = folder / "modules.json"
    listed.write_text(listed.read_text().replace("1_Pooling", f"../{folder.name}/1_Pooling"))
    assert "names a folder beside it" in inspect(folder).stderr


@pytest.mark.host_only
def test_an_embedder_that_needs_its_chat_template_is_served_only_when_asked(bert, tmp_path):
    folder = harness.model_variant(bert, tmp_path)
    write_modules(folder, MEAN)
    (folder / "sentence_bert_config.json").write_text('{"modality_config": {"message": {}}}')
    assert "inside its chat template" in inspect(folder).stderr
    assert inspect(folder, "--convert", "embed").returncode == 0

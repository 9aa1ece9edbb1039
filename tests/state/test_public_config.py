import argparse
import dataclasses
import json
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from tests.training import Job, contents
from trainhooks.state.public_config import config_changes, public_config


def test_no_secret_reaches_any_file_and_the_live_config_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hunter2-env")
    config = OmegaConf.create(
        {
            "lr": 0.1,
            "same_lr": "${lr}",
            "later": "???",
            "hub": {"token": "hunter2-a", "mirrors": [{"name": "m", "apiKey": "hunter2-b"}, "${oc.env:PRIVATE}"]},
            "user": "${oc.env:PRIVATE}",
            "home": {"path": "/home/${..user}", "deeper": "${.path}/x", "number": "${oc.decode:${oc.env:PRIVATE}}"},
            "header": "Bearer ${hub.token}",
            "selected": "${oc.select:user,nobody}",
            "alias": "${hub}",
            "database": "postgres://me:hunter2-c@db/runs?sslmode=on&access_token=hunter2-d",
        }
    )
    before = OmegaConf.to_yaml(config)
    Job(tmp_path).train(1, config=config)
    assert [name for name, data in contents(tmp_path).items() if b"hunter2" in data] == []
    hub = {"mirrors": [{"name": "m"}, None]}
    assert json.loads((tmp_path / "output/configuration.json").read_text()) == {
        "lr": 0.1,
        "same_lr": 0.1,
        "later": "???",
        "hub": hub,
        "home": {},
        "alias": hub,
        "database": "postgres://db/runs?sslmode=on&",
    }
    assert OmegaConf.to_yaml(config) == before


@pytest.mark.parametrize(
    "key",
    [
        *("token", "hf_token", "HF_TOKEN", "hubToken", "password", "db_passwd", "secret", "client_secret", "key"),
        *("api_key", "api-key", "apikey", "wandb_key", "aws_access_key_id", "aws_secret_access_key", "credentials"),
        *("private_key", "Authorization", "openai_api_key_prod", "access_token_value", "github_pat", "jwt", "bearer"),
        *("pw", "connection_string", "token_prod", "api_key_for_eval", "model_auth"),
    ],
)
def test_secret_name_is_left_out(key):
    assert public_config({"a": [{key: "x"}]}) == {"a": [{}]}


@pytest.mark.parametrize(
    "key",
    [
        *("metric_key", "key_pattern", "pad_token", "tokenizer", "max_tokens", "ckpt_state_dict_keys", "author"),
        *("first_stage_key", "cond_stage_key", "placeholder_token", "initializer_token", "class_token", "prompt_key"),
        *("answer_key", "obs_key"),
    ],
)
def test_name_that_only_looks_secret_stays(key):
    assert public_config({key: "x"}) == {key: "x"}


def test_namespaces_dataclasses_and_objects_become_json():
    @dataclasses.dataclass
    class Data:
        root: Path
        password: str

    config = argparse.Namespace(data=Data(Path("/data"), "x"), limit=float("inf"), sizes=(1, 2), client=object())
    assert public_config(config) == {"data": {"root": "/data"}, "limit": "inf", "sizes": [1, 2], "client": "<object>"}


@pytest.mark.parametrize(
    "value",
    [
        *(["--token=hunter2"], ["-v", "--api-key", "hunter2"], ["hf_token=hunter2"], [("password", "hunter2")]),
        *("train --password hunter2 --lr 1", "--env=HF_TOKEN=hunter2", "AccountName=a;AccountKey=hunter2=="),
        *({"name": "HF_TOKEN", "value": "hunter2"}, "https://me:a/hunter2@host/x", "https://me:a@hunter2@host"),
        *('{"api_key": "a hunter2"}', "Authorization: Basic hunter2", "AKIA" + "HUNTER2".ljust(16, "A")),
        *(prefix + "hunter2" * 4 for prefix in ("hf_", "sk-", "ghp_")),
    ],
)
def test_secret_within_a_value_is_left_out(value):
    assert "hunter2" not in json.dumps(public_config({"a": value})).lower()


@pytest.mark.parametrize(
    "value",
    [
        *(["--max-tokens", "5", "--use-auth-token", "--lr=1"], ["key", "value"], {"name": "LR", "value": "1"}),
        *("hf_home", "task-specific-fine-tuning-run", "s3://bucket/model@main", "use_auth_token=true pad_token=x"),
    ],
)
def test_value_that_only_looks_secret_stays(value):
    assert public_config({"a": value}) == {"a": value}


def test_a_run_says_once_which_keys_were_left_out(tmp_path, caplog):
    config = {"hub": {"token": "hunter2"}, "argv": ["--pw=hunter2"], "lr": 1}
    with caplog.at_level("INFO", logger="trainhooks"):
        public_config(config)
        Job(tmp_path).train(2, config=config)
    assert caplog.text.count("secrets: hub.token, argv.0.") == 1 and "hunter2" not in caplog.text


RANDOM, HEX = "q7Zk2Lm9Xw4Tb8Rv1Nc6Hy3D", "9f86d081884c7d659a2feaa0c55ad015"
COMMIT = "5f0b02c75b57c5855da9ae460ce51323ea669d8a"


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        (f"https://hooks.example.com/services/T0/B0/{HEX}", "https://hooks.example.com/***"),
        (f"https://chat.example.com/api/webhooks/12/{HEX}", "https://chat.example.com/api/webhooks/12/***"),
        (f"https://example.com/trigger/done/with/key/{HEX}", "https://example.com/trigger/done/with/key/***"),
        (f"https://example.com/bot123456:{HEX}/sendMessage", "https://example.com/***/sendMessage"),
        (f"curl 'https://example.com/{RANDOM}.send' -d a", "curl 'https://example.com/***' -d a"),
        (f"https://example.com/a.tar?exp=19&hmac={HEX}", "https://example.com/a.tar?exp=19&"),
        (f"https://example.com/notify?code={HEX}&n=1", "https://example.com/notify?&n=1"),
        (f"https://example.com/a.tar?t={RANDOM}", "https://example.com/a.tar?"),
        (f"https://example.com/go?to=/a?sig={HEX}", "https://example.com/go?"),
        ("me:a/b@c@tcp(db:3306)/runs", "me:***@tcp(db:3306)/runs"),
        ("me:hunter2@/runs", "me:***@/runs"),
        ("--db=me:hunter2@db.example.com", "--db=me:***@db.example.com"),
        ("me:hunter2@db/runs", "me:***@db/runs"),
        ("me/hunter2@db:1521/runs", "me/***@db:1521/runs"),
        ("pipe:curl -s -u me:hunter2 https://example.com/a", "pipe:curl -s -u *** https://example.com/a"),
        ("curl --user='me:hunter 2' -ume:hunter2 -s", "curl --user=*** -u*** -s"),
        (["curl", "-u", "me:hunter2"], ["curl", "-u", None]),
        ({"slack_webhook_url": "https://example.com/abc"}, {}),
    ],
)
def test_secret_within_an_address_is_left_out_and_the_rest_stays(text, stored):
    assert public_config({"a": text}) == {"a": stored}
    assert config_changes({"a": text}, {"a": stored}) == []


@pytest.mark.parametrize(
    "text",
    [
        f"https://huggingface.co/meta-llama/Meta-Llama-3-8B-Instruct/resolve/{COMMIT}/model-00001-of-00004.safetensors",
        f"https://github.com/me/tools/raw/{COMMIT}/hooks/train_imagenet_224.py",
        f"https://example.com/hooks/raw/{COMMIT}/a.tar?revision={COMMIT}&code=en",
        f"https://example.com/files/{HEX}/123e4567-e89b-12d3-a456-426614174000/ILSVRC2012_img_train.tar",
        "https://example.com/CLIP-ViT-H-14-laion2B-s32B-b79K/StableDiffusionXL1024Base/train-{000..146}.tar",
        "https://example.com/ipfs/QmYwAPJzv5CZsnA625s3Xf2nemtYgPpHdWEz79ojWnPbdG/readme",
        *(f"git+https://github.com/me/tools@{COMMIT}", f"hf://datasets/me/text@{COMMIT}/a", f"s3://bucket/{RANDOM}"),
        *(f"ubuntu:22.04@sha256:{HEX}{HEX}", "hf:me/model@refs/pr/1", "model:large@v1.2", "metric:recall@10"),
        *("git@github.com:me/tools.git", "me@db:22", "mailto:me@example.com"),
        *("docker run -u 1000:1000 image", "python -u train.py", "sync -a https://example.com/a"),
    ],
)
def test_harmless_address_stays(text):
    assert public_config({"a": text}) == {"a": text}


@pytest.mark.parametrize(
    "piece", ["://a:", "key", "?a=", "eyJa-", "a:a@", "a.", "-u ", "1", "aB", "http://a/hook/", " "]
)
def test_long_text_does_not_hang(piece):
    """A pattern that takes quadratic time would run into the suite's time limit."""
    text = piece * (300_000 // len(piece))
    assert len(public_config({"a": f"?{text}", "b": f"https://a/key/{text}", "c": f"a:a@{text}"})) == 3

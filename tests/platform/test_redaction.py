import subprocess
import sys

import pytest

from embodia.platform.redaction import redacted


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:pw@host/a@b", "https://host/a@b"),
        ("https://token@host/a", "https://host/a"),
        ("wss://me:p@ss@host:8000", "wss://host:8000"),
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("postgresql://me:1234-x@db/mlflow", "postgresql://db/mlflow"),
        ("403, url='https://host/a.h5?X-Amz-Signature=f00&b=1'", "403, url='https://host/a.h5'"),
        ("Tried http://host/a?sig=f00. Why? Ask.", "Tried http://host/a. Why? Ask."),
        ("exceeded with url: /a?sig=f00 (Caused", "exceeded with url: /a (Caused"),
        ("{'Authorization': 'Api-Key abc'}", "{'Authorization': 'Api-Key ***'}"),
        ("Authorization: abc", "Authorization: ***"),
        ({"azure_account_key": "x"}, {"azure_account_key": "***"}),
        (f"bad token hf_{'aB3' * 12}", "bad token ***"),
        (
            {"a": [{"api_key": "x", "max_tokens": "7"}], "n": 1},
            {"a": [{"api_key": "***", "max_tokens": "7"}], "n": 1},
        ),
    ],
)
def test_secrets_go(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/team/demos@main",
        "http://host:80/a@b",
        "http://[::1]:80/a@b",
        "/data/what?.h5",
        "http://host/#/page?tab=1",
        "a@b",
    ],
)
def test_the_rest_stays(text):
    assert redacted(text) == text


def test_no_variable_of_a_secret_reaches_stderr_from_a_library_or_a_traceback():
    names = ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "EMBODIA_API_KEY"]
    names += ["RAY_AUTH_TOKEN", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"]
    variables = {name: f"hush-hush-{number}" for number, name in enumerate(names)} | {"PLAIN": "plain-value"}
    code = """
import logging, os
from embodia import cli
def command(**_):
    logging.getLogger("library").error("%s", dict(os.environ))
    raise RuntimeError(dict(os.environ))
cli.application.app = command
cli.main()"""
    told = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True).stderr
    assert told.count("plain-value") == 2 and "Traceback" in told and "hush" not in told

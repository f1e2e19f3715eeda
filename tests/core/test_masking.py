"""What counts as a secret in a command or a text, and what does not."""

import json
import os
import shlex
from urllib.parse import quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab_core.masking import Masker, mask_text, secrets_in
from trimtab_core.rpc.reporter import recordable_command

SECRET = "q7Zr4-vexing9Lynx"
# In each, @@ is the secret, and all else stays.
COMMANDS = """\
serve --api-key=@@ --port 80
serve --api_key @@ --port 80
serve --token @@ --max-tokens 100
load 'me:@@@tcp(db:3306)/x' https://@@@host/repo '- {value: @@, name: API_TOKEN}'
sh -c 'aws configure set aws_secret_access_key @@; echo @@ | docker login --password-stdin'
sh -c 'docker login -u me -p @@; redis-cli -a @@; train'
serve -hf-token=@@ --openai-key @@ --clientSecret @@ --db-pass @@ --pw @@ --data-token=@@
env NAME_SECRET=@@ PGPASSWORD=@@ CLOUD_KEY=@@ HF_TOKEN_WRITE=@@ MYSQL_PWD=@@ GITHUB_PAT=@@ python
docker run -e AWS_SECRET_ACCESS_KEY=@@ --env=WANDB_API_KEY=@@ -u 1000:1000 -p 80:80 image
curl -H 'Authorization: Bearer @@' -H 'X-Api-Key: @@' -H 'Accept: text/plain'
curl '--header=Authorization: Basic @@' -H 'Cookie: @@' -u me:@@ http://host:80/a@b
train --db postgres://me:@@@host:5432/db --cache redis://:@@@host https://me:@@@host/repo
get 'https://host/f?X-Amz-Expires=60&X-Amz-Signature=@@&part=1' 'https://host/f?sv=1&sig=@@'
train --config '{"lr": 0.1, "api_key": "@@", "auth": {"password":"@@"}}'
train +wandb.api_key=@@ 'db={user: me, password: @@}' ++hub.token=@@ lr=0.1
java -Dspring.datasource.password=@@ 'Server=db;Password=@@;Database=x'
sh -c 'API_KEY=@@ python train.py --token @@ && echo done'
bash -lc 'export HF_TOKEN="@@"; curl -H "Authorization: Bearer @@" -d "{\\"token\\": \\"@@\\"}"'
python -c 'login(token="@@", tries=3); os.environ["API_KEY"] = "@@"'
mysql -h db -p@@ shop
docker login -u me -p @@ registry""".splitlines()
HARMLESS = """\
train --initializer_token toy --class_token=dog --signature_def_key serving_default
train --key layers.0.attn.q_proj.weight --s3-key data/v2/train.parquet 'next token: Paris'
serve --max-tokens 100 --tokenizer gpt2 --max_new_tokens=64 --num-tokens 1e6 --token-budget 4k
train --eos-token '</s>' --pad_token=[PAD] --mask-token MASK --tokenizer-name bert-base-uncased
train --api-key-file /run/key --token-path token.txt --password-stdin --key-size 2048 --key id
train --use-auth-token --lr 0.1 --no-password data.csv --use_auth_token=True --author me
train --metric-key eval_accuracy_top1 --sort-key created_at --keys a,b --passes 3 --pass 2
env TOKENIZERS_PARALLELISM=false PWD=/home/me2 SSH_AUTH_SOCK=/tmp/a.1 HF_HUB_ENABLE_HF_TRANSFER=1
sh -c 'serve --api-key "$API_KEY" --token=${TOKEN} --password $(cat file) --secret={secret}'
python -u train.py --data s3://bucket/key=1/part --model hf_transfer sk-learn-is-a-library-for-us
git clone ssh://git@host:22/repo http://[::1]:80/x@y --signal TERM --design sigmoid""".splitlines()


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_loses_its_secrets_and_nothing_else(line):
    given, wanted = line.replace("@@", SECRET), line.replace("@@", "***")
    assert Masker().command(shlex.split(given)) == shlex.split(wanted)
    assert mask_text(f"failed: {given}\nnext line") == f"failed: {wanted}\nnext line"
    assert secrets_in(shlex.split(given)) == {SECRET}
    assert mask_text(wanted) == wanted


@pytest.mark.parametrize("line", HARMLESS)
def test_what_only_sounds_like_a_secret_stays(line):
    assert Masker().command(shlex.split(line)) == shlex.split(line)
    assert mask_text(line) == line


@pytest.mark.parametrize("secret", ["abc", "1234", "two words", "a&b=c;d", "it's", 'x"y', "p@ss/1"])
def test_a_whole_argument_is_masked_whatever_it_holds(secret):
    words = ["--password", secret, f"--api-key={secret}", f"DB_PASSWORD={secret}", "last"]
    wanted = ["--password", "***", "--api-key=***", "DB_PASSWORD=***", "last"]
    assert Masker().command(words) == wanted


@pytest.mark.parametrize(
    "text",
    [
        "Namespace(api_key='@@', lr=0.1)",
        "Command '['serve', '--token', '@@']' returned 1",
        "env:\n- name: HF_TOKEN\n  value: @@\n- name: LR\n  value: high\n",
        'env: [{"name": "HF_TOKEN", "value": "@@"}]',
        "args:\n  - --api-key\n  - @@\n  - --fast\n",
        "db:\n  password: @@\n  user: me\n",
        "-----BEGIN RSA PRIVATE KEY-----\n@@-----END RSA PRIVATE KEY-----",
    ],
)
def test_free_text(text):
    assert mask_text(text.replace("@@", SECRET)) == text.replace("@@", "***")


@pytest.mark.parametrize(
    "text",
    [
        "time per token: 12.5 ms, tokens/s=100, first_token=0.2 token=3 forward_pass=12ms",
        "Unexpected token: expected a comma",
        "password: it is too short",
        "KeyError: 'attention_mask_2d'",
        "PASS: test_one\nsecret:\n  secretName: mine\nsecretKeyRef: {name: a, key: token}",
    ],
)
def test_output_and_prose_stay(text):
    assert mask_text(text) == text


@pytest.mark.parametrize("prefix", ["hf_", "ghp_", "sk-proj-", "glpat-", "xoxb-", "AIza"])
def test_a_well_known_shape_needs_no_name(prefix):
    assert mask_text(f"401 for {prefix}{'aB3' * 12}.") == "401 for ***."


def test_a_known_secret_is_masked_in_any_place_unless_it_is_a_plain_word():
    environment = {"DB": "postgres://me:p%40ss-w0rd@db", "PGPASSWORD": "postgres", "LR": "0.1-fast"}
    masker = Masker(secrets_in(["--token", SECRET], environment))
    printed = f"\xff{SECRET}x p@ss-w0rd p%40ss-w0rd postgres 0.1-fast".encode("latin-1")
    assert masker.output(printed) == b"\xff***x *** *** postgres 0.1-fast"


@pytest.mark.parametrize("secret", ["k9\\Zw-41xq", "k9'Zw-41xq", "k9'Z\"w-41xq", 'k9é Z"w-41xq'])
@pytest.mark.parametrize(
    "shown",
    [
        repr,
        lambda text: repr(text.encode()),
        lambda text: repr(f'"{text}"'),
        lambda text: json.dumps(text, ensure_ascii=False),
        quote_plus,
    ],
)
def test_a_known_secret_is_masked_as_programs_quote_it(secret, shown):
    assert Masker([secret]).text(shown(secret)).strip("b'\"") == "***"


def test_a_document():
    def pod(secret):
        variables = [{"value": secret, "name": "HF_TOKEN"}, {"name": "LR", "value": "0.1"}]
        return {"env": variables, "args": ["--token", secret], "password": secret, "count": 2}

    assert Masker().document(pod(SECRET)) == pod("***")


_PIECES = [
    "--token",
    "password",
    "key",
    "=",
    ":",
    " ",
    "'",
    '"',
    "\\",
    "://",
    "@",
    "x1",
    "\n",
    "-c",
]


@given(st.lists(st.lists(st.sampled_from([*_PIECES, "\0", "-u", "login", "-p"])).map("".join)))
def test_a_command_keeps_its_number_of_words(words):
    assert len(Masker().command(words)) == len(words)


@pytest.mark.parametrize(
    "piece", ["key=$(", "token", "://a:", "mysql ", "sk-", "eyJ", "-token ", "echo ", "- value: "]
)
def test_a_long_hostile_text_is_no_trouble(piece):
    """In quadratic time, this would not end within the suite's time limit."""
    assert mask_text(piece * 20_000 + f"\n--token={SECRET}").endswith("\n--token=***")


def test_a_command_is_recorded_while_the_job_deletes_variables(monkeypatch):
    names = type(os.environ).__iter__
    monkeypatch.setattr(
        type(os.environ), "__iter__", lambda self: iter([*names(self), "JUST_GONE"])
    )
    recorded = recordable_command(["serve", "--token", SECRET])
    monkeypatch.undo()
    assert recorded == ["serve", "--token", "***"]

"""What a person does in the dashboard, and sees there."""

import re

from playwright.sync_api import expect
from typer.testing import CliRunner

from gemmsmith.service import cli
from gemmsmith.service.store import tokens

PATIENCE_MS = 60_000
LLAMA = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 12, "torch_dtype": "float16"}


def fill(page, **fields):
    for name, value in fields.items():
        page.get_by_label(name, exact=True).fill(str(value))


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def says(page, selector, pattern):
    """`pattern` is a regular expression in which a space stands for any white space."""
    expect(page.locator(selector)).to_contain_text(re.compile(pattern.replace(" ", r"\s*"), re.S))


def refresh(page):
    """As if each part of the page that refreshes itself had waited for its turn."""
    page.evaluate("hurry()")
    return page


def download(page, link):
    with page.expect_download() as started:
        follow(page, link)
    return started.value.path()


def choose_file(page, name, content, field="File"):
    data = content.encode() if isinstance(content, str) else content
    page.get_by_label(field, exact=True).set_input_files({"name": name, "mimeType": "", "buffer": data})


def command(*arguments):
    result = CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def open_jobs(api):
    return api.http.get("/v1/jobs", params={"state": "queued"}).json()["items"][::-1]


def secret(api, name, scope):
    with api.database.transaction() as session:
        return tokens.create(session, name, scope)


def sign_in(page, token):
    fill(page, Token=token)
    page.keyboard.press("Enter")

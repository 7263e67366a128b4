"""A database's password goes to the database, and into no message."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import make_url
from support import free_port, gemmsmith

from gemmsmith.service.store.settings import Settings
from gemmsmith.tuner.errors import InvalidInput


def parts(folder, address):
    url = make_url(Settings.of(folder, f"postgresql://{address}").database_url)
    return url.username, url.password or url.query.get("password"), url.host, url.database


@pytest.mark.parametrize(
    ("address", "user", "password"),
    [
        ("me:head@tail@db/name", "me", "head@tail"),
        ("me:head%40tail@db/name", "me", "head@tail"),
        ("me@site:a/b?c:d@@db:5432/name?sslmode=require", "me@site", "a/b?c:d@"),
        ("me:plain@db/name?application_name=a@b", "me", "plain"),
        ("db:5432/name?user=me&password=head@tail", None, "head@tail"),
    ],
)
def test_a_password_may_have_an_at_sign(tmp_path, address, user, password):
    assert parts(tmp_path, address) == (user, password, "db", "name")


@given(password=st.text("@/?:#&=[] é\\x", min_size=1))
def test_a_password_is_read_whole_or_refused_unquoted(tmp_path, password):
    try:
        assert parts(tmp_path, f"me:{password}tail@db/name") == ("me", f"{password}tail", "db", "name")
    except InvalidInput as error:
        assert "@" in password and "%40" in str(error) and "tail" not in str(error)


def test_a_command_connects_with_such_a_password_or_fails_without_quoting_it(postgres, tmp_path):
    def migrate(url):
        url = url.replace("@", ":head@tail@")
        assert make_url(Settings.of(tmp_path, url).database_url).host == "127.0.0.1"
        result = gemmsmith("migrate", "--data-dir", tmp_path, GEMMSMITH_DATABASE_URL=url)
        assert "tail" not in result.stdout + result.stderr
        return result.returncode

    assert migrate(postgres.database()) == 0
    assert migrate(f"postgresql://gemmsmith@127.0.0.1:{free_port()}/absent") == 1

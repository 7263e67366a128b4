"""A real PostgreSQL server of the tests' own, which they may stop and start."""

import os
import shutil
import subprocess
from functools import cached_property
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

from sqlalchemy import NullPool, create_engine, text
from support import free_port


def program(name):
    """Debian keeps the server's programs off the PATH."""
    found = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    assert found, "these tests need PostgreSQL's server programs: apt-get install postgresql"
    return found


class Postgres:
    def __enter__(self):
        self._folder, self._port, self._numbers = Path(mkdtemp(prefix="gemmsmith-pg-")), free_port(), count()
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "--username=gemmsmith", "--auth=trust", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        if (self._folder / "data/postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k {self._folder} -c fsync=off"  # no test cuts the power
        self._run("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")

    def crash(self):
        """With no checkpoint, so the next start recovers from the log."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def database(self, name=None, template="template0"):
        """The URL of a new one, which replaces any of that name."""
        name, server = name or f"test_{next(self._numbers)}", f"postgresql://gemmsmith@127.0.0.1:{self._port}"
        execute(f"{server}/postgres", f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
        execute(f"{server}/postgres", f"CREATE DATABASE {name} TEMPLATE {template}")
        return f"{server}/{name}"

    def migrated_database(self, name=None):
        return self.database(name, self._template)

    @cached_property
    def _template(self):
        from gemmsmith.service.cli.serve import migrated
        from gemmsmith.service.store.settings import Settings

        engine = migrated(Settings.of(self._folder, self.database())).engine
        engine.dispose()
        return engine.url.database

    def _run(self, name, *arguments):
        command = [program(name), *arguments, "--pgdata=data"]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


def execute(url, statement):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool)
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        result = connection.execute(text(statement))
        return result.all() if result.returns_rows else None

"""Standard error, for progress and messages. Users' text is never taken for markup."""

from rich.console import Console

errors = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

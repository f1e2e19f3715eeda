"""The addresses of the console's pages."""

from urllib.parse import quote, urlencode


def url(path: str, /, **query: object) -> str:
    """Names go in the query: a browser would rewrite one such as `..` in a path."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, safe='/', quote_via=quote)}" if given else path

"""Reads the web pages without a browser."""

from html.parser import HTMLParser

AS_BROWSER = {"Accept": "text/html"}


class Page(HTMLParser):
    """`text` is the text that a reader sees. `tags` lists the name and attributes of every element."""

    def __init__(self, response):
        super().__init__()
        self.tags, self._texts = [], []
        self.feed(response.text)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        self._texts.append(" " if tag in ("td", "th", "dt", "dd", "p", "pre", "small", "strong") else "")

    def handle_data(self, data):
        self._texts.append(data)

    def having(self, name):
        """Return the attributes of each element that has this CSS class."""
        return [attributes for _, attributes in self.tags if name in (attributes.get("class") or "").split()]

    @property
    def links(self):
        return [attributes["href"] for tag, attributes in self.tags if tag == "a"]

    @property
    def open_span(self):
        return next(row["data-span"] for row in self.having("row") if "aria-current" in row)


def visit(client, path, status=200, **params):
    response = client.get(path, params=params or None, headers=AS_BROWSER)
    assert response.status_code == status, (path, Page(response).text)
    return Page(response)

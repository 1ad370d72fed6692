"""A page as a person reads and uses it, without a browser."""

import html
import re


def main_of(page):
    return page.text.partition("<main")[2] or page.text


def words(markup):
    if not isinstance(markup, str):
        markup = main_of(markup)
    markup = re.sub(r'<wbr>(<span class="whole">)?', "", markup)
    return " ".join(
        html.unescape(re.sub(r"""<(?:[^>'"]|'[^']*'|"[^"]*")*>""", " ", markup)).split()
    )


def panel(page, name):
    return re.search(rf'(?s)id="{name}".*?</section>', page.text)[0]


def link(markup, label):
    markup = markup if isinstance(markup, str) else main_of(markup)
    found = re.search(rf'href="\.(/[^"#]*)[^>]*>{re.escape(label)}</a>', markup)
    return html.unescape(found[1])


def filled_in(page, css_class="filters"):
    """What that form would send, untouched."""
    form = re.search(rf'(?s)class="[^"]*{css_class}".*?</form>', page.text)[0]
    fields = re.findall(r'<input (?:type="hidden" )?name="([^"]*)" value="([^"]*)"', form)
    return [(name, html.unescape(value)) for name, value in fields]

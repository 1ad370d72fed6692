"""Names that people may give a job, a label or a reason, and that some program reads as more."""

import unicodedata

AWKWARD = {
    "quotes": 'it\'s "mine" `id`',
    "backslashes": "a\\nb\\",
    "spaces": "two  words",
    "line breaks": "one\ntwo\r\nBcc: else@example.org\rthree",
    "a lone dot": "a\n.\nFrom here",
    "unicode line breaks": "a\u2028b\x85c\x0bd",
    "tab": "a\tb",
    "escapes": "\x1b[31mred\x1b]0;title\x07\x9b2J\x7f",
    "bidi": "\u202egpj.exe\u2066x",
    "nul": "a\0b",
    "markup": "</pre><b id=mark>x</b><a href='https://example.org'>&amp;",
    "chat markup": "<!channel> *bold* <https://example.org|x>",
    "placeholders": "<TABLE> <GREETING>",
    "encoded word": "=?utf-8?q?x?=",
    "formula": "=1+1",
    "formula after a space": " @SUM(1,2)",
    "wide formula": "\uff1d1+1",
    "option": "--help",
    "path": "../../up",
    "shell": "$(touch mark); a|b & ~ *",
    "braces": "{0} {a.b} {{7*7}} {% x %}",
    "percent": "100%s %(a)s %2F _?",
    "sql": "x' OR '1'='1'; --",
    "ldap": "*)(uid=*",
    "separators": "a,b;c=d",
    "null words": "\\N",
    "accents": "Zoë Ångström e\u0301 模型 🙂",
    "long accents": "é" * 40,
    "long": "x" * 200_000,
}


def obeyed(text):
    """The characters in it that a terminal would act on, but for the ends of lines."""
    bidi = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    return {
        each
        for each in set(text.replace("\r\n", "\n")) - {"\n"}
        if unicodedata.category(each) in ("Cc", "Zl", "Zp", "Cs")
        or unicodedata.bidirectional(each) in bidi
    }

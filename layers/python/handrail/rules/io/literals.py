"""Which text in a sheet is a literal value or a field name.

Unquoted text is literal only if it consists of words. Anything else could be an expression of another
tool, which as a literal would never match and would send every input to the default rule.
"""

import re
import unicodedata

from handrail.formats import scalars

_ZERO_WIDTH_PADDING = "\u200b\u200e\u200f\u2060\ufeff"
_INVISIBLE_CATEGORIES = frozenset({"Cc", "Cf", "Co", "Zl", "Zp"})
# Zero-width joiners are part of the spelling of Persian, of Indic scripts and of emoji.
_JOINER_IN_WORD = re.compile(r"(?<=[^\x00-\x7f])[\u200c\u200d]")

# The only positions in which ASCII punctuation belongs to a word.
_WORD_PUNCTUATION = re.compile(
    r"""
      (?<![\w.,-])\d[\d.,]*\ ?%(?!\w)           # 50% off, but not SQL's AB1%
    | \$(?=\ ?-?\d) | (?<=\d)\ ?\$ | (?<=\bUS)\$  # an amount or a currency, but not a variable
    | (?<=\w)(?:[@']|\++|\#(?!\S)|!(?!\S))      # a@b.org, O'Neil, C++, C#, Yahoo!
    | (?<!\S)(?:\#(?=\w[^#]*\Z)|\+(?=\d))       # #1, +49
    | (?<!\.)\.(?!\.) | (?<=[^&])&(?!&) | (?<=[^:]):
    | (?<=.)(?<![A-Za-z0-9_])\( | \)            # Gold (legacy), but not a call or a tuple
    | (?<=.)- | -(?=\d) | [^\W\d]+ | [\d\s/,;]
    """,
    re.VERBOSE,
)
_DELIMITED = re.compile(
    r"/.+/[gimsux]*\Z|[A-Za-z]{1,2}'.*'\Z|[\d\s().]+ [-+/%] [\d\s().+/%-]+\Z|[\W_]+\Z", re.ASCII
)
_OPERATOR_WORDS = re.compile(
    r"""
      \A(?:null|nil|undefined|nan|(?-i:None)|any|anything|all|else|otherwise|default)\Z
    | \A(?:missing|exists|empty|blank|(?:is|not|is_?not)_?(?:null|none|empty|blank|defined))\Z
    | \A(?-i:(?:upper|lower)\ case|string(?:\ length)?|substring(?:\ before|\ after)?|number|abs|floor|ceiling
         |len|count|sum|min|max|date(?:\ and\ time)?|time|duration|today|now)\ \(
    | \A(?:not|is|if|(?-i:like|LIKE)|in|n(?:ot_?)?in|is_?in|within|among|except|excluding|unless|n?either
         |match(?:es)?|(?:member|any|one|none|all)[\ _]?of|eq|neq?|[gl]te?|(?:all|anything)\ but
         |other\ than)[\s:]
    | \A(?:before|after|since|until)\ \d[\d\s.,:/TZ+-]*\Z
    | \A(?:re|like|glob):
    | (?:\A|\s)(?:or|xor|and\ not|not\ in|(?-i:LIKE)|[ir]like|regexp?|similar\ to|instance\ of|contains?
         |includes|equals?|(?:starts?|begins?|ends?)[\ _]?with|is\ not)[\s:]
    | \A(?:\w*[_.][\w.]+|value|input|[vx])\ (?-i:in|is|like|eq|ne|matches)\s
    | \s(?:in|matches)\ \( | \sis\ (?:null|none|empty|blank)\Z
    | (?-i:[a-z]\ AND\ ) | \bbetween\ \S+\ and\s | \s(?://|--)\s
    | \Afrom\ \d[\d.,]*\ to\ \d | \d\ and\ (?:over|under|above|below|up)\Z
    | \A(?:(?:greater|less|more|fewer)\ than|at\ (?:least|most)|up\ to|over|under|above|below)\ \W?\d[\d.,]*\Z
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Idioms that start with an operator. Any other text that does, such as "in gold", could be a condition.
_IDIOM = re.compile(
    r"not (?:applicable|available|specified|mentioned)"
    r"|in (?:progress|process|review|stock|transit|person|store|house|use|service|production|development"
    r"|preparation|arrears|default|dispute|repair|warranty|scope|network)",
    re.IGNORECASE,
)
_HEADER_KEYWORD = re.compile(r"(?:if|when|then|not) |\d+\Z|.* (?:and|or) ", re.IGNORECASE)


def strip_padding(text: str) -> str:
    """Remove the zero-width characters that copying from a web page leaves around a cell's text."""
    return text.strip(_ZERO_WIDTH_PADDING).strip()


def check_characters(text: str) -> None:
    """Raise ValueError if `text` has an invisible character other than a tab or a line break."""
    if text.isprintable() and "\ufffd" not in text:
        return
    for character in _JOINER_IN_WORD.sub("", text):
        is_invisible = unicodedata.category(character) in _INVISIBLE_CATEGORIES and character not in "\t\n\r"
        if is_invisible or character == "\ufffd":
            raise ValueError(
                f"{text!r:.80} contains the control or replacement character U+{ord(character):04X}. "
                "Retype the cell"
            )


def is_literal_value(text: str) -> bool:
    """Whether unquoted `text` can only mean itself."""
    normalized = text.translate(scalars.PLAIN_SIGNS)
    if _IDIOM.fullmatch(normalized):
        return True
    if _OPERATOR_WORDS.search(normalized) or (normalized.isascii() and _DELIMITED.match(normalized)):
        return False
    # A full-width bracket follows a word without a space, and never starts a call.
    remainder = _WORD_PUNCTUATION.sub("", text.replace("（", " (").strip().translate(scalars.PLAIN_SIGNS))
    has_operator = any(sign.isascii() or unicodedata.category(sign) == "Sm" for sign in remainder)
    return not has_operator or bool(scalars.parse_number_candidates(normalized))


def is_field_path(text: str) -> bool:
    """Whether the unquoted header `text` is a dotted path of names, each made of words."""
    letters = "".join("a" if unicodedata.category(character)[0] == "M" else character for character in text)
    names = (re.fullmatch(r"\w+(?:[ '’-]\w+)*", name) for name in letters.split("."))
    return all(names) and not _HEADER_KEYWORD.match(text)


def quote_text(text: str) -> str:
    """Write `text` so that a cell or a header holds it literally."""
    return '"' + text.replace('"', '""') + '"'

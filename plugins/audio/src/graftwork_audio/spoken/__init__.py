"""Text normalisation: expands numbers, dates, times, money, units and abbreviations into words.

num2words has the words for numbers, and babel the months, units and separators. This module finds where they apply.
"""

from __future__ import annotations

import datetime
import functools
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from babel import Locale, dates, localedata
from babel.lists import format_list
from babel.numbers import get_currency_name, get_decimal_symbol
from babel.units import format_unit

from graftwork_audio.languages import iso_code
from graftwork_audio.spoken.abbreviations import expand_abbreviations
from graftwork_audio.spoken.markup import with_arabic_numerals, without_markdown

__all__ = ["spoken_form"]

_CURRENCIES = {
    "R$": "BRL", "US$": "USD", "AU$": "AUD", "A$": "AUD", "CA$": "CAD", "C$": "CAD", "NZ$": "NZD", "HK$": "HKD",
    "MX$": "MXN", "S$": "SGD", "$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY", "₹": "INR", "₽": "RUB", "zł": "PLN",
    "₺": "TRY",
}  # fmt: skip
_CURRENCY = "|".join([*map(re.escape, _CURRENCIES), r"(?<![A-Za-z])(?:USD|EUR|GBP|CHF)"])
_UNITS = {
    "%": "concentr-percent", "°C": "temperature-celsius", "°F": "temperature-fahrenheit", "kg": "mass-kilogram",
    "km/h": "speed-kilometer-per-hour", "mph": "speed-mile-per-hour", "km": "length-kilometer",
    "cm": "length-centimeter", "mm": "length-millimeter",
}  # fmt: skip
_MILLIONS = r"(?i:thousand|[mb]illion(?:en|s)?|milliarden?|trillion)\b"
_SCALE_LETTERS = {"k": "thousand", "m": "million", "mn": "million", "b": "billion", "bn": "billion", "tn": "trillion"}
_FRACTIONS = {
    "en": {"1/2": "one half", "1/4": "one quarter", "3/4": "three quarters"},
    "de": {"1/2": "ein halb", "1/3": "ein Drittel", "2/3": "zwei Drittel", "1/4": "ein Viertel", "3/4": "drei Viertel"},
    "es": {"1/2": "medio", "1/3": "un tercio", "2/3": "dos tercios", "1/4": "un cuarto", "3/4": "tres cuartos"},
    "fr": {"1/2": "un demi", "1/3": "un tiers", "2/3": "deux tiers", "1/4": "un quart", "3/4": "trois quarts"},
}
_PLURAL_NOUN = re.compile(r" (?!(?:was|has|is|as|his|its|this|thus)\b)(?:[a-z]+s|people|men|women|children|feet)\b")
"""An English plural, which shows that 1105 before it is not a year."""
_GERMAN_ENDINGS = {"n": "am im vom zum zur beim dem den des seit ab bis", "": "der die das"}
"""An ordinal's ending, by the word before it."""
_LONGEST_NUMBER = 15
_YEAR = re.compile(r"1[1-9]\d\d")


def spoken_form(text: str, language: str, *, numbers: bool = True) -> str:
    """`text` in words. What the libraries cannot say in this language stays as it is written.

    Without `numbers`, plain numbers stay too: for espeak-ng, which reads them in more languages.
    """
    text = " ".join(without_markdown(unicodedata.normalize("NFC", text)).split())
    text = re.sub(r"(?<=\d)(?=[¼-¾⅓-⅞])", " ", text)
    text = re.sub("[¼-¾⅓-⅞]", lambda sign: unicodedata.normalize("NFKC", sign[0]).replace("⁄", "/"), text)
    text = with_arabic_numerals(text, iso_code(language))
    text = expand_abbreviations(text, iso_code(language))
    if re.search(r"\d|&", text) and (reader := _reader(language)):
        text = reader.read(text, numbers)
    return " ".join(text.split())


@functools.cache
def _reader(language: str) -> _Reader | None:
    return _Reader(language) if localedata.exists(iso_code(language)) else None


class _Reader:
    """Each rule is a pattern, and a method that gets its match. Earlier rules leave plain numbers for later ones."""

    def __init__(self, language: str) -> None:
        self.code = iso_code(language)
        dialect = "_".join([self.code, *language.upper().split("-")[1:2]])
        self.locale = locale = Locale.parse(dialect if localedata.exists(dialect) else self.code)
        self.dialect, decimal = dialect, get_decimal_symbol(locale)
        self.conjunction = f" {format_list(['', ''], locale=locale).strip()} "
        self.has_dotted_days = "d." in dates.get_date_format("long", locale).pattern
        self.is_month_first = dates.get_date_format("short", locale).pattern.startswith("M")
        full, short = (dates.get_month_names(width, locale=locale) for width in ("wide", "abbreviated"))
        self.month_names = full
        self.months = {names[n].rstrip("."): full[n] for names in (short, full) for n in names if full[n].isalpha()}
        if self.code == "en":
            self.months["Sept"] = full[9]

        month = rf"(?P<month>{'|'.join(map(re.escape, sorted(self.months, key=len, reverse=True))) or '(?!)'})"
        abbreviated = "|".join(re.escape(name) for name, long in self.months.items() if name != long) or "(?!)"
        group = {".": ",", ",": "[ .]"}.get(decimal, "[.,]")
        fraction = r"[.,]" if decimal == "," else r"\."  # 3.5 is not a group of thousands in any language
        number = rf"(?P<whole>[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?!\d)|\d+)(?:{fraction}(?P<fraction>\d+))?"
        start, day = r"(?<![\w.,:/])", r"(?P<day>[12]\d|3[01]|0?[1-9])"
        year = r"(?:,? (?P<year>[12]\d{3})\b)?"
        letters = "|".join(_SCALE_LETTERS) if self.code == "en" else "(?!)"
        amount = rf"{number}(?: (?P<scale>{_MILLIONS})|(?P<letter>(?i:{letters}))\b)?"
        currency = f"(?P<currency>{_CURRENCY})"
        hour, minute = r"(?P<hour>[01]?\d|2[0-4])", r"(?P<minute>[0-5]\d)"
        clock = r"(?P<clock> ?(?:Uhr|uur|h|(?i:[ap]m))\b| ?(?i:[ap]\.m\.))"
        money = [rf"{currency} ?{amount}", rf"{start}{amount} ?{currency}(?!\w)"]
        if not locale.currency_formats["standard"].pattern.startswith("¤"):
            money.reverse()  # in 3 € 50, the sign belongs where the language usually has it
        rules: list[tuple[str, Callable[[re.Match[str]], str]]] = [
            (r"&", lambda _: self.conjunction),
            (rf"{start}(?P<y>\d{{4}})-(?P<m>\d\d)-(?P<d>\d\d)\b", self._numeric_date),
            (rf"{start}(?P<d>\d\d?)(?P<mark>[./])(?P<m>\d\d?)(?P=mark)(?P<y>\d{{4}})\b", self._numeric_date),
            (rf"\b({abbreviated})\.(?= \d)|(?<=[\d.] )({abbreviated})\.(?!$)", lambda match: match[1] or match[2]),
            (rf"(?P<before>\w+ )?{start}{day}(?:\.|st|nd|rd|th|er)? (?:of )?{month}\b{year}", self._day_and_month),
            (rf"\b{month} {day}(?:st|nd|rd|th)?\b(?![.,:]\d){year}", self._month_and_day),
            (rf"{start}{hour}[:.]{minute}{clock}", self._time),
            (rf"{start}{hour}:{minute}\b(?!:\d)(?P<clock>)", self._time),
            (rf"{start}(?:(?P<whole>\d{{1,3}}) )?(?P<above>[1-9])/(?P<below>10|[2-9])(?![\w/])", self._fraction),
            (rf"(?<![\w)])[-−](?=\d|{_CURRENCY})", self._minus),
            *((pattern, self._money) for pattern in money),
            (rf"{start}{number} ?(?P<unit>{'|'.join(map(re.escape, _UNITS))})(?![\w/])", self._unit),
        ]
        if self.has_dotted_days:
            rules.insert(1, (rf"{start}{day}\.(?P<m>1[0-2]|0?[1-9])\.(?= [a-zäöü]|,)", self._short_date))
        if self.code == "en":
            rules.append((r"(?<![\w.,])['’]?(?P<decade>(?:1\d|20)?\d0)['’]?s\b", self._decade))
        if self.code == "de":
            articles = "|".join(" ".join(_GERMAN_ENDINGS.values()).split())
            rules.append((rf"\b(?P<before>(?i:{articles}) )(?P<day>\d{{1,3}})\.(?= \w)", self._german_ordinal))
        suffix = {"en": "st|nd|rd|th", "fr": "er|ème|e", "nl": "ste|de|e"}.get(self.code, r"\.?º")
        rules.append((rf"\b([1-9]\d{{0,2}}(?:{group}\d{{3}}){{1,2}}|\d{{1,9}})(?:{suffix})\b", self._ordinal))
        if group == "[ .]":  # espeak-ng would read each group as a number of its own
            rules.append((rf"{start}[1-9]\d{{0,2}}(?: \d{{3}})+(?!\d)", lambda match: match[0].replace(" ", "")))
        self.rules = [(re.compile(pattern), rule) for pattern, rule in rules]
        self.number = re.compile(number)

    def read(self, text: str, numbers: bool) -> str:
        for pattern, rule in [*self.rules, (self.number, self._number)] if numbers else self.rules:
            text = pattern.sub(functools.partial(_or_as_written, rule), text)
        return text

    def words(self, number: Any, form: str = "cardinal", **options: Any) -> str:
        from num2words import CONVERTER_CLASSES, num2words

        language = self.dialect if self.dialect in CONVERTER_CLASSES else self.code
        try:
            said = num2words(number, lang=language, to=form, **options)
        except Exception as error:  # its languages differ in what they offer, and in what they raise for the rest
            raise LookupError from error
        if not said or re.search(r"\d", said):
            raise LookupError
        return " ".join(re.sub("[-,]", " ", said).split())

    def _number(self, match: re.Match[str]) -> str:
        whole, fraction = re.sub(r"\D", "", match["whole"]), match["fraction"]
        if len(whole) > _LONGEST_NUMBER or (len(whole) > 1 and whole[0] == "0"):
            said = self._digits(whole)
        elif _YEAR.fullmatch(match[0]) and not self._counts_things(match):
            said = self._year(whole)
        else:
            said = self.words(int(whole))
        if fraction:
            said = self._with_fraction(said, whole, fraction)
        before, after = match.string[match.start() - 1 : match.start()], match.string[match.end() : match.end() + 1]
        return f"{' ' if before.isalpha() else ''}{said}{' ' if after.isalpha() else ''}"  # B12, 4K

    def _counts_things(self, match: re.Match[str]) -> bool:
        follows_preposition = match.string[: match.start()].lower().endswith(("in ", "since ", "the "))
        return self.code == "en" and bool(_PLURAL_NOUN.match(match.string, match.end())) and not follows_preposition

    def _ordinal(self, match: re.Match[str]) -> str:
        return self.words(int(re.sub(r"\D", "", match[1])), "ordinal")

    def _decade(self, match: re.Match[str]) -> str:
        return re.sub("y$", "ie", self._year(match["decade"])) + "s"

    def _fraction(self, match: re.Match[str]) -> str:
        above, below = int(match["above"]), int(match["below"])
        said = _FRACTIONS[self.code].get(f"{above}/{below}")
        if above >= below or not (said or self.code == "en"):
            return match[0]
        said = said or f"{self.words(above)} {self.words(below, 'ordinal')}{'s' if above > 1 else ''}"
        return f"{match['whole']}{self.conjunction}{said}" if match["whole"] else said

    def _short_date(self, match: re.Match[str]) -> str:
        return f"{match['day']}. {self.month_names[int(match['m'])]}"

    def _digits(self, digits: str) -> str:
        return " ".join(self.words(int(digit)) for digit in digits)

    def _with_fraction(self, said: str, whole: str, fraction: str) -> str:
        """Say the decimals digit by digit if the language says 7.7 that way. A float would lose the zero of 1.50."""
        seven, seventy = re.escape(self.words(7)), re.escape(self.words(70))
        # In some languages num2words always says two decimals, 7.70, and would lose the zero of 7.07.
        if point := re.fullmatch(f"{seven}(.+)(?: {seven}|{seventy})", self.words(7.7)):
            return f"{said} {point[1].strip()} {self._digits(fraction)}"
        return self.words(float(f"{whole}.{fraction}"))

    def _year(self, digits: str) -> str:
        return self.words(int(digits), "year" if self.code in ("en", "de", "nl", "da") else "cardinal")

    def _minus(self, match: re.Match[str]) -> str:
        return self.words(-7).removesuffix(self.words(7)).strip() + " "

    def _numeric_date(self, match: re.Match[str]) -> str:
        day, month = int(match["d"]), int(match["m"])
        if self.is_month_first and match.groupdict().get("mark") == "/" and day <= 12:
            day, month = month, day
        return dates.format_date(datetime.date(int(match["y"]), month, day), "long", self.locale)

    def _day_and_month(self, match: re.Match[str]) -> str:
        before, day = match["before"] or "", int(match["day"])
        if self.code == "en":
            said = f"{before}{'' if before.lower() == 'the ' else 'the '}{self.words(day, 'ordinal')} of"
        elif self.code == "de":
            said = self._german_ordinal(match)
        elif self.has_dotted_days or (self.code in ("fr", "it") and day == 1):
            said = before + self.words(day, "ordinal")
        else:
            said = before + self.words(day)
        return f"{said} {self.months[match['month']]}{self._with_year(match)}"

    def _month_and_day(self, match: re.Match[str]) -> str:
        day = self.words(int(match["day"]), "ordinal" if self.code == "en" else "cardinal")
        return f"{self.months[match['month']]} {day}{self._with_year(match)}"

    def _with_year(self, match: re.Match[str]) -> str:
        return f" {self._year(match['year'])}" if match["year"] else ""

    def _german_ordinal(self, match: re.Match[str]) -> str:
        before = match["before"] or ""
        endings = (ending for ending, words in _GERMAN_ENDINGS.items() if before.strip().lower() in words.split())
        return before + self.words(int(match["day"]), "ordinal") + next(endings, "r")

    def _time(self, match: re.Match[str]) -> str:
        hour, minute = self.words(int(match["hour"])), int(match["minute"])
        clock = match["clock"].strip().lower()
        if self.code == "de" and clock:
            hour = f"{'ein' if hour == 'eins' else hour} Uhr"
        elif clock == "uur":
            hour = f"{hour} uur"
        half_of_day = {"a": " A-M", "p": " P-M"}.get(clock[:1], "")  # a separate A would be read as the article
        if clock.endswith(".") and match.end() == len(match.string):
            half_of_day += "."
        if not minute:
            return f"{hour} o'clock" if self.code == "en" and not half_of_day else hour + half_of_day
        return f"{hour} {'oh ' if self.code == 'en' and minute < 10 else ''}{self.words(minute)}{half_of_day}"

    def _amount(self, match: re.Match[str]) -> tuple[Decimal, str]:
        """The number's value, and how it is written."""
        value = Decimal(f"{re.sub(r'[^0-9]', '', match['whole'])}.{match['fraction'] or ''}")
        written = match.string[match.start("whole") : max(match.end("whole"), match.end("fraction"))]
        return value, self.words(int(written)) if _YEAR.fullmatch(written) else written

    def _money(self, match: re.Match[str]) -> str:
        currency, (value, written) = _CURRENCIES.get(match["currency"], match["currency"]), self._amount(match)
        scale = match["scale"] or _SCALE_LETTERS.get((match["letter"] or "").lower(), "")
        try:
            if scale or len(match["fraction"] or "") > 2:
                name = self.words(Decimal("7.00"), "currency", currency=currency, separator="|").partition("|")[0]
                return f"{written} {scale} {name.removeprefix(self.words(7))}"
            exact = value.quantize(Decimal("0.01"))  # num2words would take an integer for cents
            if value == int(value):
                return self.words(exact, "currency", currency=currency, separator="|").partition("|")[0].strip()
            return self.words(exact, "currency", currency=currency, separator=self.conjunction.rstrip())
        except LookupError:
            return f"{written} {scale} {get_currency_name(currency, value, self.locale)}"

    def _unit(self, match: re.Match[str]) -> str:
        value, written = self._amount(match)
        said = format_unit(value, _UNITS[match["unit"]], "long", format="0", locale=self.locale)
        return re.sub(r"\d+", written, said, count=1)


def _or_as_written(rule: Callable[[re.Match[str]], str], match: re.Match[str]) -> str:
    try:
        return rule(match)
    except (LookupError, ValueError, ArithmeticError):  # no such date, or no such words in this language
        return match[0]

"""Whole numbers in English, as SmolVLM2 was trained to read its number of frames."""

_ONES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_TEENS = ("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
_SMALL = _ONES + _TEENS
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_UNITS = {"million": 10**6, "thousand": 1000, "hundred": 100}


def in_words(number: int) -> str:
    """As the num2words package writes it: `one thousand, two hundred and thirty-four`."""
    for name, unit in _UNITS.items():
        count, rest = divmod(number, unit)
        if count:
            joint = " and " if rest < 100 else ", "
            return f"{in_words(count)} {name}" + (joint + in_words(rest) if rest else "")
    if number < len(_SMALL):
        return _SMALL[number]
    tens, ones = divmod(number, 10)
    return _TENS[tens - 2] + (f"-{_SMALL[ones]}" if ones else "")

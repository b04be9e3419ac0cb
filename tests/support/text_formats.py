"""Functions that rewrite a text as different editors save it."""

TEXT_FORMATS = {
    "a byte-order mark": lambda text: "\ufeff" + text,
    "Windows line ends": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n"),
    "no last line end": str.rstrip,
}

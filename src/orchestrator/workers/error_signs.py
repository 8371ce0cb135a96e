"""What an error's type and traceback suggest about its cause, before any call is repeated."""

import re

from orchestrator.workers.results import Result

_WRONG_CALL = re.compile(
    r"raised (Validation|Value|Type|Key|Index|Lookup|Attribute|Name|Syntax|Indentation|Assertion|ZeroDivision|Overflow"
    r"|JSONDecode|Unicode\w*|FileNotFound|FileExists|IsADirectory|NotADirectory)Error\b"
)
_UNREACHABLE = re.compile(
    r"raised (\w*(Connect|RateLimit|Unavailable|InternalServer)|\w*(HTTP|Status).*\b(429|50[234])\b)"
)
_FRAME = re.compile(r'^  File "(.*)", line \d+.*\n(?:    (.*))?', re.MULTILINE)


def is_about_arguments(result: Result) -> bool:
    """Python's own errors for a value that does not fit."""
    return _WRONG_CALL.search(result.failure or "") is not None


def is_unreachable(result: Result) -> bool:
    """A service did not answer, or said that it cannot."""
    return _UNREACHABLE.search(result.failure or "") is not None


def is_slip_in_the_code(result: Result) -> bool:
    """A name or an import that fails in the user's own file, and not in code that the model wrote."""
    frames = _FRAME.findall(result.traceback)
    if not frames or result.traceback.count("Traceback (most") != 1 or frames[-1][0] != frames[0][0]:
        return False
    is_import = frames[-1][1].startswith(("import ", "from "))
    error = r"raised (Import|ModuleNotFound)Error" if is_import else r"raised NameError"
    return re.search(error, result.failure or "") is not None

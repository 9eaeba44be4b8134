"""Load the user's functions, say where they fail, and hash their source.

A setting names a function as `file.py:name` or `module:name`. One that was passed to the Python API has a name
such as `<python reward>:exact`, and can be loaded only while that call runs, in its process and in its workers.
"""

from reelrl.user_code.loading import defined_at, describe_failure, function_digest, import_function, load_function
from reelrl.user_code.passed import is_from_python
from reelrl.user_code.results import as_number

__all__ = [
    "as_number",
    "defined_at",
    "describe_failure",
    "function_digest",
    "import_function",
    "is_from_python",
    "load_function",
]
